"""`select_blocks`."""

from typing import Literal

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.batch.packed import paged
from keysieve.batch.reference import rows_of
from keysieve.caches.index import IndexCache
from keysieve.kernels.common.block_scoring import SelectBlocks, rows_per_pass
from keysieve.kernels.common.passes import DEFAULT_SCRATCH_BYTES, slices
from keysieve.kernels.portable.block_scores import launch as portable
from keysieve.kernels.sm90.block_scores import launch as sm90
from keysieve.ops.blocks import reference as definition
from keysieve.ops.blocks.block_scores import AXES, PARAMETERS, check_inputs, check_sizes, scores_of
from keysieve.runtime import checks
from keysieve.runtime.backends import reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.sizes import ceil_div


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


def _check(args: Arguments) -> None:
    check_inputs(args)
    q, *_, k, first, local, scratch_bytes, out = args
    checks.integer("k", k, 0, limit=checks.MAX_K)
    checks.forced("blocks", first, local, k)
    checks.integer("scratch_bytes", scratch_bytes, 1)
    checks.tensor("out", out, (*q.shape[:2], k), (torch.int32,), q.device)


def _by_reference(args: Arguments) -> None:
    (rows, heads, _), page_size = args.q.shape, args.cache.page_size
    step = rows_per_pass(rows, heads, args.batch.capacity(page_size), args.block_size, args.scratch_bytes)
    owners = rows_of(args.batch, rows, page_size)
    for some in slices(0, rows, step):
        counts = [ceil_div(seen, args.block_size) for _, seen in owners[some]]
        args.out[some] = definition.select_blocks(
            scores_of(args, some, owners[some]), counts, args.k, args.first, args.local
        )


SELECT_BLOCKS = Operation(
    "select_blocks",
    {
        **PARAMETERS,
        **dict.fromkeys(("k", "first", "local", "scratch_bytes"), Option(int)),
        "out": Array("rows _ _", written=True, contiguous=True),
    },
    _check,
    [sm90.backend(SelectBlocks), portable.backend(SelectBlocks), reference(_by_reference)],
    check_sizes,
)
