"""Gradients through the enabled models, against the stock ones'."""

import copy
import functools

import pytest
import torch
import transformers

from keysieve import Unsupported
from keysieve.integrations.transformers import disable, enable, indexer_losses, record, step
from keysieve.ops.attention import api
from tests.helpers import relative_error, same_bits
from tests.integrations.transformers.models import (
    FAMILIES,
    GLM,
    HYBRID,
    M3,
    ORIGINAL,
    V4,
    V32,
    assert_same_gradients,
    assert_same_logits,
    build,
    cache_of,
    gradients,
    labelled,
    ours,
    prompts,
    stock,
)

peft = pytest.importorskip("peft")
LENGTHS = (23, 14)


def trained(model, **arguments):
    return gradients(model, model.train()(**labelled(*LENGTHS) | arguments).loss)


@functools.cache
def stock_gradients(family):
    return trained(copy.deepcopy(stock(family)))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_gets_the_stock_gradient(family):
    assert_same_gradients(trained(ours(family)), stock_gradients(family))


@pytest.mark.parametrize("family", [GLM, V4, M3])
@pytest.mark.slow
@pytest.mark.newest_only
def test_outside_training_mode_too_and_in_several_runs_of_rows(monkeypatch, family):
    """The cache goes on to another call before the backward pass."""
    monkeypatch.setattr(step, "_ROWS_AT_ONCE", 20)
    model, inputs = ours(family), labelled(*LENGTHS)
    output, mask = model(**inputs), torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    later = model(inputs["input_ids"][:, :1], mask, past_key_values=cache_of(output))
    assert_same_gradients(gradients(model, output.loss), stock_gradients(family))
    with pytest.raises(RuntimeError, match="no gradients through a static cache, or one that holds tokens"):
        later.logits.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ORIGINAL)
@pytest.mark.slow
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_gradient_checkpointing(family, reentrant):
    model = ours(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(trained(model), stock_gradients(family))


def test_a_layer_that_is_checkpointed_from_outside_writes_the_cache_once():
    model = ours(V4).train()
    for layer in model.model.layers:
        layer.forward = functools.partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)
    inputs = labelled(*LENGTHS)
    output, mask = model(**inputs, use_cache=True), torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    with torch.no_grad():
        cache = cache_of(model(inputs["input_ids"][:, :1], mask, past_key_values=cache_of(output)))
    before = copy.deepcopy(cache.layers[1].tensors)
    assert_same_gradients(gradients(model, output.loss), stock_gradients(V4))
    assert all(same_bits(one, before[name]) for name, one in cache.layers[1].tensors.items())


def with_lora(family, **options):
    targets = ["kv_b_proj", "q_b_proj", "kv_proj", "k_proj", "v_proj", "wq_b"]
    model = build(family)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options))


@pytest.mark.parametrize(
    ("family", "options"), [*((family, {}) for family in (V32, V4, M3)), ("hy_v4", {"use_dora": True})], ids=str
)
def test_a_lora(family, options):
    model = with_lora(family, **options)
    wanted = trained(model)
    assert_same_gradients(trained(enable(model)), wanted)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_loras_dropout_on_the_absorbed_projection_has_one_mask_for_a_call(checkpoints):
    """The stock model is then given those masks. The other adapters drop nothing here."""
    model, masks = with_lora(V32, lora_dropout=0.5), {}
    dropouts = {name: one for name, one in model.named_modules() if isinstance(one, torch.nn.Dropout)}
    for name, one in dropouts.items():
        one.p *= "kv_b_proj" in name
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def keep(module, inputs, out):
        if module.training and module.p and out.any():
            masks.setdefault(module, 2.0 * out.flatten(0, 1).any(0))

    hooks = [one.register_forward_hook(keep) for one in dropouts.values()]
    got = trained(enable(model))
    assert [0.5 < mask.mean() < 1.5 for mask in masks.values()] == [True, True]
    assert not all(torch.equal(one, got[name]) for name, one in trained(model).items())
    for hook in hooks:
        hook.remove()
    for module, mask in masks.items():
        module.forward = mask.mul
    assert_same_gradients(got, trained(disable(model)))


