"""Hands one attention call to its kernel, and to the reduce if the keys are split."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from keysieve.attention.merge import merge_into
from keysieve.attention.operands import shape_of, tensors_of
from keysieve.attention.sparse.kernel import attention_kernel
from keysieve.attention.sparse.plan import AttentionPlan
from keysieve.attention.splits import partial_targets
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.caches.packed import Layout, layout_of
from keysieve.results import AttentionState
from keysieve.rows import strided
from keysieve.runtime import device as devices
from keysieve.runtime.sizes import ceil_div

Source = tuple[LatentCache | KVCache, Tensor]


def _source(cache: LatentCache | KVCache, slots: Tensor) -> tuple[tuple[Any, ...], int, Layout | None]:
    """A source as the kernel takes it, with its page size and byte layout."""
    keys, values = tensors_of(cache)
    buffer = cache.k if isinstance(cache, KVCache) else cache.buffer
    picks = (slots, *slots.stride(), slots.shape[1], len(buffer) * cache.page_size)
    return (keys, values, picks), cache.page_size, layout_of(buffer)


def launch_attention(
    gpu: devices.Gpu,
    plan: AttentionPlan,
    q: Tensor,
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor | None,
    state: AttentionState,
) -> None:
    """Takes checked arguments, with 1 to `plan.rows_per_pass` rows."""
    rows, heads, _ = q.shape
    shape = shape_of(gpu, sources[0][0], heads, plan.head_block, plan.keys)
    source, *source_format = _source(*sources[0])
    extra, *extra_format = _source(*sources[1]) if len(sources) > 1 else ((None, None, None), None, None)
    outs, lses, own_sinks = partial_targets(state, plan.splits, sinks)
    with devices.current(q.device):
        attention_kernel[rows * shape.kv_heads * ceil_div(shape.group, plan.head_block), plan.splits](
            q, q.stride(), *source, *extra,
            *strided(own_sinks), scale, plan.steps,
            outs, outs.stride(), lses, lses.stride(), shape, *source_format, *extra_format,
            num_warps=plan.warps, num_stages=plan.stages,
        )  # fmt: skip
    if plan.splits > 1:
        merge_into(outs, lses, sinks, math.e, state.out, state.lse)
