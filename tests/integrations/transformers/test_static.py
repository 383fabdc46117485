"""A static cache, eagerly and under torch.compile."""

import contextlib
import functools

import pytest
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.overrides import _pop_mode_temporarily

from keysieve import Unsupported
from keysieve.integrations.transformers import disable, enable, record
from tests.conftest import GPU
from tests.integrations.transformers.models import (
    FAMILIES,
    V32,
    assert_same_logits,
    build,
    ours,
    prompts,
    stock,
)

QWEN = "qwen4_exp_text"  # its own layers call `Tensor.unflatten`, which torch 2.11 cannot trace under a default device
# Tracing takes seconds for each layer. These keep one of each kind.
SHARING = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2}
SHALLOW = {V32: {"num_hidden_layers": 1}, "axk2": {"num_hidden_layers": 1}, "glm_moe_dsa": SHARING, "hy_v4": SHARING}
families = pytest.mark.parametrize("family", FAMILIES)
pytestmark = pytest.mark.usefixtures("no_gradients")


def generate(model, inputs, **options):
    output = model.generate(**inputs, max_new_tokens=7, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits)


def static_cache(model, room=40):
    try:
        return transformers.StaticCache(model.config, room)
    except KeyError:
        pytest.skip("this release of transformers has no static cache for the family")


def compiled(backend):
    """As `generate` compiles by itself on a GPU."""
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    return config


@families
@pytest.mark.slow
@pytest.mark.oldest_on("qwen")
def test_compiled_generation_is_one_graph_for_every_token_and_prompt(family):
    model, graphs = enable(build(family, **SHALLOW.get(family, {}))), []
    options = {
        "past_key_values": static_cache(model),
        "compile_config": compiled(lambda graph, _: graphs.append(graph) or graph),
    }
    for inputs in (prompts(21, 10), prompts(3, 14)):
        with contextlib.nullcontext() if family == QWEN else torch.device("cpu"):
            assert_same_logits(generate(model, inputs, **options), generate(model, inputs))
        options["past_key_values"].reset()
    assert len(graphs) == 1


@pytest.mark.parametrize("family", [V32, "deepseek_v4", "qwen4_exp_text"])
@pytest.mark.parametrize("options", [{"prefill_chunk_size": 7}, {"num_beams": 2}], ids=str)
@pytest.mark.slow
def test_chunks_and_beams_on_a_static_cache(family, options):
    model, inputs = ours(family), prompts(21, 10)
    static_cache(model)
    assert_same_logits(
        generate(model, inputs, cache_implementation="static", **options), generate(model, inputs, **options)
    )


@pytest.mark.parametrize(("family", "fp8"), [(V32, False), ("axk2", True)])
@pytest.mark.slow
@pytest.mark.newest_only
def test_a_functionalised_prefill_and_step_write_the_cache_itself(family, fp8):
    """Inductor would copy the whole cache for each token if a write's base were anything but an input of the graph."""
    torch.compiler.reset()
    model, ids, graphs = enable(build(family, num_hidden_layers=1), fp8=fp8), prompts(21)["input_ids"], []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.graph) or make_boxed_func(graph))
    cache, forward = static_cache(model), torch.compile(model, fullgraph=True, backend=backend, dynamic=False)
    got = [forward(part, past_key_values=cache).logits for part in ids.split([19, 1, 1], 1)]
    growing = transformers.DynamicCache()  # in the same parts, or a query could round another way
    wanted = [model(part, past_key_values=growing).logits for part in ids.split([19, 1, 1], 1)]
    assert_same_logits(torch.cat(got, 1), torch.cat(wanted, 1))
    writes = [node for node in graphs[-1].nodes if node.args and str(node.args[0]).startswith("keysieve.write")]
    assert [base.op for node in writes for base in node.kwargs["_all_bases"]] == ["placeholder"] * 2


def test_a_static_cache_is_cropped_and_recorded():
    model, (ids, other) = ours(V32), prompts(30, 30)["input_ids"][:, None]
    cache = static_cache(model)
    with record(model) as chosen:
        model(torch.cat([ids[:, :20], other[:, :5]], 1), past_key_values=cache)
        cache.crop(-5)
        got = model(ids[:, 20:], torch.ones(1, 99), past_key_values=cache).logits
    with record(model) as at_once:
        assert_same_logits(got, model(ids).logits[:, 20:])
    assert torch.equal(chosen[1], at_once[1])


