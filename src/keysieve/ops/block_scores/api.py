"""`block_scores`."""

from typing import Literal

import torch
from torch import Tensor

from keysieve.batch.host import Batch, checked_capacity
from keysieve.batch.packed import paged
from keysieve.caches.index import IndexCache
from keysieve.ops.block_scores.inputs import AXES, check_block_size
from keysieve.ops.block_scores.resolve import BLOCK_SCORES
from keysieve.ops.gradients.refusal import refuse, wanted
from keysieve.runtime import checks
from keysieve.runtime.observe import explainable
from keysieve.runtime.sizes import ceil_div


@explainable
def block_scores(
    q: Tensor,
    cache: IndexCache,
    batch: Batch,
    *,
    block_size: int = 128,
    reduce: Literal["max", "lse"] = "max",
    scale: float = 1.0,
    num_splits: int | None = None,
) -> Tensor:
    """Scores each block of keys for each head, from `scale * q . key` over the block's keys that the row sees.

    Args:
        q: [rows, heads, dim], in the cache's dtype. For an FP8 cache it is bf16, fp16 or e4m3, and is used as it is.
        cache: the keys, which all heads share.
        batch: which of them each row sees.
        block_size: the keys in a block. It need not match the page size.
        reduce: "max", or "lse" for the natural log-sum-exp. Both count a NaN product as -inf.
        scale: a positive factor.
        num_splits: the most thread blocks to share a row's keys among. It never changes the result.

    Returns:
        fp32 [rows, heads, ceil(capacity / block_size)]. Unseen blocks score -inf.
    """
    checks.instance("cache", cache, IndexCache)
    check_block_size(block_size)
    batch = paged(batch, q, cache)
    rows, heads, _ = checks.shape_of("q", q, AXES)
    out = q.new_empty(rows, heads, ceil_div(checked_capacity(batch, cache.page_size), block_size), dtype=torch.float32)
    BLOCK_SCORES.run(q, cache, batch, block_size, reduce, scale, num_splits, out)
    return refuse("block_scores", {"q": q, "cache": cache}, out)[0] if wanted(q, cache) else out