def test_any_other_dropout_on_the_absorbed_projection_is_refused():
    model = build(V32)
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj, torch.nn.Dropout(0.1))
    with pytest.raises(Unsupported, match="layer 0's kv_b_proj has dropout"):
        trained(enable(model))


@pytest.mark.parametrize("family", [V32, V4, M3])
def test_autocast_on_the_kernels(tuned, family):
    """Every key is selected, so rounding changes no selection."""
    device, inputs = torch.get_default_device(), labelled(11 if family == V4 else 5)
    model = (with_lora if family == V32 else build)(family).to(device).train()  # an adapted kv_b_proj is probed
    exact = gradients(model, model(**inputs).loss)

    def errors():
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**inputs).loss
        found = gradients(model, loss)
        assert found.keys() == exact.keys()
        return relative_error(*(torch.cat([one.flatten() for one in side.values()]) for side in (found, exact)))

    theirs = errors()
    enable(model)
    assert errors() < 1.5 * theirs


@pytest.mark.parametrize("family", ORIGINAL)
@pytest.mark.slow
@pytest.mark.newest_only
def test_two_runs_give_the_same_bits(real_device, family):
    dtype, tokens = (torch.float32, 12) if real_device == "reference" else (torch.bfloat16, 700)
    model = enable(build(family).to(torch.get_default_device(), dtype), indexer_loss="sparse").train()
    first, second = (gradients(model, model(**labelled(tokens, tokens - 5)).loss) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)


def packed(*lines):
    """Each line's sequences by their lengths, as one input, and as an input for each."""
    ids = prompts(*map(sum, lines))["input_ids"]
    position_ids = torch.stack([torch.cat([torch.arange(length) for length in line]) for line in lines])
    alone = [one[None] for tokens, line in zip(ids, lines, strict=True) for one in tokens.split(line)]
    return {"input_ids": ids, "position_ids": position_ids, "use_cache": False}, alone


@pytest.mark.parametrize("family", [*ORIGINAL, "axk2"])
def test_packed_sequences_get_what_they_would_alone(family):
    inputs, alone = packed((17, 1, 5), (2, 21))
    model, theirs = ours(family).train(), copy.deepcopy(stock(family)).train()
    got, wanted = model(**inputs).logits.flatten(0, 1), torch.cat([theirs(ids).logits[0] for ids in alone])
    assert_same_logits(got, wanted)
    assert_same_gradients(gradients(model, got.square().mean()), gradients(theirs, wanted.square().mean()))


@pytest.mark.parametrize("family", [V32, V4, M3])
def test_packed_sequences_stay_apart_under_the_default_cache_and_beside_padding(family):
    model, (inputs, alone) = ours(family).train(), packed((9, 14), (2, 21))
    wanted = torch.cat([stock(family)(ids).logits[0] for ids in alone])
    output = model(inputs["input_ids"], position_ids=inputs["position_ids"])
    assert_same_logits(output.logits.flatten(0, 1), wanted)
    with pytest.raises(Unsupported, match="the cache is from a call of packed sequences"):
        model.eval()(alone[0], past_key_values=cache_of(output))

    mask = torch.ones(2, 28, dtype=torch.bool)
    mask[0, [0, 1, 5, 12, 27]] = mask[1, 23:] = False
    ids, positions = (mask.long().masked_scatter(mask, inputs[name]) for name in ("input_ids", "position_ids"))
    assert_same_logits(model.train()(ids, mask, positions).logits[mask], wanted)
    with pytest.raises(Unsupported, match="position_ids restart"):
        model(ids, mask, positions, transformers.DynamicCache())


def test_the_bounds_of_packed_sequences_may_end_in_empty_ones():
    inputs, alone = packed((3, 2))
    got = ours(V32).train()(**inputs, cu_seq_lens_q=torch.tensor([0, 3, 5, 5])).logits[0]
    assert_same_logits(got, torch.cat([stock(V32)(ids).logits[0] for ids in alone]))


