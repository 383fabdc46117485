"""Adapted models and unusual calls get the stock model's logits, or a refusal that names the cause."""

import copy

import pytest
import torch

from keysieve import Unsupported
from keysieve.integrations.transformers import enable, record
from tests.integrations.transformers.models import (
    FAMILIES,
    HYBRID,
    M3,
    ORIGINAL,
    V4,
    V32,
    assert_same_logits,
    budget_name,
    build,
    cache_of,
    ours,
    prompts,
    stock,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("no_gradients")
IDS = prompts(24, 24, 24)["input_ids"]


def adapted(family=V32, names=("default",), **options):
    options = {"target_modules": ["kv_b_proj", "q_b_proj"], "init_lora_weights": False} | options
    model = peft.get_peft_model(build(family), peft.LoraConfig(**options), names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(**options))
    return model.eval()


def assert_as_stock(model, **arguments):
    wanted = model(IDS, **arguments).logits
    assert_same_logits(enable(model)(IDS, **arguments).logits, wanted)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("family", [V32, "hy_v4"])  # the second has sinks, which a bias does not move
@pytest.mark.parametrize("options", [{}, {"lora_bias": True, "init_lora_weights": True}, {"use_dora": True}], ids=str)
@pytest.mark.slow
def test_a_lora_on_the_absorbed_projection(family, options):
    model = adapted(family, **options)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.2)
    assert_as_stock(model)


def test_adapter_names_work_unless_they_differ_on_the_absorbed_projection():
    assert_as_stock(adapted(names=("x", "y")), adapter_names=["y"] * 3)
    assert_as_stock(adapted(names=("x", "y"), target_modules=["q_b_proj"]), adapter_names=["x", "y", "__base__"])
    model = enable(adapted(names=("x", "y")))
    cache = cache_of(model(IDS))
    with pytest.raises(Unsupported, match="layer 0's kv_b_proj differs between sequences"):
        model(IDS, past_key_values=cache, adapter_names=["x", "x", "y"])
    assert [(layer.get_seq_length(), layer.is_updating) for layer in cache.layers] == [(24, False)] * 2


def test_a_trained_copy_of_the_indexer():
    model = adapted(modules_to_save=["indexer"])
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.normal_(std=0.1)
    assert_as_stock(model)


def test_an_activated_lora_is_refused():
    with pytest.raises(Unsupported, match="q_b_proj has an activated LoRA"):
        enable(adapted(alora_invocation_tokens=[5], task_type="CAUSAL_LM"))


def test_a_bias_or_a_hook_on_the_absorbed_projection():
    model = build(V32)
    first, second = (layer.self_attn.kv_b_proj for layer in model.model.layers)
    first.bias = torch.nn.Parameter(torch.randn(first.out_features))
    second.register_forward_hook(lambda module, inputs, out: 2 * out + 1)
    assert_as_stock(model)
    for change in (torch.relu, torch.tanh, lambda out: out.cumsum(-2)):
        hook = second.register_forward_hook(lambda module, inputs, out, change=change: change(out))
        with hook, pytest.raises(Unsupported, match="layer 1's kv_b_proj is not one affine map"):
            model(IDS)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_lora_bias_in_bf16_is_as_accurate_as_stock(real_device):
    model = adapted(lora_bias=True, init_lora_weights=True, target_modules=["kv_b_proj"])
    model.to(torch.get_default_device())
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.5)
    short = IDS[:, :8].to(torch.get_default_device())  # every key is selected, so rounding cannot change the selection
    wanted = model(short).logits
    theirs = (model.bfloat16()(short).logits - wanted).norm()
    assert (enable(model)(short).logits - wanted).norm() < 1.5 * theirs


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ids", [torch.arange(24) % 12, torch.arange(24) + 7, torch.arange(24) * 2], ids=range(3))
@pytest.mark.slow
def test_position_ids_that_restart_or_skip(family, ids):
    refusal = None
    try:
        got = ours(family)(IDS, position_ids=ids.expand(3, -1)).logits
    except Unsupported as error:
        refusal = str(error)
    if refusal is None:
        assert_same_logits(got, stock(family)(IDS, position_ids=ids.expand(3, -1)).logits)
    else:
        assert (family in (V4, M3), "position_ids do not count" in refusal) == (True, True)


@pytest.mark.parametrize("family", ORIGINAL)
def test_training_mode_without_gradients(family):
    assert_same_logits(ours(family).train()(IDS).logits, copy.deepcopy(stock(family)).train()(IDS).logits)
    with pytest.raises(Unsupported, match="attention_dropout"):
        enable(build(family, attention_dropout=0.1)).train()(IDS)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_a_k_beyond_our_limit_works_while_it_selects_everything(family):
    name, budget = budget_name(family), 8192 * (4 if family in HYBRID else 1)
    model = build(family, **{name: budget})
    assert_as_stock(model)
    with record(model) as selections:
        model(IDS)
    count = 6 if family in (V4, M3, *HYBRID) else 24
    assert next(iter(selections.values()))[0, -1].flatten()[:8192].tolist() == [*range(count), *[-1] * (8192 - count)]
    with pytest.raises(Unsupported, match=f"config.{name} is {budget}, and there are"):
        model(torch.ones(1, 40_000, dtype=torch.long))


@pytest.mark.parametrize("family", FAMILIES)
def test_selecting_everything_on_the_kernels(gpu, family):
    model, ids = build(family, **{budget_name(family): 8192}).cuda(), IDS.cuda()
    wanted = model(ids).logits
    theirs = (model.bfloat16()(ids).logits - wanted).norm()
    assert (enable(model)(ids).logits - wanted).norm() < 1.5 * theirs


def recorded(model, ids):
    with record(model) as selections:
        model(ids)
    return selections[1]


@pytest.mark.parametrize("family", [*ORIGINAL, HYBRID[1]])
def test_a_record_follows_the_cache(family):
    model, (x, y, _) = ours(family), IDS[:, None]
    whole = recorded(model, x)
    with record(model) as selections:
        cache = cache_of(model(x[:, :20]))
        model(y[:, :20])
        for _ in range(3):
            model(y[:, 20:], past_key_values=copy.deepcopy(cache))
        model(x[:, 20:], past_key_values=cache)
    assert torch.equal(selections[1], whole)


def test_a_record_of_guided_generation_is_refused():
    model = ours(V32)
    with record(model) as selections:
        model.generate(IDS[:1], max_new_tokens=5, guidance_scale=1.5)
    with pytest.raises(Unsupported, match="two caches in turns"):
        selections[1]
