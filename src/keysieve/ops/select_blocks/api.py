"""`select_blocks`."""

from typing import Literal

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.batch.packed import paged
from keysieve.caches.index import IndexCache
from keysieve.ops.block_scores.inputs import AXES
from keysieve.ops.passes import DEFAULT_SCRATCH_BYTES
from keysieve.ops.select_blocks.resolve import SELECT_BLOCKS
from keysieve.runtime import checks
from keysieve.runtime.observe import explainable


@explainable
def select_blocks(
    q: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    *,
    block_size: int = 128,
    first: int = 0,
    local: int = 1,
    reduce: Literal["max", "lse"] = "max",
    scale: float = 1.0,
    num_splits: int | None = None,
    out: Tensor | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Tensor:
    """Selects k blocks for each head: the `first` leading and `local` trailing visible ones, and the best of the rest.

    Ties go to the lowest block. It allocates at most `scratch_bytes` beyond its result, however many rows there are.
    The other arguments are those of `block_scores`.

    Returns:
        int32 [rows, heads, k], ascending and then -1; `out`, if it is given.
    """
    batch = paged(batch, q, cache)
    if out is None:
        checks.integer("k", k, 0, limit=checks.MAX_K)
        rows, heads, _ = checks.shape_of("q", q, AXES)
        out = q.new_empty(rows, heads, k, dtype=torch.int32)
    SELECT_BLOCKS.run(q, cache, batch, block_size, reduce, scale, num_splits, k, first, local, scratch_bytes, out)
    return out