@pytest.mark.parametrize("stage", ["sparse", "warm-up"])
@pytest.mark.parametrize("family", [GLM, V4, M3])
def test_packed_sequences_have_the_indexers_losses_of_a_padded_batch(family, stage):
    model, (inputs, alone) = ours(family, indexer_loss=stage).train(), packed((6, 17))
    model(**inputs, cu_seq_lens_q=torch.tensor([0, 6, 23]))
    got = indexer_losses(model)
    ids = torch.nn.utils.rnn.pad_sequence([one[0] for one in alone], batch_first=True)
    model(ids, ids != 0)
    torch.testing.assert_close(got, indexer_losses(model))


@torch.no_grad()
@pytest.mark.parametrize("family", [V32, V4, M3])
@pytest.mark.newest_only
def test_packed_sequences_in_several_runs_of_rows_on_several_pages(monkeypatch, family):
    monkeypatch.setattr(step, "_ROWS_AT_ONCE", 50)
    model, (inputs, alone) = ours(family), packed({V32: (66, 7), V4: (9, 40, 11), M3: (130, 9)}[family])
    with record(model) as selections:
        got = model(**inputs).logits[0]
    assert_same_logits(got, torch.cat([stock(family)(ids).logits[0] for ids in alone]))
    assert all(chosen[0, len(alone[0][0])].max() <= 0 for chosen in selections.values())


def test_packing_that_we_cannot_serve_is_refused():
    inputs, _ = packed((3, 3))
    with pytest.raises(Unsupported, match="with linear attention keysieve takes one sequence in each row"):
        ours(HYBRID[0])(**inputs)
    with pytest.raises(Unsupported, match="cu_seq_lens_q and position_ids mark other packed sequences"):
        ours(V32)(**inputs, cu_seq_lens_q=torch.tensor([0, 2, 6]))


def test_fp8_has_no_gradients():
    model = ours(V32, fp8=True)
    loss = model(**labelled(6)).loss
    with pytest.raises(RuntimeError, match="no gradients with fp8=True"):
        loss.backward()
    with pytest.raises(RuntimeError, match="in training mode, and keysieve has no gradients with fp8=True"):
        model.train()(**labelled(6))


@pytest.mark.parametrize("family", [V32, V4, M3])
def test_a_layer_whose_arguments_were_caught_has_the_stock_gradients(family):
    """As a quantiser catches them, without gradients, and then tunes the layer on them."""

    def tuned(model, **arguments):
        layer, caught = model.model.layers[1], []
        hook = layer.register_forward_pre_hook(lambda _, *both: caught.extend(both), with_kwargs=True)
        with hook, torch.no_grad():
            model(prompts(23)["input_ids"], **arguments)
        return [gradients(layer, layer(*caught[0], **caught[1]).square().mean()) for _ in range(2)]

    wanted, _ = tuned(copy.deepcopy(stock(family)), use_cache=False)
    for got in (*tuned(ours(family), use_cache=False), *tuned(ours(family))):
        assert_same_gradients(got, wanted)


def test_a_caught_layer_does_not_continue_a_cache_twice():
    model, ids, caught = ours(V4), prompts(9)["input_ids"], []
    cache, layer = cache_of(model(ids)), model.model.layers[1]
    with layer.register_forward_pre_hook(lambda _, *both: caught.extend(both), with_kwargs=True):
        model(ids, past_key_values=cache)
    with pytest.raises(Unsupported, match="layer 1 has stored these tokens"):
        layer(*caught[0], **caught[1])


@torch.no_grad()
@pytest.mark.parametrize("family", ORIGINAL)
def test_batch_invariant_reaches_every_attention_call(monkeypatch, family):
    calls, run = [], api._run
    monkeypatch.setattr(api, "_run", lambda *given: (calls.append(given[2]), run(*given))[1])
    inputs = prompts(23)
    assert_same_logits(ours(family, batch_invariant=True)(**inputs).logits, stock(family)(**inputs).logits)
    assert {arguments[-1] for arguments in calls} == {True}
