"""`index_scores` and `select_tokens`."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import (
    FP8,
    POISON,
    assert_same_selection,
    captured,
    filled,
    ints,
    poisoned_selection,
    relative_error,
    same_bits,
    shuffled_table,
)

# Hopper's FP8 tensor cores keep about 14 bits of a sum; the others accumulate in fp32.
FP8_TOLERANCE, TOLERANCE = 2**-11, 1e-5


def layer(rows, requests, pages, *, heads=32, page_size=64, dim=128, dtype=torch.uint8):
    cache = ks.IndexCache.empty(requests * pages, page_size, dim, dtype=dtype, scale=0.5 if dtype == FP8 else 1.0)
    q = torch.randn(rows, heads, dim).to(FP8 if dtype == torch.uint8 else dtype)
    return q, torch.randn(rows, heads), filled(cache), shuffled_table(requests, pages)


def checked_scores(q, weights, cache, batch):
    got = torch.full((len(q), batch.capacity(cache.page_size)), math.nan)
    ks.index_scores(q, weights, cache, batch, out=got)
    wanted = reference.index_scores(
        q, weights, cache, batch.page_table, reference.rows_of(batch, len(q), cache.page_size)
    )
    seen = wanted > -math.inf
    assert (got[~seen] == -math.inf).all()
    if seen.any():
        assert relative_error(got[seen], wanted[seen]) < (FP8_TOLERANCE if q.dtype == FP8 else TOLERANCE)
    return got


def keys_seen(rows, requests, *arguments, **keywords):
    q, weights, cache, table = layer(rows, requests, 2, page_size=16)
    return checked_scores(q, weights, cache, ks.Batch(table, *arguments, **keywords)).isfinite().sum(1).tolist()


def test_a_small_example(device):
    cache = ks.IndexCache(torch.tensor([[[1.0, 0.0], [0.0, 1.0]], [[-1.0, 2.0], [9.0, 9.0]]], dtype=torch.bfloat16))
    q = torch.tensor([[[1.0, 1.0], [2.0, -1.0]]], dtype=torch.bfloat16)
    got = ks.index_scores(q, torch.tensor([[3.0, -1.0]]), cache, ks.Batch(ints(1, 0)[None], ints(3)))
    assert got.tolist() == [[3.0, 45.0, 1.0, -math.inf]]


def test_a_huge_or_infinite_logit_keeps_its_value_and_a_negative_one_counts_nothing(device):
    q, weights, cache, _ = layer(1, 1, 1, page_size=128, dtype=torch.bfloat16)
    cache.buffer.zero_()[0, :4, 0] = torch.tensor([-math.inf, 2.0**127, math.inf, math.nan])
    got = ks.index_scores(torch.ones_like(q), torch.full_like(weights, 2**-6), cache, ks.Batch(ints(0)[None], ints(4)))
    torch.testing.assert_close(got[0, :4], torch.tensor([0, 2.0**126, math.inf, math.nan]), equal_nan=True)


def test_draft_rows_see_one_more_key_each(device):
    assert keys_seen(6, 2, ints(8, 2)) == [6, 7, 8, 0, 1, 2]


def test_compressed_keys_do_not_leak_the_future(device):
    assert keys_seen(8, 1, ints(8), compression=4) == [0, 0, 0, 1, 1, 1, 1, 2]


def test_ragged_rows_and_rows_past_the_last_request(device):
    assert keys_seen(9, 4, ints(5, 30, 9, 32), ints(0, 3, 3, 4, 7)) == [3, 4, 5, 9, 30, 31, 32, 0, 0]


def test_visible_overrides_the_lengths(device):
    visible = torch.tensor([7, -1, 2**40, 3])
    assert keys_seen(4, 2, ints(1, 1), ints(0, 1, 3), visible=visible) == [7, 0, 32, 0]


def test_lengths_clamp(device):
    assert keys_seen(4, 2, torch.tensor([-5, 2**40])) == [0, 0, 31, 32]


def test_many_ragged_requests(device):
    counts = torch.randint(0, 2, (150,))
    starts = torch.cat([ints(0), counts.cumsum(0)])
    lengths = torch.arange(150) % 30 + 1
    assert keys_seen(int(counts.sum()), 150, lengths, starts, max_queries=8) == lengths[counts > 0].tolist()


@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "page_size"),
    [
        (torch.uint8, 64, 128, 64),
        (torch.uint8, 3, 128, 1),
        (torch.uint8, 100, 128, 5),
        (torch.bfloat16, 32, 128, 128),
        (torch.bfloat16, 64, 256, 64),
        (torch.float16, 24, 72, 16),
        (FP8, 1, 64, 48),
    ],
)
def test_caches_and_shapes(device, dtype, heads, dim, page_size):
    q, weights, cache, table = layer(7, 2, -(-200 // page_size), heads=heads, page_size=page_size, dim=dim, dtype=dtype)
    checked_scores(q, weights, cache, ks.Batch(table, ints(200, 67), ints(0, 5, 7)))


def test_strided_views(device):
    q, weights, cache, table = layer(4, 2, 2, dtype=torch.bfloat16)
    wanted = checked_scores(q, weights, cache, ks.Batch(table, ints(100, 67)))

    def turned(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    batch = ks.Batch(turned(table.long()), ints(100, 0, 67, 0)[::2])
    got = ks.index_scores(
        turned(q), turned(weights), ks.IndexCache(turned(cache.buffer)), batch, out=turned(wanted * 0)
    )
    torch.testing.assert_close(got, wanted)


def test_bf16_queries_are_quantised_for_an_fp8_cache(device):
    _, weights, cache, table = layer(2, 2, 2)
    q, batch = torch.randn(2, 32, 128).bfloat16(), ks.Batch(table, ints(100, 128))
    wanted = checked_scores(*ks.quantize_index_queries(q, weights), cache, batch)
    assert same_bits(ks.index_scores(q, weights, cache, batch), wanted)


def test_without_fill_unseen_keys_stay_unwritten(device):
    q, weights, cache, table = layer(2, 1, 3)
    out = torch.full((2, 192), float(POISON))
    ks.index_scores(q, weights, cache, ks.Batch(table, ints(70)), fill=False, out=out)
    assert (out != POISON).tolist() == [[i < seen for i in range(192)] for seen in (69, 70)]


def test_garbage_past_the_length_and_bad_pages_stay_contained(device):
    q, weights, cache, table = layer(2, 2, 3)
    batch = ks.Batch(table, ints(70, 150))
    wanted = checked_scores(q, weights, cache, batch)
    cache.write(table[0, 1] * 64 + torch.arange(6, 64), torch.full((58, 128), math.nan))
    table[0, 2], table[1, 0], table[1, 1] = 2**31 - 1, -5, 6
    got = checked_scores(q, weights, cache, batch)
    assert same_bits(got[0], wanted[0])
    assert (got[1, :128] == -math.inf).all()


def test_page_offsets_beyond_32_bits(device):
    memory = torch.empty(2144, 1_002_240, dtype=torch.uint8)
    cache = ks.IndexCache(memory[:, : 64 * 132].view(2144, 64, 1, 132))
    keys = torch.randn(4, 128)
    cache.write(ints(0, 1, 2, 3, *range(2143 * 64, 2143 * 64 + 4)), torch.cat([keys, keys]))
    q, weights = torch.randn(1, 32, 128).to(FP8).expand(2, -1, -1), torch.randn(1, 32).expand(2, -1)
    got = checked_scores(q, weights, cache, ks.Batch(ints(0, 2143)[:, None], ints(4, 4)))
    assert same_bits(got[0], got[1])


@pytest.mark.parametrize(("dtype", "heads"), [(torch.uint8, 64), (torch.uint8, 32), (torch.bfloat16, 8)])
def test_a_rows_bits_do_not_depend_on_the_batch(device, dtype, heads):
    q, weights, cache, table = layer(17, 2, 4, heads=heads, dtype=dtype)
    together = checked_scores(q, weights, cache, ks.Batch(table, ints(250, 99), ints(0, 16, 17)))
    for count in (1, 2, 4):
        rows = slice(16 - count, 16)
        assert same_bits(ks.index_scores(q[rows], weights[rows], cache, ks.Batch(table[:1], ints(250))), together[rows])


@pytest.mark.parametrize("scratch_bytes", [256 << 20, 4096 + 3 * 1100])
def test_select_tokens_is_the_topk_of_the_scores(device, scratch_bytes):
    q, weights, cache, table = layer(9, 3, 4)
    batch = ks.Batch(table, ints(256, 20, 130), ints(0, 4, 5, 8))
    requests, seen = torch.tensor(reference.rows_of(batch, 9, 64)).T
    scores = checked_scores(q, weights, cache, batch)
    wanted = reference.topk(scores, 32, lengths=seen, page_table=table, page_size=64, requests=requests)
    for hint in (None, wanted.positions[:3], wanted.positions):
        out = poisoned_selection(9, 32)
        ks.select_tokens(q, weights, cache, batch, 32, hint=hint, hint_shift=seen, out=out, scratch_bytes=scratch_bytes)
        assert_same_selection(out, wanted)


def test_empty_batches(device):
    q, weights, cache, table = layer(2, 2, 1)
    assert ks.select_tokens(q[:0], weights[:0], cache, ks.Batch(table[:0], ints()), 8).slots.shape == (0, 8)
    assert ks.index_scores(q[:0], weights[:0], cache, ks.Batch(table, ints(1, 1))).shape == (0, 64)
    for batch in (
        ks.Batch(table, ints(0, 0)),
        ks.Batch(table[:, :0], ints(5, 5)),
        ks.Batch(table[:0], ints(), ints(0)),
    ):
        assert (ks.select_tokens(q, weights, cache, batch, 8).slots == -1).all()


def test_a_graph_replays_at_any_length(gpu):
    q, weights, cache, table = layer(4, 2, 1024)
    batch = ks.Batch(table, ints(1, 0))
    graph, got = captured(lambda: ks.select_tokens(q, weights, cache, batch, 512, return_scores=True))
    for lengths in ([65536, 300], [0, 9000], [40000, 40001]):
        batch.lengths.copy_(ints(*lengths))
        graph.replay()
        assert_same_selection(got, ks.select_tokens(q, weights, cache, batch, 512, return_scores=True))
        assert (got.positions >= 0).sum(1)[1::2].tolist() == [min(length, 512) for length in lengths]


def test_a_long_prompt_runs_in_bounded_scratch(gpu):
    _, weights, cache, table = layer(8192, 1, (1 << 14) + 128, heads=64)
    q, batch = torch.randn(8192, 64, 128).bfloat16(), ks.Batch(table, ints((1 << 20) + 8192))
    out = poisoned_selection(8192, 2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ks.select_tokens(q, weights, cache, batch, 2048, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20
    last = ks.select_tokens(q[-1:], weights[-1:], cache, batch, 2048, return_scores=True)
    assert_same_selection(ks.Selection(*(buffer[-1:] for buffer in out)), last)
