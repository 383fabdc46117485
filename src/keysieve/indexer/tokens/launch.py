"""Hands one run of rows to the scoring kernel."""

from typing import NamedTuple

from torch import Tensor

from keysieve.batch import Batch, rows_per_request
from keysieve.caches.index import IndexCache
from keysieve.caches.packed import layout_of
from keysieve.caches.plain import storage
from keysieve.indexer.tokens.kernel import score_kernel
from keysieve.indexer.tokens.plan import plan_scores
from keysieve.rows import batch_argument
from keysieve.runtime import device as devices
from keysieve.runtime.sizes import ceil_div


class _Shape(NamedTuple):
    rows: int
    keys: int
    heads: int
    head_block: int
    dim: int
    dim_block: int
    native_fp8: bool


def launch_scores(
    gpu: devices.Gpu,
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    offset: int,
    rows: int,
    out: Tensor,
    fill: bool,
    found: Tensor | None,
) -> None:
    """`q` holds the batch's rows from `offset`. `found` [2, len(q)] receives each one's request and length."""
    (count, heads, dim), capacity = q.shape, batch.capacity(cache.page_size)
    plan = plan_scores(gpu, count, min(rows_per_request(batch, rows), count), capacity, heads, dim)
    buffer, table = cache.buffer, batch.page_table
    with devices.current(q.device):
        score_kernel[ceil_div(count, plan.rows), plan.splits](
            (storage(q), *q.stride(), weights, *weights.stride()),
            storage(buffer), buffer.stride(), len(buffer), cache.scale,
            table, table.stride(),
            batch_argument(batch), capacity, offset, count, rows, out, out.stride(),
            *((None, None) if found is None else found.unbind()),
            _Shape(plan.rows, plan.keys, heads, plan.head_block, dim, plan.dim_block, gpu.native_fp8),
            cache.page_size, layout_of(buffer), batch.compression, fill,
            num_warps=plan.warps, num_stages=plan.stages,
            enable_fp_fusion=False,  # which products fuse could differ between tile shapes, and with it the bits
        )  # fmt: skip
