"""Context parallelism: a request's page p lies on rank p % ranks, as entry p // ranks of that rank's page table.

Every rank makes the same call with the same queries, its own caches, and a `Batch` of its own table and the requests'
whole lengths. Every rank gets the whole result.
"""

from typing import Any, Literal

import torch
from torch import Tensor

import keysieve as ks
from keysieve.batch.rows import slots_in
from keysieve.batch.sharded import Deal, check_group, gathered, own_batch, rows_of
from keysieve.errors import UnsupportedValue
from keysieve.kernels.common.passes import DEFAULT_SCRATCH_BYTES
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.runtime import checks
from keysieve.runtime.sizes import ceil_div

__all__ = ["block_attention", "select_blocks", "select_tokens", "sparse_attention"]

_LAST = 2**31 - 1  # where padding sorts


def _best_of_all(own: ks.Selection, deal: Deal, group: Any) -> tuple[Tensor, Tensor]:
    """The best k of every rank's k, as positions and scores. In position order, ties break as on one GPU."""
    assert own.positions is not None
    assert own.scores is not None
    mine = torch.stack([deal.to_global(own.positions), own.scores.view(torch.int32)])
    positions, bits = gathered(mine, group).permute(1, 2, 0, 3).flatten(2).unbind()
    ascending, order = torch.where(positions < 0, _LAST, positions).sort(1)
    scores, counts = bits.gather(1, order).view(torch.float32), (positions >= 0).sum(1, dtype=torch.int32)
    best = ks.topk(scores, own.positions.shape[1], lengths=counts, page_table=ascending, return_scores=True)
    assert best.slots is not None
    assert best.scores is not None
    return best.slots, best.scores


def _merged(
    q: Tensor, cache: ks.LatentCache | ks.KVCache, attend: Any, sinks: Tensor | None, group: Any, extra: Any = None
) -> ks.AttentionState:
    """`attend(out)` writes this rank's part, without the sinks. Its output and lse travel in fp32, as one tensor."""
    checks.tensor("q", q, ("rows", "heads", "dim"), checks.FLOATS)
    checks.instance("cache", cache, ks.LatentCache, ks.KVCache)
    checks.optional_tensor("sinks", sinks, (q.shape[1],), checks.FLOATS, q.device)
    check_group(group)
    rows, heads, dim = *q.shape[:2], cache.value_dim
    part = q.new_empty(rows * heads * (dim + 1), dtype=torch.float32)
    whole = ks.AttentionState(q.new_empty(rows, heads, dim), part.new_empty(rows, heads))
    with torch.no_grad():
        out, lse = part.split([rows * heads * dim, rows * heads])
        attend(ks.AttentionState(out.view(rows, heads, dim), lse.view(rows, heads)))
        outs, lses = gathered(part, group).split([len(out), len(lse)], 1)
        ks.merge_states(outs.unflatten(1, whole.out.shape), lses.unflatten(1, whole.lse.shape), sinks=sinks, out=whole)
    inputs = {"q": q, "cache": cache, "sinks": sinks, "extra": extra and extra[0]}
    return ks.AttentionState(*refuse("distributed attention", inputs, *whole)) if wanted(*inputs.values()) else whole


def select_tokens(
    q: Tensor,
    weights: Tensor,
    cache: ks.IndexCache,
    batch: ks.Batch,
    k: int,
    *,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    group: Any = None,
) -> ks.Selection:
    """`keysieve.select_tokens` over all ranks' keys: their positions and scores, and the slots of this rank's.

    The slot of a key that another rank holds is -1.
    """
    checks.instance("cache", cache, ks.IndexCache)
    checks.tensor("q", q, ("rows", "heads", "dim"), (*checks.FLOATS, checks.FP8))
    deal = Deal.of(group, cache.page_size)
    checks.integer("k", k, 0, limit=checks.MAX_K)
    request, seen = rows_of(batch, q, cache.page_size, group, k=k)
    with torch.no_grad():
        own = ks.select_tokens(
            q, weights, cache, own_batch(batch, deal, seen), k, return_scores=True, scratch_bytes=scratch_bytes
        )
    positions, scores = _best_of_all(own, deal, group)
    if wanted(q, weights, cache):
        (scores,) = refuse("distributed.select_tokens", {"q": q, "weights": weights, "cache": cache}, scores)
    if not batch.page_table.numel():
        return ks.Selection(positions, torch.full_like(positions, -1), scores)
    slots = slots_in(batch.page_table, cache.page_size, request, deal.to_own(positions))
    return ks.Selection(positions, slots.int(), scores)


