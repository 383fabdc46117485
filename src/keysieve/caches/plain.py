"""Caches that are ordinary tensors: bf16, fp16, e4m3 with one scale for the whole tensor, or on a CPU fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve import checks
from keysieve.caches.quantization import to_e4m3
from keysieve.caches.slots import gather, scatter
from keysieve.runtime import device as devices
from keysieve.runtime import e4m3
from keysieve.runtime.ops import operator
from keysieve.runtime.sizes import power_of_two_above

DTYPES = (*checks.HALVES, checks.FP8)


def dtypes_for(buffer: object, dtypes: tuple[torch.dtype, ...] = DTYPES) -> tuple[torch.dtype, ...]:
    """No kernel takes fp32 keys, but the reference does."""
    return (*dtypes, torch.float32) if isinstance(buffer, Tensor) and buffer.device.type == "cpu" else dtypes


def storage(values: Tensor) -> Tensor:
    """The tensor as kernels and indexing take it: e4m3 as bytes, anything else as it is."""
    return values.view(torch.uint8) if values.dtype == checks.FP8 else values


def read(buffer: Tensor, slots: Tensor, scale: float = 1.0) -> Tensor:
    return gather(storage(buffer), slots).view(buffer.dtype).float() * scale


@triton.jit
def write_plain_kernel(
    buffer: tl.tensor,
    buffer_strides: tl.tuple,
    slot_count: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    source: tl.tensor,
    source_strides: tl.tuple,
    scale: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """One program writes one head of one token."""
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + index * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < slot_count):
        dim = tl.arange(0, DIM_BLOCK).to(tl.int64)
        source += index * source_strides[0] + head * source_strides[1]
        values = tl.load(source + dim * source_strides[2], dim < DIM).to(tl.float32)
        if buffer.dtype.element_ty == tl.uint8:
            values = e4m3.encode(tl.div_rn(values, tl.cast(scale, tl.float32)))
        buffer += slot // PAGE_SIZE * buffer_strides[0] + slot % PAGE_SIZE * buffer_strides[1]
        tl.store(buffer + head * buffer_strides[2] + dim * buffer_strides[3], values, dim < DIM)


@operator(writes=("buffer",))
def write_plain(buffer: Tensor, slots: Tensor, values: Tensor, scale: float) -> None:
    """`buffer` is [pages, page_size, dim] or [pages, page_size, heads, dim], and `values` matches it."""
    checks.separate({"the cache's buffer": buffer}, {"slots": slots, "the values to write": values})
    if not len(slots):
        return
    if buffer.dim() == 3:
        buffer, values = buffer.unsqueeze(2), values.unsqueeze(1)
    if devices.gpu_of(buffer.device) is None:
        stored = (
            to_e4m3(values, torch.full((1,), scale, dtype=torch.float32, device=values.device))
            if buffer.dtype == checks.FP8
            else values.to(buffer.dtype)
        )
        scatter(storage(buffer), slots, storage(stored))
        return
    pages, page_size, heads, dim = buffer.shape
    with devices.current(buffer.device):
        write_plain_kernel[len(slots), heads](
            storage(buffer), buffer.stride(), pages * page_size, slots, slots.stride(0), values, values.stride(), scale,
            page_size, dim, power_of_two_above(dim), num_warps=1,
        )  # fmt: skip
