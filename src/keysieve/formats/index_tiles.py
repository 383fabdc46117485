"""Loading index queries and keys for the tensor cores, in Triton."""

import triton
import triton.language as tl

from keysieve.formats import e4m3
from keysieve.formats.base import named
from keysieve.formats.mxfp4_index import MXFP4_INDEX, load_widened
from keysieve.formats.packed import scale_addresses
from keysieve.runtime.backends import Call


def declines(call: Call) -> str | None:
    """`load_keys` reads plain tensors, e4m3 with one fp32 scale for each key, and MXFP4."""
    format = named(call.cache.format)
    layout = format.layout
    one_scale = layout is not None and layout.group == layout.quantized and not (layout.tail or layout.exponent_scales)
    if format.width is None or one_scale or format is MXFP4_INDEX:
        return None
    return f"it does not read the format {format.name}"


@triton.jit
def load_operand(addresses: tl.tensor, mask: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Native e4m3 is typed before the load, so that it can go straight to shared memory."""
    if addresses.dtype.element_ty != tl.uint8:
        operand = tl.load(addresses, mask, 0.0)
    elif NATIVE_FP8:
        operand = tl.load(addresses.to(tl.pointer_type(tl.float8e4nv)), mask, 0.0)
    else:
        operand = e4m3.decode(tl.load(addresses, mask, 0), False)
    return operand


@triton.jit
def load_keys(
    buffer: tl.tensor,
    strides: tl.tuple,
    page_id: tl.tensor,
    present: tl.tensor,
    token: tl.tensor,
    SHAPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of an `IndexCache` as [keys, dim], and each key's own scale if the cache is packed."""
    dim = tl.arange(0, SHAPE.dim_block)[None, :]
    page = buffer + page_id.to(tl.int64) * strides[0]
    if LAYOUT is not None and LAYOUT.bits == 4:
        keys, scales = load_widened(page, token, present, PAGE_SIZE, LAYOUT)
    else:
        if LAYOUT is None:
            addresses = (page + token.to(tl.int64) * strides[1])[:, None] + dim.to(tl.int64) * strides[2]
            scales = 1.0
        else:
            addresses = (page + token * LAYOUT.record)[:, None] + dim
            scales = tl.load(scale_addresses(page, token, 0, PAGE_SIZE, LAYOUT), present)
        keys = load_operand(addresses, present[:, None] & (dim < SHAPE.dim), SHAPE.native_fp8)
    return keys, scales
