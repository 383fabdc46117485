"""The kernels for a grouped-query cache of 128 dims in bf16, which blocks and ranges share."""

import functools
from typing import Any

import torch

from keysieve.kernels.portable.attention_bwd import block as portable
from keysieve.runtime import params
from keysieve.runtime.backends import Call, FixedLaunches
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch

DIM = TILE_KEYS = 128
_SHARED = {
    "order": params.pointer("const int"),
    **dict.fromkeys(("q", "d_out"), params.pointer("const u16")),
    "stats": params.pointer("const float4"),
    **dict.fromkeys(("keys", "values"), params.STRIDED),
    "table": params.integers(2),
    "pages": params.WORD,
    "scale": params.DOUBLE,
}
DKV_PARAMS = params.Struct(
    "PARAMS",
    **_SHARED,
    items=params.pointer("const WorkTile"),
    places=params.pointer("i64"),
    **dict.fromkeys(("d_keys", "d_values"), params.pointer("float")),
    dq_partials=params.pointer("u16"),
    **dict.fromkeys(("picks", "splits", "wave"), params.WORD),  # of a row; of a work tile; the CTAs that run at once
)
DQ_PARAMS = params.Struct(
    "PARAMS", **_SHARED, items=params.pointer("const Item"), d_q=params.pointer("u16"), count=params.WORD
)


def _kernel(name: str, sizes: tuple[int, int, int], kibibytes: int, defines: dict[str, Any]) -> CudaKernel:
    defines = defines | dict(zip(("KV_HEADS", "GROUP", "PAGE_SIZE"), sizes, strict=True))
    defines |= {"SHARED_BYTES": kibibytes << 10}
    program = Program.of(f"kernels/sm90/attention_bwd/{name}.cu", f"keysieve_{name}", defines)
    return CudaKernel(program, 3 * 128, kibibytes << 10)


@functools.cache
def dkv_kernel(sizes: tuple[int, int, int], by_pick: bool) -> CudaKernel:
    """A stage has 32 KiB of queries and 1.25 of statistics."""
    stages, kibibytes = (3, 96 + 3 * 32 + 4) if by_pick else (4, 64 + 4 * 32 + 6)
    return _kernel("bwd_block", sizes, kibibytes, DKV_PARAMS.defines | {"STAGES": stages, "BY_PICK": int(by_pick)})


@functools.cache
def dq_kernel(sizes: tuple[int, int, int]) -> CudaKernel:
    return _kernel("bwd_range_dq", sizes, 6 * 32 + 1, DQ_PARAMS.defines | {"STAGES": 6})


def sizes_of(call: Call) -> tuple[int, int, int]:
    """The KV heads, the heads of each, and the page size."""
    _, page_size, kv_heads, _ = call.keys.shape
    return kv_heads, call.queries.q.shape[1] // kv_heads, page_size


def fields_of(call: Call) -> dict[str, Any]:
    fields = {name: getattr(call, name) for name in ("items", "order", "table", "scale")} | vars(call.queries)
    fields |= {name: call.copies.in_vectors(getattr(call, name)) for name in ("keys", "values")}
    return fields | {"pages": call.keys.shape[0]}


def dkv_launches(call: Call, **own: Any) -> FixedLaunches:
    fields = fields_of(call) | {name: getattr(call, name) for name in portable.DKV_OUTPUTS} | own
    kernel = dkv_kernel(sizes_of(call), "dq_partials" in own)
    return FixedLaunches(Launch(call, "dKV", kernel, DKV_PARAMS.slots(fields), [call.places.shape[0]]))


def declines(call: Call) -> str | None:
    """dS is too small for fp16's range."""
    if call.q.dtype != torch.bfloat16 or {call.cache.k.shape[3], call.cache.v.shape[3]} != {DIM}:
        return f"it takes bf16 keys and values of {DIM} dims"
    return portable.declines(call)
