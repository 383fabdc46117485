"""Caches of raw bytes: e4m3 values with a scale for each group, and perhaps a bf16 tail."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve import checks
from keysieve.caches.quantization import quantize
from keysieve.caches.slots import gather, scatter
from keysieve.runtime import device as devices
from keysieve.runtime import e4m3
from keysieve.runtime.ops import operator
from keysieve.runtime.sizes import power_of_two_above


class Layout(NamedTuple):
    """Where a page keeps token i, in bytes.

    Its e4m3 values start at `record * i`, and its tail `tail_at` further on. Its scales start at
    `scale_plane * page_size + scale_at + scale_stride * i`.
    """

    quantized: int
    group: int
    tail: int
    record: int
    tail_at: int
    scale_plane: int
    scale_at: int
    scale_stride: int
    exponent_scales: bool = False  # a byte b means 2 ** (b - 127); otherwise scales are fp32


# By the last size of the buffer's shape.
LAYOUTS = {
    132: Layout(128, 128, 0, record=128, tail_at=128, scale_plane=128, scale_at=0, scale_stride=4),
    656: Layout(512, 128, 64, record=656, tail_at=528, scale_plane=0, scale_at=512, scale_stride=656),
    584: Layout(448, 64, 64, 576, tail_at=448, scale_plane=576, scale_at=0, scale_stride=8, exponent_scales=True),
}


def layout_of(buffer: Tensor) -> Layout | None:
    """None for a cache that is not packed."""
    return LAYOUTS[buffer.shape[3]] if buffer.dtype == torch.uint8 else None


def check_buffer(buffer: Tensor, widths: tuple[int, ...]) -> None:
    checks.tensor("buffer", buffer, ("pages", "page_size", 1, " or ".join(map(str, widths))), (torch.uint8,))
    pages, page_size, _, width = buffer.shape
    if width not in widths:
        raise ValueError(f"buffer has {width} bytes a token; it takes {' or '.join(map(str, widths))}")
    if buffer.stride(3) != 1 or (page_size > 1 and buffer.stride(1) != width):
        raise ValueError(f"buffer has strides {buffer.stride()}; a packed cache takes pages that are each contiguous")
    if pages > 1 and buffer.stride(0) % 4:
        raise ValueError(f"buffer has a page stride of {buffer.stride(0)} bytes; it takes a multiple of 4")
    if not torch.compiler.is_compiling() and buffer.storage_offset() % 4:
        raise ValueError(f"buffer starts {buffer.storage_offset()} bytes into its storage; it takes a multiple of 4")


def _regions(buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Byte views [pages, page_size, n] of the values, the scales and the tail."""
    layout, page_size, pages = LAYOUTS[buffer.shape[3]], buffer.shape[1], buffer.flatten(1)

    def plane(start: int, stride: int) -> Tensor:
        return pages[:, start * page_size : (start + stride) * page_size].view(-1, page_size, stride)

    records = plane(0, layout.record)
    scale_bytes = layout.quantized // layout.group * (1 if layout.exponent_scales else 4)
    scales = plane(layout.scale_plane, layout.scale_stride)[..., layout.scale_at : layout.scale_at + scale_bytes]
    return records[..., : layout.quantized], scales, records[..., layout.tail_at : layout.tail_at + 2 * layout.tail]


def read(buffer: Tensor, slots: Tensor) -> Tensor:
    layout = LAYOUTS[buffer.shape[3]]
    codes, scales, tail = (gather(region, slots) for region in _regions(buffer))
    if layout.exponent_scales:
        scales = (scales.int() << 23).clamp(min=1 << 22)  # 2 ** -127 is subnormal
    groups = codes.view(checks.FP8).float().view(*slots.shape, layout.quantized // layout.group, layout.group)
    values = (groups * scales.view(torch.float32)[..., None]).flatten(-2)
    return torch.cat([values, tail.view(torch.bfloat16).float()], -1) if layout.tail else values


@triton.jit
def scale_addresses(
    page: tl.tensor, token: tl.tensor, group: tl.tensor, PAGE_SIZE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Typed pointers to scales, from byte pointers to their pages."""
    first = page + (LAYOUT.scale_plane * PAGE_SIZE + LAYOUT.scale_at) + token * LAYOUT.scale_stride
    if LAYOUT.exponent_scales:
        addresses = first + group
    else:
        addresses = first.to(tl.pointer_type(tl.float32)) + group
    return addresses


@triton.jit
def write_packed_kernel(
    buffer: tl.tensor,
    page_stride: tl.tensor,
    slot_count: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    source: tl.tensor,
    token_stride: tl.tensor,
    dim_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    """One program writes one token."""
    index = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + index * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < slot_count):
        page, token = buffer + slot // PAGE_SIZE * page_stride, slot % PAGE_SIZE
        source += index * token_stride
        group = tl.arange(0, GROUPS)
        dim = group[:, None] * LAYOUT.group + tl.arange(0, LAYOUT.group)[None, :]
        values = tl.load(source + dim.to(tl.int64) * dim_stride, dim < LAYOUT.quantized, 0.0).to(tl.float32)
        codes, scales = e4m3.quantize(values, POWER_OF_TWO)
        tl.store(page + token * LAYOUT.record + dim, codes, dim < LAYOUT.quantized)
        if LAYOUT.exponent_scales:
            scales = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
        addresses = scale_addresses(page, token, group, PAGE_SIZE, LAYOUT)
        tl.store(addresses, scales, group * LAYOUT.group < LAYOUT.quantized)
        if LAYOUT.tail > 0:
            rest = tl.arange(0, LAYOUT.tail)
            tail = tl.load(source + (LAYOUT.quantized + rest).to(tl.int64) * dim_stride).to(tl.float32)
            tl.store((page + token * LAYOUT.record + LAYOUT.tail_at).to(tl.pointer_type(tl.bfloat16)) + rest, tail)


@operator(writes=("buffer",))
def write_packed(buffer: Tensor, slots: Tensor, values: Tensor, power_of_two: bool) -> None:
    checks.separate({"the cache's buffer": buffer}, {"slots": slots, "the values to write": values})
    if not len(slots):
        return
    pages, page_size, _, width = buffer.shape
    layout = LAYOUTS[width]
    power_of_two = power_of_two or layout.exponent_scales
    if devices.gpu_of(buffer.device) is None:
        codes, scales = quantize(values[:, : layout.quantized].unflatten(1, (-1, layout.group)), power_of_two)
        if layout.exponent_scales:
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
        parts = (codes.flatten(1), scales, values[:, layout.quantized :].bfloat16())
        for region, part in zip(_regions(buffer), parts, strict=True):
            if part.numel():
                scatter(region, slots, part.flatten().contiguous().view(torch.uint8).view(len(slots), -1))
        return
    groups = power_of_two_above(layout.quantized // layout.group)
    with devices.current(buffer.device):
        write_packed_kernel[(len(slots),)](
            buffer, buffer.stride(0), pages * page_size, slots, slots.stride(0), values, *values.stride(),
            page_size, layout, groups, power_of_two, num_warps=1,
        )  # fmt: skip
