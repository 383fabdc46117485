"""`index_scores`."""

import torch
from torch import Tensor

from keysieve.batch.host import Batch, checked_capacity
from keysieve.batch.packed import paged
from keysieve.caches.index import IndexCache
from keysieve.ops.gradients.refusal import refuse, wanted
from keysieve.ops.token_scores.inputs import AXES
from keysieve.ops.token_scores.resolve import INDEX_SCORES
from keysieve.runtime import checks
from keysieve.runtime.observe import explainable


@explainable
def index_scores(
    q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, *, fill: bool = True, out: Tensor | None = None
) -> Tensor:
    """Scores every key that each row sees: `sum over heads of weights[h] * relu(q[h] . key)`.

    Args:
        q: [rows, heads, dim], in the cache's dtype. For an FP8 cache it is e4m3 with its scale folded into
            `weights`, or bf16 or fp16, which is quantised as `quantize_index_queries` does.
        weights: [rows, heads], signed.
        cache: the keys.
        batch: which of them each row sees.
        fill: write -inf for unseen keys. Without it they are left as they are.
        out: an fp32 [rows, capacity] buffer to write.

    Returns:
        fp32 [rows, capacity], by position.
    """
    batch = paged(batch, q, cache)
    if out is None:
        checks.instance("cache", cache, IndexCache)
        rows = checks.shape_of("q", q, AXES)[0]
        out = q.new_empty(rows, checked_capacity(batch, cache.page_size), dtype=torch.float32)
    INDEX_SCORES.run(q, weights, cache, batch, fill, out)
    if wanted(q, weights, cache):
        return refuse("index_scores", {"q": q, "weights": weights, "cache": cache}, out)[0]
    return out
