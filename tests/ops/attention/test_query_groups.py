"""Neighbouring rows that read the keys they share once."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.compat import flash_mla
from keysieve.kernels.sm90.attention_fwd.query_groups import plan
from keysieve.runtime.observe import observing
from tests.helpers import captured, filled, same_bits, scratch_at
from tests.ops.attention.checks import TOLERANCE, assert_each_head_is_close
from tests.ops.attention.test_sparse import attend, checked, problem


def from_pools(rows, size, k, pool, slots):
    """Each group's rows choose k of the same `pool` slots, in any order."""
    pools = torch.rand(-(-rows // size), slots).topk(pool).indices.repeat_interleave(size, 0)[:rows]
    return pools.gather(1, torch.rand(rows, pool).topk(k).indices).int()


def with_statuses(call, groups):
    """Its result, and for each group whether its union gave that."""
    frames = []
    with observing(lambda _, frame: frames.append(frame) or True):
        result = call()
    (frame,) = frames
    statuses = scratch_at(frame, frame.scratch2, plan.STATUS_BYTES * groups).view(groups, -1)
    return result, statuses[:, 8:].bool().all(1).tolist()


def test_only_groups_that_share_enough_distinct_slots_get_a_union(tuned, two_blocks):
    q, cache, _ = problem("576", 22, 12, 70, pages=8)
    slots = from_pools(22, 4, 70, 90, 512)
    slots[:4] = from_pools(4, 4, 70, 150, 512)
    slots[18], slots[19, 3:40], slots[17, 7] = -1, 512, -9
    slots[4:8] = torch.randperm(512)[:280].view(4, 70)
    slots[11, 5] = slots[11, 60]
    slots[12:16] = from_pools(4, 4, 70, 150, 512)
    _, grouped = with_statuses(lambda: checked(q, cache, slots, sinks=4 + torch.randn(12), num_splits=1), 6)
    assert grouped == [False, False, False, True, True, False]  # the first would be alone in its round


def test_a_neighbours_nan_or_infinity_stays_with_it(tuned, two_blocks):
    q, cache, _ = problem("512", 16, 3, 20)
    slots = from_pools(16, 8, 20, 50, 250).long()
    wanted, grouped = with_statuses(lambda: checked(q, cache, slots, num_splits=1, dtype=torch.float32), 2)
    assert grouped == [True, True]
    cache.buffer.view(-1, 512)[250, 3], cache.buffer.view(-1, 512)[251, 500] = math.nan, -math.inf
    slots[7, 0], slots[15, 0] = 250, 251
    got, grouped = with_statuses(lambda: attend(q, cache, slots, num_splits=1, dtype=torch.float32), 2)
    assert grouped == [False, False]
    clean = torch.arange(16) % 8 != 7
    assert_each_head_is_close(*(ks.AttentionState(*(part[clean] for part in state)) for state in (got, wanted)))


def kv_problem(rows, heads, kv_heads, dim, pages, dtype=torch.bfloat16):
    cache = filled(ks.KVCache.empty(pages, 64, kv_heads, dim, dtype=dtype))
    return torch.randn(rows, heads, dim).to(dtype), cache


@pytest.mark.parametrize(("heads", "size"), [(6, 16), (16, 8), (20, 4)])
def test_a_kv_caches_groups(tuned, two_blocks, heads, size):
    """The second repeats a slot, one KV head of the third meets a neighbour's NaN, and the last is not whole."""
    rows = 3 * size + 1
    (q, cache), slots = kv_problem(rows, heads, 2, 64, pages=3), from_pools(rows, size, 45, 52, 190)
    slots[2], slots[3, 3:40], slots[size, 5] = -1, 192, slots[size, 6]
    wanted, grouped = with_statuses(lambda: checked(q, cache, slots, sinks=torch.ones(heads), num_splits=1), 4)
    assert grouped == [True, False, True, False]
    cache.v[2, 63, 1, 7], slots[2 * size, 0] = math.nan, 191
    got, grouped = with_statuses(lambda: attend(q, cache, slots, sinks=torch.ones(heads), num_splits=1), 4)
    assert grouped == [True, False, False, False]
    clean = torch.arange(rows) != 2 * size
    assert_each_head_is_close(*(ks.AttentionState(*(part[clean] for part in state)) for state in (got, wanted)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "k", "dtype"),
    [
        (32, 8, 128, 2048, torch.bfloat16),
        (9, 3, 64, 512, torch.float16),
        (2, 2, 128, 4096, torch.bfloat16),
        (32, 4, 64, 1000, torch.bfloat16),
        (32, 2, 128, 2048, torch.bfloat16),
    ],
)
def test_a_kv_caches_graph_follows_the_overlap(hopper, heads, kv_heads, dim, k, dtype):
    rows, size = 4099, plan.plan_groups(heads // kv_heads, k, latent=False).size
    (q, cache), slots = kv_problem(rows, heads, kv_heads, dim, 1024, dtype), torch.zeros(rows, k, dtype=torch.int32)
    graph, got = captured(lambda: ks.sparse_attention(q, cache, slots, scale=dim**-0.5))
    for pool, least, most in ((k, 0.99, 1), (2 * k, 0.99, 1), (65536, 0, 0), (6 * k + 64, 0, 1)):
        slots.copy_(from_pools(rows, size, k, pool, 65536))
        slots[torch.arange(k) >= torch.arange(rows)[:, None] * 8] = -1
        graph.replay()
        again, grouped = with_statuses(lambda: attend(q, cache, slots), -(-rows // size))
        full = grouped[k // 8 // size :]
        assert least <= sum(full) / len(full) <= most
        assert all(map(same_bits, got, again))
        assert_each_head_is_close(got, attend(q, cache, slots, batch_invariant=True, num_splits=1))


def test_batch_invariant_rows_are_never_grouped(tuned):
    q, cache, slots = problem("576", 600, 16, 512)
    for invariant in (False, True):
        found = ks.explain(ks.sparse_attention, q, cache, slots, scale=1.0, num_splits=1, batch_invariant=invariant)
        assert list(found.kernels)[:2] == (["attend", "reduce"] if invariant else ["index union", "attend by group"])


@pytest.mark.parametrize(("heads", "rows", "k"), [(16, 4099, 2048), (8, 4099, 2048), (5, 40_000, 512), (9, 4099, 4096)])
def test_a_graph_follows_the_overlap_and_always_gives_the_same_bits(hopper, heads, rows, k):
    size, (q, cache, slots) = 4 if heads > 8 else 8, problem("576", rows, heads, k, pages=512)
    content, options = q[..., :512], {"q_rope": q[..., 512:].clone(), "sinks": torch.randn(heads)}
    graph, got = captured(lambda: ks.sparse_attention(content, cache, slots, scale=576**-0.5, **options))
    for pool, least, most in ((k, 0.8, 1), (3 * k // 2, 0.8, 1), (32768, 0, 0), (k * size * 9 // 10, 0, 1)):
        slots.copy_(from_pools(rows, size, k, pool, 32768))
        slots[torch.arange(k) >= torch.arange(rows)[:, None] * 8] = -1
        graph.replay()
        again, grouped = with_statuses(lambda: attend(content, cache, slots, **options), -(-rows // size))
        full = grouped[k // 8 // size :]
        assert least <= sum(full) / len(full) <= most
        assert all(map(same_bits, got, again))
        assert_each_head_is_close(got, attend(content, cache, slots, batch_invariant=True, num_splits=1, **options))


def test_flash_mlas_lengths_and_largest_logits(hopper):
    q, cache, _ = problem("576", 1056, 16, 512, pages=64)
    slots, lengths = from_pools(1056, 4, 512, 600, 4096)[:, None], torch.randint(300, 600, (1056,)).int()
    lengths[5], sinks = 0, torch.randn(16)

    def forward(some):
        keys = cache.buffer.view(-1, 1, 576)
        return flash_mla.flash_mla_sparse_fwd(q[some], keys, slots[some], 576**-0.5, 512, sinks, lengths[some])

    together, grouped = with_statuses(lambda: forward(slice(None)), 264)
    assert sum(grouped) > 250
    for got, wanted in zip(together, forward(slice(0, 200)), strict=True):
        torch.testing.assert_close(got[:200], wanted, rtol=0, atol=TOLERANCE)
