"""The definitions of `block_scores`, in fp64, and of selecting and nominating blocks, given the scores."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.ops.indexer.reference import products_of
from keysieve.runtime.sizes import ceil_div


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
    for row, start, products, live in products_of(q, cache, page_table, rows, block_size):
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


def nominate(scores: Tensor, seen: Sequence[int], count: int, block_size: int) -> Tensor:
    """From `scores` [rows, capacity], which are -inf past `seen`: the newest block, and those with the best maxima."""
    ranked = torch.where(scores.isnan(), -math.inf, scores)
    padded = torch.nn.functional.pad(ranked, (0, -scores.shape[1] % block_size), value=-math.inf)
    maxima = padded.unflatten(1, (padded.shape[1] // block_size, block_size)).amax(2) + 0.0
    return select_blocks(maxima[:, None], [ceil_div(keys, block_size) for keys in seen], count)[:, 0]
