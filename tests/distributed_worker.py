"""One rank of test_distributed.py.

Every rank builds the same whole problem, keeps its own pages of it, and compares with the single-process result.
"""

import math

import pytest
import torch
import torch.distributed as dist

import keysieve as ks
from keysieve import distributed
from tests.helpers import FP8, batch_of, filled, ints, relative_error, same_bits

# A long request with draft rows, one whose keys all lie on rank 0, an empty one, and a prefill across a page's end.
REQUESTS = [(1500, 3), (40, 1), (0, 1), (135, 12)]


def own_batch(batch):
    table = batch.page_table[:, dist.get_rank() :: dist.get_world_size()]
    return ks.Batch(table, batch.lengths, batch.query_starts, compression=batch.compression)


def own_pages(buffer, batch):
    """A copy in which the other ranks' pages are garbage."""
    kept, copy = own_batch(batch).page_table.flatten().long(), buffer.clone()
    copy.view(torch.uint8).fill_(255)
    copy[kept] = buffer[kept]
    return copy


def assert_same_state(got, wanted):
    assert relative_error(got.out, wanted.out) < 6e-3
    torch.testing.assert_close(got.lse, wanted.lse, rtol=0, atol=6e-3)


def check_tokens(requests, ties=False, excess=0, **options):
    batch, rows = batch_of(requests, 64, **options)
    batch.lengths += excess
    pages = batch.page_table.numel()
    index, latents = filled(ks.IndexCache.empty(pages, 64)), filled(ks.LatentCache.empty(pages, 64))
    if ties:  # three distinct keys, one of them NaN
        kinds = torch.cat([torch.randn(2, 128), torch.full((1, 128), math.nan)])
        index.write(torch.arange(pages * 64), kinds[torch.randint(3, (pages * 64,))])
    rows += batch.query_starts is not None  # one that no request owns
    index_q, weights = torch.randn(rows, 32, 128).to(FP8), torch.randn(rows, 32)
    wanted = ks.select_tokens(index_q, weights, index, batch, 100, return_scores=True)
    got = distributed.select_tokens(
        index_q, weights, ks.IndexCache(own_pages(index.buffer, batch)), own_batch(batch), 100
    )
    held = wanted.positions // 64 % dist.get_world_size() == dist.get_rank()
    assert same_bits(got.positions, wanted.positions)
    assert same_bits(got.scores, wanted.scores)
    assert same_bits(got.slots, wanted.slots.where(held, -1))

    q, own = torch.randn(rows, 4, 576).bfloat16(), ks.LatentCache(own_pages(latents.buffer, batch))
    for sinks in (None, 5 + torch.randn(4)):
        state = distributed.sparse_attention(q, own, got.slots, scale=0.04, sinks=sinks)
        assert_same_state(state, ks.sparse_attention(q, latents, wanted.slots, scale=0.04, sinks=sinks))


def check_blocks(block_size, ties=False, excess=0, **options):
    batch, rows = batch_of(REQUESTS, 64)
    batch.lengths += excess
    pages, rows = batch.page_table.numel(), rows + 1
    index, cache = (
        filled(ks.IndexCache.empty(pages, 64, dtype=torch.bfloat16)),
        filled(ks.KVCache.empty(pages, 64, 2, 64)),
    )
    index_q, own_index = (
        torch.randn(rows, 2, 128).bfloat16() * (not ties),
        ks.IndexCache(own_pages(index.buffer, batch)),
    )
    wanted = ks.select_blocks(index_q, index, batch, 6, block_size=block_size, **options)
    got = distributed.select_blocks(
        index_q, own_index, own_batch(batch), 6, block_size=block_size, scratch_bytes=1000, **options
    )
    assert same_bits(got, wanted)

    q, own = torch.randn(rows, 4, 64).bfloat16(), ks.KVCache(own_pages(cache.k, batch), own_pages(cache.v, batch))
    arguments = {"scale": 0.125, "block_size": block_size, "sinks": 3 + torch.randn(4)}
    state = distributed.block_attention(q, own, own_batch(batch), got, **arguments)
    assert_same_state(state, ks.block_attention(q, cache, batch, wanted, **arguments))


def check_overflow():
    """Only rank 0 holds the key whose logit is +inf."""
    cache = ks.KVCache(torch.zeros(1, 4, 1, 16).bfloat16(), torch.ones(1, 4, 1, 16).bfloat16())
    cache.k[0, 0] = math.inf if dist.get_rank() == 0 else 0
    state = distributed.sparse_attention(torch.ones(1, 1, 16).bfloat16(), cache, ints(0, 1)[None], scale=1.0)
    assert state.out.isnan().all()


def check_refusals():
    def select(page_size=64, k=4, **options):
        index, batch = ks.IndexCache.empty(1, page_size, dtype=torch.bfloat16), ks.Batch(ints(0)[None], ints(5))
        distributed.select_blocks(torch.zeros(1, 1, 128).bfloat16(), index, batch, k, **{"block_size": 32} | options)

    with pytest.raises(ValueError, match="block_size is 128; a block must lie on one rank"):
        select(block_size=128)
    with pytest.raises(ValueError, match=r"cache's page size is \[32, 64"):
        select(page_size=32 << dist.get_rank())
    with pytest.raises(ValueError, match=r"k is \[4, 5"):
        select(k=4 + dist.get_rank())
    group = dist.new_group([0])
    if dist.get_rank():
        with pytest.raises(ValueError, match="group does not hold this process"):
            select(group=group)
    else:
        select(group=group)


def run_rank(store, rank, ranks, device):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    torch.set_default_device(device)
    torch.manual_seed(0)
    check_tokens(REQUESTS)
    check_tokens(REQUESTS, ties=True)
    check_tokens([(1400, 2), (3, 2)], ragged=False, compression=4)
    check_tokens([(60, 2)], ragged=False)  # the later ranks' tables are empty
    check_tokens([(150, 3), (70, 2)], excess=500)  # beyond the capacity, which the ranks hold unequal parts of
    check_tokens([(150, 3)], excess=5000, compression=4)
    check_blocks(32, excess=100)
    check_blocks(64)
    check_blocks(16, first=2, local=2, reduce="lse", scale=0.1)
    check_blocks(32, ties=True, first=1)
    check_blocks(64, first=3, local=3)
    check_overflow()
    check_refusals()
    dist.destroy_process_group()
    return "all checked"