def sparse_attention(
    q: Tensor,
    cache: ks.LatentCache | ks.KVCache,
    slots: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
    extra: tuple[ks.LatentCache | ks.KVCache, Tensor] | None = None,
    group: Any = None,
) -> ks.AttentionState:
    """`keysieve.sparse_attention` over the slots of all ranks. Each key, `extra`'s too, must be listed by one only."""

    def attend(out: ks.AttentionState) -> None:
        checks.tensor("slots", slots, (len(q), "k"), checks.INTEGERS, q.device)
        own_first = slots.sort(1, descending=True).values  # the others' -1 become trailing padding, which is skipped
        ks.sparse_attention(q, cache, own_first, scale=scale, extra=extra, out=out)

    return _merged(q, cache, attend, sinks, group, extra)


def _block_deal(page_size: int, block_size: int, group: Any) -> Deal:
    checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
    if page_size % block_size:
        raise UnsupportedValue(
            f"block_size is {block_size}; a block must lie on one rank, so it takes a divisor of {page_size}"
        )
    return Deal.of(group, page_size // block_size)


@torch.no_grad()
def select_blocks(
    q: Tensor,
    cache: ks.IndexCache,
    batch: ks.Batch,
    k: int,
    *,
    block_size: int = 128,
    first: int = 0,
    local: int = 1,
    reduce: Literal["max", "lse"] = "max",
    scale: float = 1.0,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    group: Any = None,
) -> Tensor:
    """`keysieve.select_blocks` over all ranks' keys. Blocks are numbered within the whole request."""
    checks.instance("cache", cache, ks.IndexCache)
    checks.tensor("q", q, ("rows", "heads", "dim"), (*checks.FLOATS, checks.FP8))
    checks.integer("k", k, 0, limit=checks.MAX_K)
    checks.integer("first", first, 0, k)
    checks.integer("local", local, 0, k - first)
    checks.integer("scratch_bytes", scratch_bytes, 1)
    (rows, heads, _), deal = q.shape, _block_deal(cache.page_size, block_size, group)
    request, seen = rows_of(batch, q, cache.page_size, group, k=k, block_size=block_size, first=first, local=local)
    own = own_batch(batch, Deal.of(group, cache.page_size), seen)
    assert own.visible is not None
    count = (-(-seen // block_size)).repeat_interleave(heads)[:, None]
    starts = deal.held_among(count.clamp(max=first))[:, 0]
    lengths = deal.held_among((count - local).clamp(min=0))[:, 0] - starts

    positions = torch.empty(rows * heads, k - first - local, dtype=torch.int32, device=q.device)
    scores = torch.empty_like(positions, dtype=torch.float32)
    step = max(1, scratch_bytes // max(1, 4 * heads * ceil_div(batch.capacity(cache.page_size), block_size)))
    bounds = torch.searchsorted(request, torch.arange(batch.requests + 1, device=q.device))
    for row in range(0, rows, step):
        part, lines = slice(row, row + step), slice(row * heads, (row + step) * heads)
        some = ks.Batch(own.page_table, own.lengths, (bounds - row).clamp(0, len(q[part])), visible=own.visible[part])
        ranked = ks.block_scores(q[part], cache, some, block_size=block_size, reduce=reduce, scale=scale).flatten(0, 1)
        out = ks.Selection(positions[lines], None, scores[lines])
        ks.topk(ranked, positions.shape[1], lengths=lengths[lines], starts=starts[lines], out=out)
    positions = torch.where(positions < 0, -1, positions + starts[:, None]).int()
    best, _ = _best_of_all(ks.Selection(positions, None, scores), deal, group)

    leading, trailing = torch.arange(first, device=q.device), count - local + torch.arange(local, device=q.device)
    chosen = [
        leading.where(leading < count, _LAST),
        best.where(best >= 0, _LAST),
        trailing.where(trailing >= first, _LAST),
    ]
    blocks = torch.cat(chosen, 1).sort(1).values
    return blocks.where(blocks < _LAST, -1).int().view(rows, heads, k)


def block_attention(
    q: Tensor,
    cache: ks.KVCache,
    batch: ks.Batch,
    blocks: Tensor,
    *,
    scale: float,
    block_size: int = 128,
    sinks: Tensor | None = None,
    group: Any = None,
) -> ks.AttentionState:
    """`keysieve.block_attention`, where each rank attends to those of `blocks` that it holds."""

    def attend(out: ks.AttentionState) -> None:
        checks.tensor("blocks", blocks, (len(q), "kv_heads", "k"), checks.INTEGERS, q.device)
        deal = _block_deal(cache.page_size, block_size, group)
        _, seen = rows_of(batch, q, cache.page_size, group, block_size=block_size)
        own = own_batch(batch, Deal.of(group, cache.page_size), seen)
        held = deal.to_own(blocks).sort(2, descending=True).values
        ks.block_attention(q, cache, own, held, scale=scale, block_size=block_size, out=out)

    return _merged(q, cache, attend, sinks, group)
