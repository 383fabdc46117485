"""The definition of each operation, in plain PyTorch and fp64.

CPU tensors run these functions, and the kernels are tested against them. They take checked arguments,
work on any device, and go a row at a time, which bounds their memory and keeps rows independent.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve.batch import Batch
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.caches.slots import in_cache
from keysieve.checks import MAX_SLOTS
from keysieve.results import AttentionState, Selection


def _clamp(value: int, most: int) -> int:
    return max(0, min(value, most))


def rows_of(batch: Batch, rows: int, page_size: int) -> list[tuple[int, int]]:
    """Each row's request, and the number of keys that it sees."""
    capacity, compression = batch.capacity(page_size), batch.compression
    if batch.query_starts is None:
        starts = [request * rows // max(batch.requests, 1) for request in range(batch.requests + 1)]
    else:
        starts = batch.query_starts.tolist()
    visible = None if batch.visible is None else batch.visible.tolist()
    found = [(0, 0)] * rows
    for request, length in enumerate(batch.lengths.tolist()):
        tokens, end = _clamp(length, (capacity + 1) * compression - 1), starts[request + 1]
        for row in range(_clamp(starts[request], rows), _clamp(end, rows)):
            seen = (tokens - (end - 1 - row)) // compression if visible is None else visible[row]
            found[row] = (request, _clamp(seen, capacity))
    return found


def slots_of(pages: Tensor, page_size: int, positions: Tensor) -> Tensor:
    """The slots of positions, given one line of a page table. A page id that has no int32 slots gives -1."""
    page = pages[positions // page_size].long()
    return torch.where((page >= 0) & (page < MAX_SLOTS // page_size), page * page_size + positions % page_size, -1)


def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    requests: Tensor | None = None,
) -> Selection:
    """The first k entries of a stable descending sort of each row, in position order."""
    rows, width = scores.shape
    positions = torch.full((rows, k), -1, dtype=torch.int32, device=scores.device)
    slots, chosen = positions.clone(), scores.new_full((rows, k), -math.inf)
    for row in range(rows):
        start = 0 if starts is None else _clamp(int(starts[row]), width)
        length = _clamp(width if lengths is None else int(lengths[row]), width - start)
        request = row if requests is None else int(requests[row])
        if page_table is not None:
            length = min(length, page_table.shape[1] * page_size) if 0 <= request < len(page_table) else 0
        if length:
            live = scores[row, start : start + length]
            ranked = torch.where(live.isnan(), -math.inf, live.float()) + 0.0  # the sum turns -0.0 into 0.0
            best = ranked.sort(descending=True, stable=True).indices[:k].sort().values
            positions[row, : len(best)], chosen[row, : len(best)] = best, live[best]
            if page_table is not None:
                slots[row, : len(best)] = slots_of(page_table[request], page_size, best)
    return Selection(positions, None if page_table is None else slots, chosen)


def index_scores(
    q: Tensor, weights: Tensor, cache: IndexCache, page_table: Tensor, rows: Sequence[tuple[int, int]]
) -> Tensor:
    """`sum over heads of weight * relu(q . key)` for the keys that each of `rows` (see `rows_of`) sees; else -inf."""
    capacity = page_table.shape[1] * cache.page_size
    scores = torch.full((len(q), capacity), -math.inf, dtype=torch.float32, device=q.device)
    step = 32768 if q.is_cuda else 1024
    for request in {request for request, _ in rows}:
        mine = [(row, seen) for row, (owner, seen) in enumerate(rows) if owner == request]
        for start in range(0, max(seen for _, seen in mine), step):
            # Always the same shape, so that a row's sums are taken in the same order in any batch.
            positions = torch.arange(start, start + step, device=q.device).clamp(max=capacity - 1)
            slots = slots_of(page_table[request], cache.page_size, positions)
            keys, present = cache.read(slots).double(), in_cache(cache.buffer, slots)
            for row, seen in mine:
                if seen > start:
                    values = (keys @ q[row].double().T).relu() @ weights[row].double()
                    end = min(seen, start + step)
                    scores[row, start:end] = torch.where(present, values, -math.inf)[: end - start]
    return scores


def _weigh(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Softmax weights over the last axis of [heads, n], and the log-sum-exp, with the sink in the denominator."""
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    return torch.where(logits == -math.inf, 0.0, (logits - lse[..., None]).exp()), lse


def _keys_and_values(cache: LatentCache | KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    """[n, kv_heads, dim] each, for those of `slots` that lie in the cache."""
    if isinstance(cache, KVCache):
        return cache.read(slots[in_cache(cache.k, slots)])
    keys = cache.read(slots[in_cache(cache.buffer, slots)])[:, None]
    return keys, keys[..., : cache.value_dim]


def attend(
    q: Tensor, sources: Sequence[tuple[LatentCache | KVCache, Tensor]], scale: float, sinks: Tensor | None = None
) -> AttentionState:
    """One row: `q` [heads, dim] against the keys at each source's slots [k], in one softmax."""
    parts = [_keys_and_values(cache, slots) for cache, slots in sources]
    keys, values = (torch.cat(part).double() for part in zip(*parts, strict=True))
    grouped = q.double().unflatten(0, (keys.shape[1], -1))
    weights, lse = _weigh(scale * torch.einsum("ghd,ngd->ghn", grouped, keys).flatten(0, 1), sinks)
    return AttentionState(
        torch.einsum("ghn,ngd->ghd", weights.unflatten(0, grouped.shape[:2]), values).flatten(0, 1), lse
    )


def sparse_attention(
    q: Tensor, sources: Sequence[tuple[LatentCache | KVCache, Tensor]], scale: float, sinks: Tensor | None = None
) -> AttentionState:
    """`attend` for each of at least one row; the slots are [rows, k]."""
    states = [attend(q[row], [(cache, slots[row]) for cache, slots in sources], scale, sinks) for row in range(len(q))]
    return AttentionState(torch.stack([state.out for state in states]), torch.stack([state.lse for state in states]))


def merge_states(outs: Tensor, lses: Tensor, sinks: Tensor | None = None, base: float = math.e) -> AttentionState:
    """Weighs each part [splits, rows, heads, dim] by its share of the whole softmax."""
    empty = lses.isinf()
    weights, lse = _weigh(torch.where(empty, -math.inf, lses.double() * math.log(base)).movedim(0, -1), sinks)
    values = torch.where(empty[..., None], 0.0, outs.double())
    return AttentionState((weights.movedim(-1, 0)[..., None] * values).sum(0), lse)
