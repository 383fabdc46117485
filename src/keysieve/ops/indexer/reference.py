"""The definitions of token scores, and of selecting among candidate blocks, in fp64."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keysieve import formats
from keysieve.batch.reference import keys_at_once, slots_of
from keysieve.caches.index import IndexCache
from keysieve.formats.slots import in_cache
from keysieve.kernels.common.token_scoring import needs_quantizing
from keysieve.ops.queries.reference import quantize_queries
from keysieve.ops.topk.reference import topk
from keysieve.results import Selection
from keysieve.runtime.sizes import ceil_div


def products_of(
    q: Tensor, cache: IndexCache, page_table: Tensor, rows: Sequence[tuple[int, int]], multiple: int = 1
) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Each run of each row's keys: the row, its start, `q . key` [keys, heads], and which seen keys are in the cache.

    Every run has one length, a multiple of `multiple`, so that a row's sums are taken in the same order in any batch.
    """
    capacity, step = page_table.shape[1] * cache.page_size, ceil_div(keys_at_once(q), multiple) * multiple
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
    for row, start, products, live in products_of(q, cache, page_table, rows):
        values = products.relu() @ weights[row].double()
        scores[row, start : start + len(live)] = torch.where(live, values[: len(live)], -math.inf)
    return scores


def select_among(
    q: Tensor, weights: Tensor, cache: IndexCache, pages: Tensor, seen: int, blocks: Tensor, block_size: int, k: int
) -> Selection:
    """One row's best k, each as [1, k], of those of its `seen` keys that lie in `blocks`."""
    starts = blocks[(blocks >= 0) & (blocks < ceil_div(seen, block_size))].long().unique() * block_size
    positions = (starts[:, None] + torch.arange(block_size, device=q.device)).flatten()
    positions = positions[positions < seen]
    slots = slots_of(pages, cache.page_size, positions)
    scores = (cache.read(slots).double() @ q.double().T).relu() @ weights.double()
    places, _, best = topk(torch.where(in_cache(cache.buffer, slots), scores, -math.inf).float()[None], k)
    padded = torch.nn.functional.pad(torch.stack([positions, slots]), (0, 1), value=-1).int()
    return Selection(padded[0, places], padded[1, places], best)


def as_scored(q: Tensor, weights: Tensor, cache: IndexCache) -> tuple[Tensor, Tensor]:
    """The queries and weights, quantised if the cache asks for that."""
    if needs_quantizing(q.dtype, cache.format):
        return quantize_queries(q, weights, formats.named(cache.format).power_of_two_queries)
    return q, weights
