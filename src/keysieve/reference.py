"""The definition of each operation, in plain PyTorch and fp64.

CPU tensors run these functions, and the kernels are tested against them. They take checked arguments,
work on any device, and go a row at a time, which bounds their memory and keeps rows independent.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keysieve.batch import Batch
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.caches.slots import in_cache
from keysieve.checks import MAX_SLOTS
from keysieve.results import AttentionState, Selection
from keysieve.runtime.sizes import ceil_div


def _clamp(value: int, most: int) -> int:
    return max(0, min(value, most))


def _keys_at_once(q: Tensor) -> int:
    return 32768 if q.is_cuda else 1024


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


def _products(
    q: Tensor, cache: IndexCache, page_table: Tensor, rows: Sequence[tuple[int, int]], multiple: int = 1
) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Each run of each row's keys: the row, its start, `q . key` [keys, heads], and which seen keys are in the cache.

    Every run has one length, a multiple of `multiple`, so that a row's sums are taken in the same order in any batch.
    """
    capacity, step = page_table.shape[1] * cache.page_size, ceil_div(_keys_at_once(q), multiple) * multiple
    for request in {request for request, _ in rows}:
        mine = [(row, seen) for row, (owner, seen) in enumerate(rows) if owner == request]
        for start in range(0, max(seen for _, seen in mine), step):
            positions = torch.arange(start, start + step, device=q.device).clamp(max=capacity - 1)
            slots = slots_of(page_table[request], cache.page_size, positions)
            keys, present = cache.read(slots).double(), in_cache(cache.buffer, slots)
            for row, seen in mine:
                if seen > start:
                    yield row, start, keys @ q[row].double().T, present[: seen - start]


def index_scores(
    q: Tensor, weights: Tensor, cache: IndexCache, page_table: Tensor, rows: Sequence[tuple[int, int]]
) -> Tensor:
    """`sum over heads of weight * relu(q . key)` for the keys that each of `rows` (see `rows_of`) sees; else -inf."""
    capacity = page_table.shape[1] * cache.page_size
    scores = torch.full((len(q), capacity), -math.inf, dtype=torch.float32, device=q.device)
    for row, start, products, live in _products(q, cache, page_table, rows):
        values = products.relu() @ weights[row].double()
        scores[row, start : start + len(live)] = torch.where(live, values[: len(live)], -math.inf)
    return scores


def block_scores(
    q: Tensor,
    cache: IndexCache,
    page_table: Tensor,
    rows: Sequence[tuple[int, int]],
    block_size: int,
    lse: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """The maximum or log-sum-exp of `scale * q . key` over each block's visible keys. NaN counts as -inf."""
    blocks = ceil_div(page_table.shape[1] * cache.page_size, block_size)
    scores = torch.full((*q.shape[:2], blocks), -math.inf, dtype=torch.float32, device=q.device)
    for row, start, products, live in _products(q, cache, page_table, rows, block_size):
        logits = torch.full_like(products, -math.inf)
        logits[: len(live)] = torch.where(live[:, None], scale * products[: len(live)], -math.inf)
        logits = torch.where(logits.isnan(), -math.inf, logits).unflatten(0, (-1, block_size))
        values = (logits.logsumexp(1) if lse else logits.amax(1))[: ceil_div(len(live), block_size)]
        scores[row, :, start // block_size : start // block_size + len(values)] = values.T
    return scores


def select_blocks(scores: Tensor, counts: Sequence[int], k: int, first: int = 0, local: int = 1) -> Tensor:
    """From `scores` [rows, heads, blocks], of which each row sees `counts`: the forced blocks and the best others."""
    chosen = torch.full((*scores.shape[:2], k), -1, dtype=torch.int32, device=scores.device)
    for row, count in enumerate(counts):
        block = torch.arange(count, device=scores.device)
        is_forced = (block < first) | (block >= count - local)
        forced, others = block[is_forced].expand(scores.shape[1], -1), block[~is_forced]
        best = others[scores[row][:, others].sort(descending=True, stable=True).indices[:, : k - forced.shape[1]]]
        chosen[row, :, : min(k, count)] = torch.cat([forced, best], 1).sort().values
    return chosen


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


def _attend_positions(
    q: Tensor, cache: KVCache, pages: Tensor, positions: Tensor, scale: float, sinks: Tensor | None
) -> AttentionState:
    runs = slots_of(pages, cache.page_size, positions).split(_keys_at_once(q))
    outs, lses = zip(*(attend(q, [(cache, slots)], scale) for slots in runs), strict=True)
    return merge_states(torch.stack(outs), torch.stack(lses), sinks)


def attend_window(
    q: Tensor, cache: KVCache, pages: Tensor, seen: int, window: int, scale: float, sinks: Tensor | None = None
) -> AttentionState:
    """One row against the last `window` of its `seen` keys, given its line of the page table."""
    return _attend_positions(q, cache, pages, torch.arange(max(seen - window, 0), seen, device=q.device), scale, sinks)


def attend_blocks(
    q: Tensor,
    cache: KVCache,
    pages: Tensor,
    seen: int,
    blocks: Tensor,
    block_size: int,
    scale: float,
    sinks: Tensor | None = None,
) -> AttentionState:
    """One row against those of its `seen` keys that lie in each KV head's `blocks` [kv_heads, k]."""
    states, group = [], len(q) // cache.kv_heads
    for head, chosen in enumerate(blocks.long()):
        starts = chosen[(chosen >= 0) & (chosen < ceil_div(seen, block_size))] * block_size
        positions = (starts[:, None] + torch.arange(min(block_size, seen), device=q.device)).flatten()
        one, heads = slice(head, head + 1), slice(head * group, (head + 1) * group)
        own = KVCache(cache.k[:, :, one], cache.v[:, :, one], cache.k_scale, cache.v_scale)
        own_sinks = None if sinks is None else sinks[heads]
        states.append(_attend_positions(q[heads], own, pages, positions[positions < seen], scale, own_sinks))
    return AttentionState(torch.cat([state.out for state in states]), torch.cat([state.lse for state in states]))


def merge_states(outs: Tensor, lses: Tensor, sinks: Tensor | None = None, base: float = math.e) -> AttentionState:
    """Weighs each part [splits, rows, heads, dim] by its share of the whole softmax."""
    empty = lses.isinf()
    weights, lse = _weigh(torch.where(empty, -math.inf, lses.double() * math.log(base)).movedim(0, -1), sinks)
    values = torch.where(empty[..., None], 0.0, outs.double())
    return AttentionState((weights.movedim(-1, 0)[..., None] * values).sum(0), lse)
