"""`sparse_attention`."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.common import splits
from tests.helpers import FP8, captured, filled, ints, relative_error, same_bits, write_anywhere
from tests.ops.attention.checks import assert_close_state, poisoned_state

CACHES = {
    "656": lambda pages: ks.LatentCache.empty(pages, 64, 656),
    "584": lambda pages: ks.LatentCache.empty(pages * 32, 2, 584),
    "576": lambda pages: ks.LatentCache.empty(pages, 64, 576),
    "512": lambda pages: ks.LatentCache.empty(pages * 13, 5, 512),
    "528": lambda pages: ks.LatentCache.empty(pages, 64, 528),
    "e4m3": lambda pages: ks.LatentCache.empty(pages * 16, 4, 576, format="e4m3", scale=0.02),
    "kv bf16": lambda pages: ks.KVCache.empty(pages, 64, 2, 64),
    "kv fp16": lambda pages: ks.KVCache.empty(pages * 64, 1, 4, 80, dtype=torch.float16),
    "kv e4m3": lambda pages: ks.KVCache.empty(pages, 64, 1, 128, dtype=FP8, k_scale=0.02, v_scale=0.05),
}


def problem(kind, rows, heads, k, pages=4):
    cache = filled(CACHES[kind](pages))
    q = torch.randn(rows, heads, cache.dim).to(torch.float16 if kind == "kv fp16" else torch.bfloat16)
    return q, cache, torch.randint(pages * 64, (rows, k), dtype=torch.int32)


def attend(q, cache, slots, dtype=None, **arguments):
    """Runs into poisoned buffers."""
    return ks.sparse_attention(q, cache, slots, scale=cache.dim**-0.5, out=poisoned_state(q, cache, dtype), **arguments)


def checked(q, cache, slots, **arguments):
    got = attend(q, cache, slots, **arguments)
    sources = [(cache, slots), *([arguments["extra"]] if "extra" in arguments else [])]
    wanted = reference.sparse_attention(q, sources, cache.dim**-0.5, arguments.get("sinks"))
    assert_close_state(got, wanted)
    return got


def constant_cache(kind, value):
    cache = CACHES[kind](1)
    if isinstance(cache, ks.KVCache):
        values = torch.full((4, cache.kv_heads, cache.dim), value)
        write_anywhere(cache, torch.arange(4), values, values)
    else:
        write_anywhere(cache, torch.arange(4), torch.full((4, cache.dim), value))
    return cache


@pytest.mark.parametrize(("kind", "heads"), [("576", 16), ("584", 3)])
def test_queries_in_two_parts_give_the_same_bits(device, kind, heads):
    q, cache, slots = problem(kind, 2, heads, 40)
    content, rope = q[..., :-64].transpose(0, 1).contiguous().transpose(0, 1), q[..., -64:].clone()
    assert all(map(same_bits, attend(content, cache, slots, q_rope=rope), checked(q, cache, slots)))


def test_queries_in_two_parts_must_add_up_to_a_latent():
    q, cache, slots = problem("576", 2, 4, 8)
    with pytest.raises(ValueError, match=r"q, for the cache and beside q_rope, has shape \[2, 4, 576\].*512"):
        attend(q, cache, slots, q_rope=q[..., :64])
    with pytest.raises(ValueError, match=r"q_rope has shape \[2, 4, 32\]"):
        attend(q[..., :512], cache, slots, q_rope=q[..., :32])
    q, cache, slots = problem("kv e4m3", 2, 4, 8)
    with pytest.raises(ks.Unsupported, match="q_rope is given with a KVCache"):
        attend(q[..., :64], cache, slots, q_rope=q[..., 64:])


def test_the_reference_agrees_with_torchs_attention():
    q, cache, slots = problem("kv bf16", 1, 6, 50)
    keys, values = (part[0].transpose(0, 1).double() for part in cache.read(slots))
    wanted = torch.nn.functional.scaled_dot_product_attention(q[0, :, None].double(), keys, values, enable_gqa=True)
    torch.testing.assert_close(reference.sparse_attention(q, [(cache, slots)], 0.125).out[0], wanted[:, 0])


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(("num_splits", "with_sinks"), [(1, False), (1, True), (3, True), (None, False)])
def test_each_cache(device, kind, num_splits, with_sinks):
    q, cache, slots = problem(kind, 2, 8, 150)
    slots[0, ::3], slots[1, 100:] = -1, 2**31 - 1
    checked(q, cache, slots, num_splits=num_splits, sinks=4 + torch.randn(8) if with_sinks else None)


@pytest.mark.parametrize("kind", ["656", "584", "576", "kv bf16"])
@pytest.mark.parametrize("heads", [16, 128])
def test_accuracy_at_full_size_and_any_number_of_splits(gpu, kind, heads):
    q, cache, slots = problem(kind, 4, heads, 2048, pages=128)
    for num_splits in (1, 2, 7, 64, 10**6, None):
        for sinks in (None, 7 + torch.randn(heads)):
            checked(q, cache, slots, num_splits=num_splits, sinks=sinks)


@pytest.mark.parametrize(("kind", "other"), [("584", "584"), ("512", "584"), ("656", "576"), ("kv bf16", "kv bf16")])
@pytest.mark.parametrize("num_splits", [1, 2, 9])
def test_an_extra_source_joins_the_same_softmax(device, kind, other, num_splits):
    q, cache, slots = problem(kind, 2, 4, 70)
    _, second, more = problem(other, 2, 4, 130, pages=3)
    checked(q, cache, slots, extra=(second, more.long()), sinks=torch.randn(4), num_splits=num_splits)


@pytest.mark.parametrize("kind", ["656", "kv bf16"])
def test_empty_rows_and_splits(device, kind):
    cache = constant_cache(kind, 3.0)
    q, nothing = torch.randn(1, 2, cache.dim).bfloat16(), torch.full((1, 256), -1)
    for slots, num_splits in ((nothing, 4), (nothing, 1), (nothing[:, :0], None)):
        out, lse = attend(q, cache, slots, num_splits=num_splits)
        assert (out == 0).all()
        assert (lse == -math.inf).all()
        out, lse = attend(q, cache, slots, num_splits=num_splits, sinks=torch.tensor([1.5, -math.inf]))
        assert (out == 0).all()
        assert lse.tolist() == [[1.5, -math.inf]]
    nothing[0, 64] = 0
    for num_splits in (1, 4):
        assert (attend(q, cache, nothing, num_splits=num_splits).out == 3).all()
    assert attend(q[:0], cache, nothing[:0]).out.shape == (0, 2, cache.value_dim)


@pytest.mark.parametrize("kind", ["584", "kv bf16"])
@pytest.mark.parametrize("num_splits", range(1, 9))
def test_the_sink_counts_once(device, kind, num_splits):
    cache = constant_cache(kind, 1.0)
    slots = torch.full((1, 512), -1)
    slots[0, 64:68] = torch.arange(4)
    q = torch.zeros(1, 2, cache.dim, dtype=torch.bfloat16)
    out, lse = attend(q, cache, slots, torch.float32, sinks=torch.zeros(2), num_splits=num_splits)
    torch.testing.assert_close(out, torch.full_like(out, 0.8), rtol=1e-6, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(5)), rtol=1e-6, atol=0)


def test_any_head_count(device):
    q, cache, slots = problem("656", 1, 64, 64)
    whole = checked(q, cache, slots, dtype=torch.float32)
    for heads in (1, 3, 8, 16, 24):
        part = checked(q[:, :heads], cache, slots, dtype=torch.float32)
        assert relative_error(part.out, whole.out[:, :heads]) < 2**-8  # the weights are rounded to bf16
        torch.testing.assert_close(part.lse, whole.lse[:, :heads])


@pytest.mark.parametrize("kind", ["656", "584", "kv bf16"])
def test_nan_in_unselected_slots_cannot_reach_the_result(device, kind):
    q, cache, _ = problem(kind, 1, 4, 1)
    slots = ints(5, -1, 9, 256, -7, 200)[None]
    wanted = checked(q, cache, slots)
    others = torch.tensor([slot for slot in range(256) if slot not in (5, 9, 200)])
    nan = torch.full((253, cache.kv_heads, 64) if kind == "kv bf16" else (253, cache.dim), math.nan)
    write_anywhere(cache, others, *[nan] * (2 if kind == "kv bf16" else 1))
    assert same_bits(attend(q, cache, slots).out, wanted.out)


def test_strided_views_and_unequal_key_and_value_dims(device):
    memory = torch.randn(4, 2, 8, 256).bfloat16()
    cache = ks.KVCache(*memory.transpose(1, 2).split([192, 64], -1))
    q, slots = torch.randn(192, 6, 3).bfloat16().permute(2, 1, 0), torch.randint(32, (40, 3)).T
    checked(q, cache, slots, sinks=torch.randn(12).bfloat16()[::2])


def test_page_offsets_beyond_32_bits(device):
    memory = torch.empty(2144, 1_002_240, dtype=torch.uint8)
    cache = ks.LatentCache(memory[:, : 64 * 656].view(2144, 64, 1, 656))
    slots, keys = ints(0, 1, 2143 * 64, 2143 * 64 + 1), torch.randn(2, 576)
    cache.write(slots, torch.cat([keys, keys]))
    out, _ = checked(torch.randn(1, 4, 576).bfloat16().expand(2, -1, -1), cache, slots.view(2, 2))
    assert same_bits(out[0], out[1])


@pytest.mark.parametrize(("kind", "heads"), [("656", 16), ("584", 1), ("656", 64), ("kv bf16", 16)])
def test_batch_invariance(device, kind, heads):
    q, cache, slots = problem(kind, 128 if device.startswith("cuda") else 2, heads, 1100 if heads < 64 else 400)
    together = attend(q, cache, slots, batch_invariant=True)
    alone = checked(q[1:2], cache, slots[1:2], batch_invariant=True)
    assert same_bits(alone.out[0], together.out[1])
    assert same_bits(alone.lse[0], together.lse[1])


def test_one_split_launches_no_reduce(kernels):
    inputs, options = problem("kv bf16", 2, 8, 150), {"num_splits": 1, "sinks": torch.randn(8)}
    checked(*inputs, **options)
    assert ks.explain(ks.sparse_attention, *inputs, scale=1.0, **options).launches == 1


def test_rows_are_taken_in_passes_when_the_partials_are_large(kernels, monkeypatch):
    monkeypatch.setattr(splits, "PARTIALS_BYTES", 2 * 3 * 8 * 65 * 4)
    checked(*problem("kv bf16", 5, 8, 192), num_splits=3)


def test_a_graph_replays_with_other_slots(gpu):
    q, cache, slots = problem("656", 2, 16, 512)
    live = torch.full_like(slots, -1)
    graph, got = captured(lambda: attend(q, cache, live))
    live.copy_(slots)
    graph.replay()
    assert same_bits(got.out, checked(q, cache, slots).out)
