"""Hands one block or paged attention call to its kernel, and to the reduce if the keys are split."""

import math

from torch import Tensor

from keysieve.attention.merge import merge_into
from keysieve.attention.operands import shape_of, tensors_of
from keysieve.attention.paged.kernel import paged_attention_kernel
from keysieve.attention.paged.plan import PagedPlan, Reach
from keysieve.attention.splits import partial_targets
from keysieve.batch import Batch
from keysieve.caches.kv import KVCache
from keysieve.results import AttentionState
from keysieve.rows import batch_argument, count_tiles, strided
from keysieve.runtime import device as devices


def launch_paged(
    gpu: devices.Gpu,
    plan: PagedPlan,
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    reach: Reach,
    blocks: Tensor | None,
    scale: float,
    sinks: Tensor | None,
    offset: int,
    state: AttentionState,
) -> None:
    """Takes checked arguments. `state` is for 1 to `plan.rows_per_pass` of the rows, from `offset`."""
    (rows, heads, _), count, table = q.shape, len(state.out), batch.page_table
    outs, lses, own_sinks = partial_targets(state, plan.splits, sinks)
    tiles = count_tiles(batch, offset, count, rows, plan.width, plan.lines)
    with devices.current(q.device):
        paged_attention_kernel[tiles * cache.kv_heads, plan.splits](
            q, q.stride(), *tensors_of(cache), len(cache.k), table, table.stride(),
            batch_argument(batch), batch.capacity(cache.page_size), offset, count, rows,
            blocks, None if blocks is None else blocks.stride(), reach.k, reach.window, *strided(own_sinks), scale,
            outs, outs.stride(), lses, lses.stride(),
            shape_of(gpu, cache, heads, plan.lines, plan.keys), plan.width, cache.page_size, plan.one_page,
            reach.block_size, batch.compression, gpu.tuned,
            num_warps=plan.warps, num_stages=plan.stages, launch_pdl=gpu.tuned,
        )  # fmt: skip
    if plan.splits > 1:
        merge_into(outs, lses, sinks, math.e, state.out, state.lse)
