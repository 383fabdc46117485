"""The definition of `block_scores`, in fp64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.ops.token_scores.reference import products_of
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
