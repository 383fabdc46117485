"""Hands one attention call to its kernel, and to the reduce if the keys are split."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.attention.kernel import attention_kernel
from keysieve.attention.merge import merge_into
from keysieve.attention.plan import AttentionPlan
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.caches.packed import LAYOUTS, Layout
from keysieve.caches.plain import storage
from keysieve.results import AttentionState
from keysieve.runtime import device as devices
from keysieve.runtime.sizes import ceil_div, power_of_two_above

Source = tuple[LatentCache | KVCache, Tensor]
_LATENT_TAIL = 64


class _Shape(NamedTuple):
    kv_heads: int
    group: int
    head_block: int
    keys: int
    main: int
    main_block: int
    tail: int
    value_dim: int
    value_block: int
    tail_is_value: bool
    native_fp8: bool


def kv_heads_of(cache: LatentCache | KVCache) -> int:
    return cache.kv_heads if isinstance(cache, KVCache) else 1


def _shape(gpu: devices.Gpu, plan: AttentionPlan, heads: int, cache: LatentCache | KVCache) -> _Shape:
    tail = 0 if isinstance(cache, KVCache) else _LATENT_TAIL
    main, kv_heads = cache.dim - tail, kv_heads_of(cache)
    value = min(main, cache.value_dim) if tail else cache.value_dim
    main_block, value_block = (max(16, power_of_two_above(size)) for size in (main, value))
    return _Shape(
        kv_heads, heads // kv_heads, plan.head_block, plan.keys,
        main, main_block, tail, value, value_block, value < cache.value_dim, gpu.native_fp8,
    )  # fmt: skip


def _source(cache: LatentCache | KVCache, slots: Tensor) -> tuple[tuple[Any, ...], int, Layout | None]:
    """A source as the kernel takes it, with its page size and byte layout."""
    values, layout = None, None
    if isinstance(cache, KVCache):
        buffer = cache.k
        keys = (storage(buffer), *buffer.stride(), cache.k_scale)
        values = (storage(cache.v), *cache.v.stride(), cache.v_scale)
    else:
        buffer = cache.buffer
        keys = (buffer, buffer.stride(0), buffer.stride(1), 0, buffer.stride(-1), 1.0)
        layout = LAYOUTS[buffer.shape[3]] if buffer.dtype == torch.uint8 else None
    picks = (slots, *slots.stride(), slots.shape[1], len(buffer) * cache.page_size)
    return (keys, values, picks), cache.page_size, layout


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
    shape = _shape(gpu, plan, heads, sources[0][0])
    source, *source_format = _source(*sources[0])
    extra, *extra_format = _source(*sources[1]) if len(sources) > 1 else ((None, None, None), None, None)
    if plan.splits == 1:
        outs, lses, own_sinks = state.out[None], state.lse[None], sinks
    else:
        # With the rows outermost no stride depends on them, so Triton compiles one reduce for any batch.
        outs = torch.empty(rows, heads, plan.splits, state.out.shape[2], dtype=torch.float32, device=q.device)
        lses = torch.empty(rows, heads, plan.splits, dtype=torch.float32, device=q.device)
        outs, lses, own_sinks = outs.movedim(2, 0), lses.movedim(2, 0), None
    with devices.current(q.device):
        attention_kernel[rows * shape.kv_heads * ceil_div(shape.group, plan.head_block), plan.splits](
            q, q.stride(), *source, *extra,
            own_sinks, 0 if own_sinks is None else own_sinks.stride(0), scale, plan.steps,
            outs, outs.stride(), lses, lses.stride(), shape, *source_format, *extra_format,
            num_warps=plan.warps, num_stages=plan.stages,
        )  # fmt: skip
    if plan.splits > 1:
        merge_into(outs, lses, sinks, math.e, state.out, state.lse)
