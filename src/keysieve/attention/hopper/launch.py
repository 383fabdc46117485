"""Hands one attention call to kernel.cu, and to the reduce if a row's splits are not all in one cluster."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.attention.hopper.plan import PANEL_DIMS, Entries, HopperPlan, Tiling
from keysieve.attention.merge import merge_into
from keysieve.attention.splits import partial_targets
from keysieve.batch import BATCH_FIELDS, Batch, batch_fields, batch_tensors
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.caches.packed import layout_of
from keysieve.checks import HALVES
from keysieve.results import AttentionState
from keysieve.runtime import fields, launcher
from keysieve.runtime.compiler import Program, prefixed
from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div

_SOURCE = Path(__file__).with_name("kernel.cu")
_SOURCE_FIELDS = 17
_FIELDS = 20 + 2 * _SOURCE_FIELDS + BATCH_FIELDS + 7

Cache = LatentCache | KVCache


def _entries(cache: Cache) -> Entries | None:
    if isinstance(cache, KVCache):
        whole = cache.k.dtype in HALVES and cache.dim % PANEL_DIMS == cache.value_dim % PANEL_DIMS == 0
        served = whole and fields.in_vectors(cache.k) and fields.in_vectors(cache.v)
        dense_heads = (cache.k.stride(2), cache.v.stride(2)) == (cache.dim, cache.value_dim)
        return (
            Entries(cache.dim // PANEL_DIMS, cache.value_dim // PANEL_DIMS, dense_heads=dense_heads) if served else None
        )
    layout = layout_of(cache.buffer)
    served = fields.in_vectors(cache.buffer, 1 if layout else 2)
    return Entries(cache.dim // PANEL_DIMS, cache.value_dim // PANEL_DIMS, True, layout) if served else None


def entries_of(gpu: Gpu, *caches: Cache) -> Entries | None:
    """What the caches hold, or None if this kernel cannot read them. It depends on nothing of the batch."""
    kinds = {_entries(cache) for cache in caches} if gpu.tuned else ()
    return next(iter(kinds)) if len(kinds) == 1 else None


class Lookup(NamedTuple):
    """How a variant finds its keys. The fields are the constants of the same names in config.cuh and batch.cuh."""

    reach: str
    page_size: int
    extra_page_size: int = 0
    block_size: int = 1
    compression: int = 1
    integer: str = "int"
    even_rows: int = 1


@functools.cache
def attention_kernel(tiling: Tiling, lookup: Lookup, dtype: torch.dtype, cluster: int) -> launcher.Kernel:
    key_panels, value_panels, latent, layout, _ = tiling.entries
    defines: dict[str, int | str] = {
        **{name.upper(): value for name, value in lookup._asdict().items()},
        "INPUT": "bf16" if dtype == torch.bfloat16 else "fp16",
        "LINES": tiling.lines,
        "STAGES": tiling.stages,
        "BLOCKS_PER_SM": tiling.blocks_per_sm,
        "CLUSTER": cluster,
        "READ_ONCE": int(tiling.read_once),
        "TOGETHER": tiling.together,
        "MATH_REGISTERS": tiling.registers[0],
        "GATHER_REGISTERS": tiling.registers[1],
        "KEY_PANELS": key_panels,
        "VALUE_PANELS": value_panels,
        "LATENT": int(latent),
        "QUANTIZED": layout.quantized if layout else 0,
        "SCALE_GROUPS": layout.quantized // layout.group if layout else 0,
        "TAIL_AT": layout.tail_at if layout else 0,
        "EXPONENT_SCALES": int(bool(layout and layout.exponent_scales)),
        "SHARED_BYTES": tiling.shared_bytes,
        "PARAM_BYTES": 8 * _FIELDS,
    }
    program = Program(_SOURCE, "keysieve_attention", prefixed(defines))
    return launcher.Kernel(program, _FIELDS, tiling.threads, tiling.shared_bytes, cluster, dependent=True)


def _source_fields(cache: Cache, listed: Tensor | None) -> tuple[int, ...]:
    buffer = cache.k if isinstance(cache, KVCache) else cache.buffer
    if isinstance(cache, KVCache):
        places = (*fields.strided(cache.k), *fields.strided(cache.v))
    elif layout := layout_of(buffer):
        start, page_stride = buffer.data_ptr(), buffer.stride(0)
        scales = start + layout.scale_plane * cache.page_size + layout.scale_at
        places = (start, page_stride, layout.record, 0, 0, scales, page_stride, layout.scale_stride, 0, 0)
    else:
        places = 2 * fields.strided(buffer)
    return *places, *fields.strided(listed), 0 if listed is None else listed.shape[-1], len(buffer)


def launch_hopper(
    plan: HopperPlan,
    q: Tensor,
    sources: Sequence[tuple[Cache, Tensor | None]],
    scale: float,
    sinks: Tensor | None,
    state: AttentionState,
    batch: Batch | None = None,
    block_size: int | None = None,
    window: int = 0,
) -> None:
    """Takes checked arguments. With a `batch`, the one source lists blocks, or lists nothing and has a `window`."""
    if len(sources) > 1:  # only the last list's trailing padding is skipped
        sources = sorted(sources, key=lambda source: 0 if source[1] is None else source[1].shape[1])
    q, cache, (rows, heads, _) = fields.vectors(q), sources[0][0], q.shape
    out = state.out if fields.in_vectors(state.out) else state.out.new_empty(state.out.shape)
    reach = "slots" if batch is None else "window" if block_size is None else "blocks"
    integers = (*(listed for _, listed in sources), *(() if batch is None else batch_tensors(batch).values()))
    lookup = Lookup(
        reach, cache.page_size, sources[1][0].page_size if len(sources) > 1 else 0, block_size or 1,
        1 if batch is None else batch.compression, fields.integer_type(*integers),
        int(batch is None or (batch.query_starts is None and batch.visible is None)),
    )  # fmt: skip
    kernel = attention_kernel(plan.tiling, lookup, q.dtype, plan.cluster)
    kv_heads = cache.kv_heads // plan.tiling.together if isinstance(cache, KVCache) else 1
    head_blocks = ceil_div(heads // kv_heads, plan.tiling.lines)
    inputs = (
        *_source_fields(*sources[0]),
        *(_source_fields(*sources[1]) if len(sources) > 1 else (0,) * _SOURCE_FIELDS),
        *((0,) * BATCH_FIELDS if batch is None else batch_fields(batch, rows, cache.page_size)),
    )
    sizes = (kv_heads, heads // kv_heads, head_blocks, plan.splits, window)
    (scale_bits,) = struct.unpack("q", struct.pack("d", scale / math.log(2)))
    for offset in range(0, rows, plan.rows_per_pass):
        some = slice(offset, offset + plan.rows_per_pass)
        target = AttentionState(out[some], state.lse[some])
        outs, lses, own_sinks = partial_targets(target, plan.parts, sinks)
        tensors = (q, own_sinks, outs.movedim(0, 2), lses.movedim(0, 2))
        launcher.launch(
            kernel, q.device, len(target.out) * kv_heads * head_blocks * plan.splits, plan.tiling.shared_bytes,
            (*(field for tensor in tensors for field in fields.strided(tensor)), *inputs, offset, *sizes, scale_bits),
        )  # fmt: skip
        if plan.parts > 1:
            merge_into(outs, lses, sinks, math.e, *target)
    if out is not state.out:
        state.out.copy_(out)
