"""Binding kernel.cu, which blocks and ranges share."""

import functools
from typing import Any

import torch

from keysieve.kernels.portable.attention_bwd import block as portable
from keysieve.runtime import params
from keysieve.runtime.backends import Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch

DIM, TILE_KEYS, TILE_M = 128, 128, 64
NEEDS = Needs(("WGMMA", "TMA"), HOPPER_SHARED_BYTES)
_SHARED_BYTES = 227 << 10

PARAMS = params.Struct(
    "PARAMS",
    items=params.matrix("const int"),
    order=params.pointer("const int"),
    **dict.fromkeys(("q", "d_out"), params.pointer("const u16")),
    stats=params.pointer("const float4"),
    **dict.fromkeys(("keys", "values"), params.STRIDED),
    table=params.integers(2),
    places=params.pointer("i64"),
    **dict.fromkeys(("d_keys", "d_values", "dq_sums"), params.pointer("float")),
    dq_partials=params.pointer("uint4"),
    turns=params.pointer("int"),
    started=params.pointer("u32"),  # the CTAs so far
    **dict.fromkeys(("pages", "picks", "splits"), params.WORD),  # `picks` are a row's
    scale=params.DOUBLE,
)


@functools.cache
def by_key_kernel(kv_heads: int, group: int, page_size: int, by_pick: bool) -> CudaKernel:
    defines = PARAMS.defines | {"KV_HEADS": kv_heads, "GROUP": group, "PAGE_SIZE": page_size, "BY_PICK": int(by_pick)}
    defines |= {"SHARED_BYTES": _SHARED_BYTES}
    program = Program.of("kernels/sm90/attention_bwd/by_key/kernel.cu", "keysieve_bwd_by_key", defines)
    return CudaKernel(program, 3 * 128, _SHARED_BYTES)


def by_key_launch(call: Call, **own: Any) -> Launch:
    (pages, page_size, kv_heads, _), q = call.keys.shape, call.queries.q
    fields = {name: getattr(call, name) for name in ("items", "order", "table", "scale", *portable.DKV_OUTPUTS)}
    fields |= {name: call.copies.in_vectors(getattr(call, name)) for name in ("keys", "values")} | vars(call.queries)
    kernel = by_key_kernel(kv_heads, q.shape[1] // kv_heads, page_size, "dq_partials" in own)
    return Launch(call, "dKV", kernel, PARAMS.slots(fields | own | {"pages": pages}), [call.places.shape[0]])


def declines(call: Call) -> str | None:
    """dS is too small for fp16's range."""
    if call.q.dtype != torch.bfloat16 or {call.cache.k.shape[3], call.cache.v.shape[3]} != {DIM}:
        return f"it takes bf16 keys and values of {DIM} dims"
    return portable.declines(call)
