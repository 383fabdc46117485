"""Where there is no gradient, the forward call works and backward raises."""

import gc
import inspect
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import keysieve as ks
from keysieve import distributed
from keysieve.compat import vllm
from tests.calls import ARGUMENTS
from tests.helpers import FP8, ints, same_bits

# The loss has its gradients, and `explain` runs nothing.
UNTIED = (ks.indexer_loss, ks.explain)


def latent_problem():
    q, keys = torch.randn(2, 2, 512, requires_grad=True), torch.randn(4, 1, 512)
    return q, keys, ints(0, 1, 2, 3).view(2, 2)


def float_results(result):
    parts = result if isinstance(result, tuple) else (result,)
    return [one for one in parts if isinstance(one, torch.Tensor) and one.is_floating_point() and one.dtype != FP8]


def test_no_public_function_drops_a_gradient_silently(one_rank):
    """The good calls all give `out`, where a function has it. Each is made twice, as adapters remember the first."""
    refused = set()
    for function, arguments_of in ARGUMENTS.items():
        for name, value in arguments_of().items():
            unread = name == "out" or name not in inspect.signature(function).parameters or function in UNTIED
            for _ in range(0 if unread or not isinstance(value, torch.Tensor) or not value.is_floating_point() else 2):
                arguments = arguments_of()
                arguments[name].requires_grad_()
                for result in float_results(function(**arguments)):
                    with pytest.raises(RuntimeError, match=rf"has no gradient for {name}\b"):
                        (result.float().sum() + arguments[name].float().sum()).backward()
                    refused.add(function)
    assert {ks.topk, ks.index_scores, ks.merge_states, ks.prepare_queries, distributed.sparse_attention} < refused


def test_the_gradient_of_attention_is_in_a_sum_with_others():
    q, keys, slots = latent_problem()
    (ks.sparse_attention(q, ks.LatentCache(keys), slots, scale=0.1).out + q).sum().backward()
    assert not torch.equal(q.grad, torch.ones_like(q))


@pytest.mark.parametrize("kind", ["whole", "view", "chunk"])
def test_out_is_written_and_refuses(kind):
    (q, keys, slots), memory = latent_problem(), torch.zeros(4, 2, 512)
    buffer = {"whole": memory[:2].clone(), "view": memory[:2], "chunk": memory.chunk(2)[0]}[kind]
    wanted = ks.sparse_attention(q.detach(), ks.LatentCache(keys), slots, scale=0.1).out
    got = ks.sparse_attention(q, ks.LatentCache(keys), slots, scale=0.1, out=ks.AttentionState(buffer)).out
    assert same_bits(buffer.detach(), wanted)
    assert (got is buffer) == (kind in ("whole", "view"))
    with pytest.raises(RuntimeError, match="sparse_attention has no gradient for q, as out= is given"):
        torch.autograd.grad((got + q).sum(), q)


@pytest.mark.parametrize("as_view", [False, True])
def test_a_reused_out_keeps_no_earlier_graph(as_view):
    state, seen = ks.AttentionState(torch.zeros(2, 2, 512), torch.zeros(2, 2)), []
    for _ in range(3):
        q, keys, slots = latent_problem()
        out = ks.AttentionState(*(part[:2] for part in state)) if as_view else state
        ks.sparse_attention(q, ks.LatentCache(keys), slots, scale=0.1, out=out)
        seen.append(weakref.ref(q))
    gc.collect(1)
    assert [one() is None for one in seen] == [True, True, False]


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("graphs", ["none", "one", "two", "the write's", "attention's"])
@pytest.mark.parametrize("q_asks", [False, True])
def test_keys_that_were_written_are_named(graphs, q_asks):
    (q, keys, slots), buffer = latent_problem(), torch.zeros(4, 1, 512)

    def write(keys):
        ks.LatentCache(buffer).write(slots.flatten(), keys[:, 0])

    def attend(q):
        return ks.sparse_attention(q, ks.LatentCache(buffer[:]), slots, scale=0.1).out

    torch.compiler.reset()
    first = compiled(write) if graphs in ("two", "the write's") else write
    second = compiled(attend) if graphs in ("two", "attention's") else attend

    def layer(q, keys):
        first(keys)
        return second(q)

    out = (compiled(layer) if graphs == "one" else layer)(q.requires_grad_(q_asks), keys.requires_grad_())
    with pytest.raises(RuntimeError, match="no gradient for the keys that write or copy stored in cache"):
        (out.sum() + keys.sum()).backward()