def test_a_static_caches_shared_mask_is_reordered_once():
    model, given, order = ours(V32), prompts(12, 9, 5), torch.tensor([1, 2, 0])
    ids, mask, cache = given["input_ids"], given["attention_mask"], static_cache(model)
    model(ids[:, :-1], mask[:, :-1], past_key_values=cache)
    assert len({layer.mask.data_ptr() for layer in cache.layers}) == 1 < len(cache.layers)
    cache.reorder_cache(order)
    got = model(ids[order, -1:], mask[order], past_key_values=cache).logits
    assert_same_logits(got, model(ids[order], mask[order]).logits[:, -1:])


def test_what_a_static_cache_cannot_take_is_refused_and_it_survives():
    model, ids = ours(V32), prompts(12)["input_ids"]
    cache, filled_by_stock = static_cache(model, 14), static_cache(model)
    model(ids[:, :6], past_key_values=cache)
    stock(V32)(ids, past_key_values=filled_by_stock)
    for message, call in {
        "do not fit in the static cache's max_cache_len": lambda: model(ids, past_key_values=cache),
        "attention_mask is too short": lambda: model(ids[:, 6:], torch.ones(1, 11), past_key_values=cache),
        "attention_mask has 2 lines": lambda: model(ids[:, 6:], torch.ones(2, 12), past_key_values=cache),
        "attention_mask differs": lambda: model(ids[:, 6:], torch.arange(12)[None], past_key_values=cache),
        "the cache has 1": lambda: model(ids.view(2, 6), past_key_values=cache),
        "a static cache keeps its 1": lambda: cache.batch_repeat_interleave(2),
        "filled by the stock model": lambda: model(ids, past_key_values=filled_by_stock),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_logits(model(ids[:, 6:], past_key_values=cache).logits, stock(V32)(ids).logits[:, 6:])


@pytest.mark.newest_only
def test_a_compiled_model_follows_enable_and_disable():
    torch.compiler.reset()
    model, ids = build(V32, num_hidden_layers=1), prompts(12)["input_ids"]
    forward = torch.compile(model, fullgraph=True, backend="eager")
    for change in (enable, functools.partial(enable, fp8=True), disable):
        change(model)
        assert_same_logits(forward(ids, use_cache=False).logits, model(ids, use_cache=False).logits)


@pytest.mark.newest_only
def test_compiled_calls_are_checked_too():
    torch.compiler.reset()
    model, ids = enable(build(V32, num_hidden_layers=1)), prompts(6)["input_ids"]
    cache, forward = static_cache(model, 8), torch.compile(model, fullgraph=True, backend="eager")
    model(ids, past_key_values=cache)
    with pytest.raises(RuntimeError, match="do not fit in the static cache"):
        forward(ids, past_key_values=cache)
    torch.compiler.reset()
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, out: out.relu())
    with pytest.raises((RuntimeError, Unsupported), match="kv_b_proj is not one affine map"):
        forward(ids, use_cache=False)


@families
@pytest.mark.parametrize("gpu", GPU[:1], indirect=True)
def test_generation_replays_from_a_cuda_graph(gpu, family):
    """Every key is selected, since the compiler's rounding could swap one."""
    torch.compiler.reset()
    sizes = {"index_topk": 32, "index_topk_blocks": 8, "indexer_budget": 32}
    model, inputs = enable(build(family, **sizes).cuda(), fp8=True), prompts(21, 10)
    options = {"past_key_values": static_cache(model), "compile_config": transformers.CompileConfig(fullgraph=True)}
    with _pop_mode_temporarily() if family == QWEN else contextlib.nullcontext():
        output = model.generate(**inputs, max_new_tokens=7, output_logits=True, return_dict_in_generate=True, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    wanted = model(output.sequences[:, :-1], mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -7:]
    assert (torch.stack(output.logits, 1) - wanted).norm() < 2**-5 * wanted.norm()
