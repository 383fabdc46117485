"""Hands one run of rows to the block scorer."""

from typing import NamedTuple

from torch import Tensor

from keysieve.batch import Batch, rows_per_request
from keysieve.caches.index import IndexCache
from keysieve.caches.packed import layout_of
from keysieve.caches.plain import storage
from keysieve.indexer.blocks.kernel import block_score_kernel
from keysieve.indexer.blocks.plan import plan_blocks
from keysieve.rows import batch_argument, count_tiles
from keysieve.runtime import device as devices


class Scoring(NamedTuple):
    block_size: int
    lse: bool
    scale: float
    num_splits: int | None


class Forcing(NamedTuple):
    """The kernel writes the last `local` columns of `chosen` [lines, k], and `lengths` [lines] for top-k."""

    first: int
    local: int
    lengths: Tensor
    chosen: Tensor


class _Shape(NamedTuple):
    heads: int
    lines: int
    keys: int
    dim: int
    dim_block: int
    block_size: int
    page_size: int
    one_page: bool
    unmasked_run: bool
    lse: bool
    native_fp8: bool


def launch_block_scores(
    gpu: devices.Gpu,
    q: Tensor,
    cache: IndexCache,
    batch: Batch,
    scoring: Scoring,
    offset: int,
    out: Tensor,
    forcing: Forcing | None = None,
) -> None:
    """Scores the rows from `offset` into `out` [those rows × heads, blocks]."""
    (rows, heads, dim), capacity, size = q.shape, batch.capacity(cache.page_size), scoring.block_size
    count, buffer, table = len(out) // heads, cache.buffer, batch.page_table
    plan = plan_blocks(gpu, count, rows_per_request(batch, rows), heads, dim, capacity, size, scoring.num_splits)
    one_page = size % plan.keys == 0 and cache.page_size % plan.keys == 0
    # A second loop refills the pipeline, which only tiles bound by arithmetic repay.
    unmasked_run = plan.lines > 64
    shape = _Shape(
        heads, plan.lines, plan.keys, dim, plan.dim_block, size, cache.page_size,
        one_page, unmasked_run, scoring.lse, gpu.native_fp8,
    )  # fmt: skip
    selection = None
    if forcing is not None:
        selection = (forcing.lengths, forcing.chosen, *forcing.chosen.stride(), forcing.chosen.shape[1], forcing.local)
    with devices.current(q.device):
        block_score_kernel[count_tiles(batch, offset, count, rows, heads, plan.lines), plan.splits](
            storage(q), q.stride(), storage(buffer), buffer.stride(), len(buffer), scoring.scale * cache.scale,
            table, table.stride(), batch_argument(batch), capacity, offset, count, rows,
            out, out.stride(), 0 if forcing is None else forcing.first, selection,
            shape, layout_of(buffer), batch.compression, gpu.tuned,
            num_warps=plan.warps, num_stages=plan.stages, launch_pdl=gpu.tuned,
            enable_fp_fusion=False,  # which products fuse could differ between tile shapes, and with it the bits
        )  # fmt: skip