def test_a_compiled_graph_refuses_only_the_cache_that_was_written():
    (q, keys, slots), written = latent_problem(), ks.LatentCache(torch.zeros(4, 1, 512))
    written.write(slots.flatten(), keys[:, 0].clone().requires_grad_())

    def attend(buffer):
        return ks.sparse_attention(q, ks.LatentCache(buffer), slots, scale=0.1).out.square().sum()

    torch.compiler.reset()
    graph = compiled(attend)
    assert same_bits(*(torch.autograd.grad(one(keys), q)[0] for one in (graph, attend)))
    with pytest.raises(RuntimeError, match="write or copy stored in cache"):
        graph(written.buffer).backward()


@pytest.mark.parametrize("has_history", [False, True])
def test_reading_what_was_written_refuses(has_history):
    old, new = torch.randn(2, 4, 1, 1, 8, requires_grad=True)
    cache = ks.KVCache(old * 1, old * 2) if has_history else ks.KVCache(*torch.zeros(2, 4, 1, 1, 8))
    cache.write(ints(0, 1, 2, 3), new[:, 0], new[:, 0])
    for entries in cache.read(ints(1)):
        with pytest.raises(RuntimeError, match="read has no gradient for the keys that write or copy stored"):
            (entries.sum() + new.sum()).backward()


def test_reading_fp8_keys_refuses():
    keys = torch.randn(4, 1, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="read has no gradient for a float8_e4m3fn buffer"):
        (ks.IndexCache(keys.to(FP8)).read(ints(1)).sum() + keys.sum()).backward()


def test_keys_that_were_written_detached_are_data():
    (q, keys, slots), cache = latent_problem(), ks.LatentCache(torch.zeros(4, 1, 512))
    with torch.no_grad():
        cache.write(slots.flatten(), keys[:, 0].requires_grad_())
    ks.sparse_attention(q, cache, slots, scale=0.1).out.square().sum().backward()
    assert q.grad.any()


def test_fp8_keys_are_named(real_device):
    q, keys, slots = latent_problem()
    out, _ = ks.sparse_attention(q.bfloat16(), ks.LatentCache(keys.to(FP8).requires_grad_()), slots, scale=0.1)
    with pytest.raises(RuntimeError, match=r"no gradient for cache\.buffer, which is float8"):
        out.sum().backward()


def test_second_derivatives_are_refused():
    q, keys, slots = latent_problem()
    out, _ = ks.sparse_attention(q, ks.LatentCache(keys), slots, scale=0.1)
    (first,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        (first * q).sum().backward()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("what", ["slots", "cache", "slots, by a warm drop-in"])
def test_what_a_kernel_overwrites_before_backward_is_noticed(device, what, checkpointed):
    q, cache = torch.randn(1, 2, 16).bfloat16().requires_grad_(), ks.KVCache.empty(1, 4, 1, 16)
    slots, scores, lengths = ints(0, 1)[None], torch.randn(1, 4), ints(4)
    overwrite = {
        "slots": lambda: ks.topk(scores, 2, out=ks.Selection(slots)),
        "cache": lambda: cache.write(ints(0), *torch.ones(2, 1, 1, 16)),
    }.get(what, lambda: vllm.top_k_per_row_decode(scores, 1, lengths, slots, 1, 4, 1, 2))

    def attend(q):
        return ks.sparse_attention(q, cache, slots, scale=0.1).out

    overwrite()
    out = checkpoint(attend, q, use_reentrant=False) if checkpointed else attend(q)
    overwrite()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_write_that_checkpointing_repeats_is_no_overwrite(device):
    q, cache = torch.randn(1, 2, 16).bfloat16().requires_grad_(), ks.KVCache.empty(1, 4, 1, 16)
    slots, keys = ints(0, 1)[None], torch.randn(2, 1, 16)

    def layer(q):
        cache.write(slots[0], keys, keys)
        return ks.sparse_attention(q, cache, slots, scale=0.1).out.square().sum()

    assert same_bits(
        *torch.autograd.grad(checkpoint(layer, q, use_reentrant=False), q), *torch.autograd.grad(layer(q), q)
    )


def test_a_cache_from_inference_mode_serves_a_backward_pass():
    q, keys, slots = latent_problem()
    with torch.inference_mode():
        cache = ks.LatentCache(keys.clone())
    ks.sparse_attention(q, cache, slots, scale=0.1).out.square().sum().backward()
    assert q.grad.any()


def test_explain_ties_nothing():
    (q, keys, slots), state = latent_problem(), ks.AttentionState(torch.zeros(2, 2, 512))
    assert ks.explain(ks.sparse_attention, q, ks.LatentCache(keys), slots, scale=0.1, out=state).backend == "reference"
    assert not state.out.requires_grad
