"""`block_attention` and `paged_attention`."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.common import splits
from tests.conftest import TUNED
from tests.helpers import FP8, alone, batch_of, captured, filled, ints, relative_error, same_bits, write_anywhere
from tests.ops.attention.checks import assert_close_state, poisoned_state

BF16, FP16 = torch.bfloat16, torch.float16
# The dtypes of the cache and of the queries, the page size, the KV heads and the dim.
CACHES = {
    "bf16": (BF16, BF16, 128, 1, 128),
    "vLLM": (BF16, BF16, 128, 2, 64),
    "SGLang": (FP16, FP16, 1, 2, 80),
    "e4m3": (FP8, BF16, 48, 1, 256),
}
MIXED = [(300, 1), (0, 1), (140, 5), (9, 0), (3, 3)]
both = pytest.mark.parametrize("sparse", [False, True], ids=["paged", "block"])


def problem(kind, requests, heads=4, **options):
    cache_dtype, dtype, page_size, kv_heads, dim = CACHES[kind]
    batch, rows = batch_of(requests, page_size, **options)
    scales = {"k_scale": 0.02, "v_scale": 0.05} if cache_dtype == FP8 else {}
    cache = ks.KVCache.empty(batch.page_table.numel(), page_size, kv_heads, dim, dtype=cache_dtype, **scales)
    if kind == "vLLM":  # heads outside tokens, and K then V along the last dim
        memory = torch.zeros(len(cache.k), kv_heads, page_size, 2 * dim, dtype=dtype)
        cache = ks.KVCache(*memory.transpose(1, 2).chunk(2, -1))
    return torch.randn(rows, heads, dim).to(dtype), filled(cache), batch


def some_blocks(q, cache, k, among):
    return torch.rand(len(q), cache.kv_heads, among).topk(k).indices.int()


def attend(q, cache, batch, blocks=None, dtype=None, **arguments):
    arguments |= {"scale": cache.dim**-0.5, "out": poisoned_state(q, cache, dtype)}
    if blocks is None:
        return ks.paged_attention(q, cache, batch, **arguments)
    return ks.block_attention(q, cache, batch, blocks, **arguments)


def masked_dense(q, cache, batch, blocks=None, block_size=128, window=None, sinks=None, **_):
    """An oracle that shares no arithmetic with reference.py: an fp64 softmax over all keys, with a mask."""
    outs, lses, group = [], [], q.shape[1] // cache.kv_heads
    sinks = torch.full((q.shape[1],), -math.inf) if sinks is None else sinks
    for row, (request, seen) in enumerate(reference.rows_of(batch, len(q), cache.page_size)):
        position = torch.arange(max(0, seen - (window or seen)), seen)
        page = batch.page_table[request, position // cache.page_size].long()
        keys, values = (part.double() for part in cache.read(page * cache.page_size + position % cache.page_size))
        counts = ((page >= 0) & (page < len(cache.k))).expand(q.shape[1], -1)
        if blocks is not None:
            counts = counts * (blocks[row, :, :, None] == position // block_size).sum(1).repeat_interleave(group, 0)
        logits = (q[row].double().view(-1, group, cache.dim) @ keys.permute(1, 2, 0)).flatten(0, 1) * cache.dim**-0.5
        logits = torch.cat([logits + counts.double().log(), sinks.double()[:, None]], 1)
        weights = logits.softmax(1)[:, :-1].nan_to_num().unflatten(0, (-1, group))
        outs.append((weights @ values.transpose(0, 1)).flatten(0, 1))
        lses.append(logits.logsumexp(1))
    return ks.AttentionState(torch.stack(outs), torch.stack(lses))


def checked(*problem, **arguments):
    got = attend(*problem, **arguments)
    assert_close_state(got, masked_dense(*problem, **arguments))
    return got


def constant_problem(value, length):
    cache = ks.KVCache(*torch.full((2, 8, 64, 1, 64), value, dtype=BF16))
    return torch.zeros(1, 2, 64, dtype=BF16), cache, ks.Batch(torch.arange(8)[None], ints(length))


@both
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(("num_splits", "with_sinks"), [(1, True), (2, False)])
def test_each_cache_on_a_mixed_batch(device, sparse, kind, num_splits, with_sinks):
    q, cache, batch = problem(kind, MIXED)
    q = torch.cat([q, q[:1]])  # a row that no request owns
    blocks, sinks = some_blocks(q, cache, 2, 3) if sparse else None, 3 + torch.randn(4) if with_sinks else None
    checked(q, cache, batch, blocks, num_splits=num_splits, sinks=sinks)


@pytest.mark.parametrize("window", [1, 2, 64, 129, 2**40])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_window_counts_the_rows_own_token(device, window, rows):
    q, cache, batch = problem("bf16", [(330, rows), (65, rows)], ragged=False)
    checked(q, cache, batch, window=window, num_splits=2)
    assert attend(q * 0, cache, batch, window=window, num_splits=1).lse[rows - 1, 0].exp().round() == min(window, 330)


@pytest.mark.parametrize("block_size", [1, 24, 64, 200, 4096])
def test_any_block_size_with_padding_repeats_and_unseen_blocks(device, block_size):
    q, cache, batch = problem("bf16", [(min(3 * block_size + 1, 450), 2)])
    blocks = torch.tensor([[[-1, 2, 0, 3, 4]], [[3, 0, 0, 2**32 + 1, -7]]])
    checked(q, cache, batch, blocks[..., 2:3] if block_size == 4096 else blocks, block_size=block_size, num_splits=3)


@both
def test_any_head_count(device, sparse):
    q, cache, batch = problem("bf16", [(150, 3)], heads=80, ragged=False)
    blocks = some_blocks(q, cache, 1, 2) if sparse else None
    whole = checked(q, cache, batch, blocks, dtype=torch.float32, num_splits=1)
    for heads in (1, 3, 8, 16, 24):
        part = checked(q[:, :heads], cache, batch, blocks, dtype=torch.float32, num_splits=1)
        assert relative_error(part.out, whole.out[:, :heads]) < 2**-8  # the weights are rounded to bf16
        torch.testing.assert_close(part.lse, whole.lse[:, :heads])


def test_draft_rows_compression_and_visible(device):
    q, cache, batch = constant_problem(1.0, 8)

    def keys_seen(rows, window=None, **options):
        changed = ks.Batch(batch.page_table, batch.lengths, **options)
        return (
            attend(q.expand(rows, -1, -1), cache, changed, window=window, num_splits=2).lse[:, 0].exp().round().tolist()
        )

    assert keys_seen(3) == [6, 7, 8]
    assert keys_seen(8, compression=4) == [0, 0, 0, 1, 1, 1, 1, 2]
    assert keys_seen(4, visible=ints(500, -1, 3, 9999)) == [500, 0, 3, 512]
    assert keys_seen(4, window=5, visible=ints(500, -1, 3, 9999)) == [5, 0, 3, 5]


def test_empty_rows_and_splits(device):
    q, cache, batch = constant_problem(3.0, 257)
    nothing, empty = torch.full((1, 1, 65), -1), ks.Batch(batch.page_table, ints(0))
    no_requests, no_pages = ks.Batch(batch.page_table[:0], ints(), ints(0)), ks.Batch(batch.page_table[:, :0], ints(5))
    for where in (
        (batch, nothing[..., :4]),
        (batch, nothing[..., :0]),
        (empty, None),
        (no_requests, None),
        (no_pages, None),
    ):
        for num_splits, sinks in ((4, None), (4, [1.5, -math.inf]), (1, [1.5, -math.inf])):
            out, lse = attend(q, cache, *where, num_splits=num_splits, sinks=sinks and torch.tensor(sinks))
            assert (out == 0).all()
            assert lse.tolist() == [sinks or [-math.inf] * 2]
    nothing[0, 0, 64] = 256
    assert (attend(q, cache, batch, nothing, block_size=1, num_splits=4).out == 3).all()
    assert attend(q[:0], cache, batch).out.shape == (0, 2, 64)


@both
@pytest.mark.parametrize("num_splits", range(1, 9))
def test_the_sink_counts_once(device, sparse, num_splits):
    blocks = ints(-1, -1, 0, -1)[None, None] if sparse else None
    out, lse = attend(*constant_problem(1.0, 4), blocks, torch.float32, sinks=torch.zeros(2), num_splits=num_splits)
    torch.testing.assert_close(out, torch.full_like(out, 0.8), rtol=1e-6, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(5)), rtol=1e-6, atol=0)


@both
@pytest.mark.parametrize("kind", ["bf16", "SGLang", "e4m3"])
@pytest.mark.parametrize("kernels", TUNED, indirect=True)
def test_with_sinks_64_splits_are_as_accurate_as_one(kernels, sparse, kind):
    q, cache, batch = problem(kind, [(4096, 8 if kernels == "cuda" else 1)], heads=16)
    inputs, sinks = (q, cache, batch, some_blocks(q, cache, 32, 32) if sparse else None), 7 + torch.randn(16)
    wanted = masked_dense(*inputs, sinks=sinks).out
    one, many = (relative_error(attend(*inputs, sinks=sinks, num_splits=count).out, wanted) for count in (1, 64))
    assert many <= 1.1 * one < 6e-3


@both
@pytest.mark.parametrize("kind", CACHES)
def test_accuracy_at_full_size(gpu, sparse, kind):
    q, cache, batch = problem(kind, [(40_000, 1), (9000, 150), (20_001, 4)], heads=16)
    inputs, sinks = (q, cache, batch, some_blocks(q, cache, 16, 70) if sparse else None), 7 + torch.randn(16)
    wanted = masked_dense(*inputs, sinks=sinks)
    for num_splits in (1, 7, 10**6, None):
        assert_close_state(attend(*inputs, sinks=sinks, num_splits=num_splits), wanted)


@pytest.mark.parametrize("kind", ["vLLM", "e4m3"])
@pytest.mark.parametrize("reach", ["window", "blocks"])
def test_nan_outside_a_requests_keys_cannot_reach_the_result(device, kind, reach):
    q, cache, batch = problem(kind, [(150, 3)], capacity=384)
    blocks = ints(3, -1, 2).expand(3, cache.kv_heads, 3)
    arguments = {"window": 68} if reach == "window" else {"blocks": blocks, "block_size": 40}
    wanted = checked(q, cache, batch, num_splits=2, **arguments)
    unseen = reference.slots_of(
        batch.page_table[0], cache.page_size, torch.cat([torch.arange(80), torch.arange(150, 384)])
    )
    write_anywhere(cache, unseen, *torch.full((2, len(unseen), cache.kv_heads, cache.dim), math.nan))
    assert same_bits(attend(q, cache, batch, num_splits=2, **arguments).out, wanted.out)


@both
def test_a_bad_page_is_skipped(device, sparse):
    q, cache, batch = problem("e4m3", [(150, 2), (150, 2)])
    batch.page_table[1, :3] = ints(-1, 2**31 - 1, len(cache.k))
    checked(q, cache, batch, some_blocks(q, cache, 2, 2) if sparse else None, num_splits=1)


def test_strided_views_and_unequal_key_and_value_dims(device):
    cache = ks.KVCache(*torch.randn(4, 2, 8, 256).bfloat16().transpose(1, 2).split([192, 64], -1))
    q, blocks = torch.randn(192, 6, 3).bfloat16().permute(2, 1, 0), torch.randint(4, (2, 2, 3)).permute(2, 1, 0)
    batch = ks.Batch(torch.tensor([3, 9, 1, 9, 0, 9, 2, 9])[None, ::2], ints(30))
    checked(q, cache, batch, blocks, block_size=8, sinks=torch.randn(12).bfloat16()[::2])


def test_page_offsets_beyond_32_bits(device):
    memory = torch.empty(2144, 1_002_240, dtype=torch.uint8)[:, : 64 * 128].view(FP8).view(2144, 64, 1, 128)
    cache, entries = ks.KVCache(*memory.chunk(2, -1)), torch.randn(2, 64, 1, 64)
    for page in (0, 2143):
        write_anywhere(cache, page * 64 + torch.arange(64), *entries)
    q = torch.randn(1, 4, 64).bfloat16().expand(2, -1, -1)
    out, _ = checked(q, cache, ks.Batch(ints(0, 2143)[:, None], ints(64, 64)))
    assert same_bits(out[0], out[1])


@pytest.mark.parametrize("reach", ["dense", "window", "blocks"])
def test_batch_invariance(device, reach):
    requests = [(700, 2), (1100, 1)] + ([(5000, 40)] + [(3000, 1)] * 21 if device.startswith("cuda") else [])
    q, cache, batch = problem("bf16", requests, heads=2)
    blocks = some_blocks(q, cache, 5, 6) if reach == "blocks" else None
    arguments = {"batch_invariant": True, "dtype": torch.float32} | ({"window": 600} if reach == "window" else {})
    together = attend(q, cache, batch, blocks, **arguments)
    single = checked(q[:1], cache, alone(batch, len(q), 0, 128), blocks if blocks is None else blocks[:1], **arguments)
    assert same_bits(single.out[0], together.out[0])
    assert same_bits(single.lse[0], together.lse[0])


def test_batch_invariance_keeps_a_later_rows_nan_from_an_earlier_row(device):
    q, cache, batch = problem("bf16", [(40, 2)])
    wanted = attend(q, cache, batch, batch_invariant=True, num_splits=1).out
    cache.v[0, 39] = math.nan
    assert same_bits(attend(q, cache, batch, batch_invariant=True, num_splits=1).out[0], wanted[0])


def test_one_split_launches_no_reduce(kernels):
    inputs, options = problem("bf16", [(200, 2)]), {"num_splits": 1, "sinks": torch.randn(4)}
    checked(*inputs, **options)
    assert ks.explain(ks.paged_attention, *inputs, scale=1.0, **options).launches == 1


@both
@pytest.mark.parametrize("ragged", [False, True])
def test_rows_are_taken_in_passes_when_the_partials_are_large(kernels, monkeypatch, sparse, ragged):
    monkeypatch.setattr(splits, "PARTIALS_BYTES", 2 * 2 * 4 * 129 * 4)
    q, cache, batch = problem("bf16", [(200, 3), (90, 3)], ragged=ragged)
    checked(q, cache, batch, some_blocks(q, cache, 1, 2) if sparse else None, num_splits=2)


@both
def test_a_graph_captured_at_one_length_replays_at_any_other(gpu, sparse):
    q, cache, batch = problem("bf16", [(1, 2), (1, 2)], capacity=1 << 14)
    blocks = some_blocks(q, cache, 16, 20) if sparse else None
    graph, got = captured(lambda: attend(q, cache, batch, blocks))
    for lengths in ((1 << 14, 300), (0, 2500)):
        batch.lengths.copy_(ints(*lengths))
        graph.replay()
        assert same_bits(got.out, checked(q, cache, batch, blocks).out)
