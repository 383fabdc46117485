"""Attention over selected pools and a tail, and over latents that a page table finds."""

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import alone, batch_of, filled, ints, same_bits
from tests.ops.attention.checks import assert_close_state, poisoned_state

CACHES = {
    "528": lambda pages: ks.LatentCache.empty(pages, 16, format="fp8_nope"),
    "584": lambda pages: ks.LatentCache.empty(pages, 16, 584),
    "576": lambda pages: ks.LatentCache.empty(pages, 16, 576),
    "kv": lambda pages: ks.KVCache.empty(pages, 16, 2, 64),
}
MIXED = [(202, 4), (0, 1), (3, 3)]


def problem(kind, requests, heads):
    batch, rows = batch_of(requests, 16)
    cache = filled(CACHES[kind](batch.page_table.numel()))
    return torch.randn(rows, heads, cache.dim).bfloat16(), cache, batch


def assert_attends_to(got, q, cache, batch, positions, sinks=None):
    """`positions` takes a row and the keys that it sees."""
    slots = torch.full((len(q), 4200), -1)
    for row, (request, seen) in enumerate(reference.rows_of(batch, len(q), 16)):
        own = ints(*positions(row, seen))
        slots[row, : len(own)] = reference.slots_of(batch.page_table[request], 16, own)
    assert_close_state(got, reference.sparse_attention(q, [(cache, slots)], cache.dim**-0.5, sinks))


def check_pools(q, cache, batch, pools, size, tail, **options):
    def positions(row, seen):
        start = (seen if tail == "unfinished" else seen - 1) // size * size
        listed = [pool * size + place for pool in pools[row].tolist() for place in range(size)]
        return [key for key in [*listed, *range(start, seen)] if 0 <= key < seen]

    options |= {"block_size": size, "tail": tail, "scale": cache.dim**-0.5, "out": poisoned_state(q, cache)}
    got = ks.block_attention(q, cache, batch, pools, **options)
    assert_attends_to(got, q, cache, batch, positions, options.get("sinks"))
    return got


@pytest.mark.parametrize(("kind", "size", "tail"), [("528", 4, "unfinished"), ("kv", 8, "own")])
def test_pools_and_the_tail(device, kind, size, tail):
    q, cache, batch = problem(kind, MIXED, 4)
    pools = torch.rand(len(q), 200 // size + 2).topk(20).indices
    pools[0, 3:9], pools[1] = -1, -1
    check_pools(q, cache, batch, pools, size, tail, sinks=2 + torch.randn(4), num_splits=2)


@pytest.mark.parametrize("tail", ["unfinished", "own"])
def test_a_row_that_finishes_its_pool_has_a_tail_only_if_it_is_its_own(tail):
    q, cache, batch = problem("576", [(9, 3)], 1)
    _, lse = ks.block_attention(q * 0, cache, batch, ints(-1)[None].expand(3, 1), scale=1.0, block_size=4, tail=tail)
    assert lse.exp().round().flatten().tolist() == [3, 4 if tail == "own" else 0, 1]


def test_a_window_of_latents_with_queries_in_two_parts(device):
    (q, cache, batch), sinks = problem("584", MIXED, 8), torch.randn(8)
    got = ks.paged_attention(
        q[..., :448], cache, batch, q_rope=q[..., 448:].clone(), scale=512**-0.5, window=70, sinks=sinks, num_splits=1
    )
    assert_attends_to(got, q, cache, batch, lambda _, seen: range(max(0, seen - 70), seen), sinks)


@pytest.mark.parametrize(("kind", "heads"), [("528", 8), ("528", 64), ("576", 16), ("576", 64), ("kv", 24)])
def test_a_models_pools_give_a_row_the_same_bits_alone(gpu, kind, heads):
    q, cache, batch = problem(kind, [(9000, 150), (2049, 3)], heads)
    pools = torch.rand(len(q), 2200).topk(512).indices.int()
    check_pools(q, cache, batch, pools, 4, "unfinished")
    whole = check_pools(q, cache, batch, pools, 4, "unfinished", batch_invariant=True)
    one = check_pools(q[7:8], cache, alone(batch, len(q), 7, 16), pools[7:8], 4, "unfinished", batch_invariant=True)
    assert same_bits(one.out, whole.out[7:8])


def test_a_part_of_out_may_be_left_out(real_device):
    q, cache, batch = problem("kv", MIXED, 4)
    parts = torch.randn(2, len(q), 4, 64), torch.randn(2, len(q), 4)
    for call in (
        lambda **out: ks.paged_attention(q, cache, batch, scale=0.1, **out),
        lambda **out: ks.sparse_attention(q, cache, ints(1, 5).expand(len(q), 2), scale=0.1, **out),
        lambda **out: ks.merge_states(*parts, **out),
    ):
        wanted = call()
        for name, part in wanted._asdict().items():
            buffer = torch.empty_like(part)
            got = call(out=ks.AttentionState(**{name: buffer}))
            assert getattr(got, name) is buffer
            assert all(map(same_bits, got, wanted))
