"""Formats of raw bytes: e4m3 values with a scale for each group, and perhaps a bf16 tail."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.formats import e4m3
from keysieve.formats.base import Format, Holder, Layout
from keysieve.formats.quantization import quantize
from keysieve.formats.slots import gather, scatter
from keysieve.runtime import checks
from keysieve.runtime.launch import Launch, Target
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.symbols import Operand
from keysieve.runtime.triton_kernels import strides, triton_launch, wide

_MANTISSA_BITS = 23  # of fp32
_SCALE_BYTES = 4


def scales_of_exponents(exponents: Tensor) -> Tensor:
    bits = (exponents.int() << _MANTISSA_BITS).clamp(min=1 << _MANTISSA_BITS - 1)  # 2 ** -127 is subnormal
    return bits.view(torch.float32)


class PackedFormat(Format):
    """`zeros` pads each page to a multiple of `page_multiple` bytes, as the engines do."""

    dtype = torch.uint8
    width: int
    layout: Layout

    def __init__(self, name: str, holder: Holder, width: int, layout: Layout, page_multiple: int = 1) -> None:
        self.name, self.holders, self.width, self.layout = name, (holder,), width, layout
        self._page_multiple = page_multiple

    def checked(self, name: str, buffer: Tensor, axes: tuple[str, ...]) -> Tensor:
        if buffer.dim() == 3:
            buffer = buffer.unsqueeze(2)
        checks.tensor(name, buffer, ("pages", "page_size", 1, self.width), (self.dtype,))
        (pages, page_size, _, _), steps = buffer.shape, buffer.stride()
        if steps[3] != 1 or (page_size > 1 and steps[1] != self.width):
            raise UnsupportedValue(f"{name} has strides {steps}; a packed cache takes pages that are each contiguous")
        if pages > 1 and steps[0] % _SCALE_BYTES:
            raise UnsupportedValue(f"{name} has a page stride of {steps[0]} bytes; it takes a multiple of 4")
        if not torch.compiler.is_dynamo_compiling() and (offset := buffer.storage_offset()) % _SCALE_BYTES:
            raise UnsupportedValue(f"{name} starts {offset} bytes into its storage; it takes a multiple of 4")
        return buffer

    def dim(self, buffer: Tensor | Operand | None = None) -> int:
        return self.layout.quantized + self.layout.tail

    def zeros(self, pages: int, page_size: int, token: tuple[int, ...], device: torch.device | str | None) -> Tensor:
        if token not in ((), (self.dim(),)):
            raise UnsupportedValue(f"dim is {token[0]}; the format {self.name} takes {self.dim()}")
        page = page_size * self.width
        padded = ceil_div(page, self._page_multiple) * self._page_multiple
        return torch.zeros(pages, padded, dtype=self.dtype, device=device)[:, :page].view(pages, page_size, 1, -1)

    def stored(self, buffer: Tensor) -> list[Tensor]:
        planes = self.planes(buffer)
        return [plane.view(torch.int32) for plane in (planes if self.layout.scale_plane else planes[:1])]

    def planes(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """Byte views [pages, page_size, n] of the records, and of what holds the scales, which may be the same."""
        layout, page_size, pages = self.layout, buffer.shape[1], buffer.flatten(1)

        def plane(start: int, stride: int) -> Tensor:
            return pages[:, start * page_size : (start + stride) * page_size].view(-1, page_size, stride)

        return plane(0, layout.record), plane(layout.scale_plane, layout.scale_stride)

    def _regions(self, buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same of the values, the scales and the tail."""
        layout, (records, scales) = self.layout, self.planes(buffer)
        scale_bytes = layout.quantized // layout.group * (1 if layout.exponent_scales else _SCALE_BYTES)
        scales = scales[..., layout.scale_at : layout.scale_at + scale_bytes]
        return records[..., : layout.quantized], scales, records[..., layout.tail_at : layout.tail_at + 2 * layout.tail]

    def read(self, buffer: Tensor, slots: Tensor, scale: float) -> Tensor:
        layout = self.layout
        codes, scales, tail = (gather(region, slots) for region in self._regions(buffer))
        if layout.exponent_scales:
            scales = scales_of_exponents(scales)
        groups = codes.view(checks.FP8).float().view(*slots.shape, layout.quantized // layout.group, layout.group)
        values = (groups * scales.view(torch.float32)[..., None]).flatten(-2)
        return torch.cat([values, tail.view(torch.bfloat16).float()], -1) if layout.tail else values

    def write(self, buffer: Tensor, slots: Tensor, keys: Tensor, scale: float, power_of_two: bool) -> None:
        layout = self.layout
        groups = keys[:, : layout.quantized].unflatten(1, (-1, layout.group))
        codes, scales = quantize(groups, power_of_two or layout.exponent_scales)
        if layout.exponent_scales:
            scales = (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
        parts = (codes.flatten(1), scales, keys[:, layout.quantized :].bfloat16())
        for region, part in zip(self._regions(buffer), parts, strict=True):
            if part.numel():
                scatter(region, slots, part.flatten().contiguous().view(torch.uint8).view(len(slots), -1))

    def writer(
        self,
        target: Target,
        buffer: Operand,
        slots: Operand,
        keys: Operand,
        scale: float,
        power_of_two: bool,
        rope: Operand | None = None,
    ) -> Launch:
        kernel, options = self.write_kernel(power_of_two, rope and (rope, *strides(rope)))
        (pages, page_size, *_), layout = buffer.shape, self.layout
        arguments = {
            "buffer": buffer,
            "page_stride": buffer.strides[0],
            "slot_count": wide(pages * page_size),
            "slots": slots,
            "slot_stride": wide(slots.strides[0]),
            "source": keys,
            "PAGE_SIZE": page_size,
            "LAYOUT": layout,
            "GROUPS": power_of_two_above(layout.quantized // layout.group),
        }
        return triton_launch(target, "write", kernel, slots.shape, arguments | options, num_warps=1)

    def write_kernel(self, power_of_two: bool, rope: object) -> tuple[object, dict[str, object]]:
        """The kernel, and its arguments beyond those that `writer` gives to any."""
        return write_packed_kernel, {"rope": rope, "POWER_OF_TWO": power_of_two or self.layout.exponent_scales}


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
    source_strides: tl.tuple,
    rope: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    """One program writes one token. Its tail follows in `source`, or else is in `rope`, a pointer and strides."""
    index = tl.program_id(0).to(tl.int64)
    token_stride, dim_stride = source_strides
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
            if rope is None:
                tail = tl.load(source + (LAYOUT.quantized + rest).to(tl.int64) * dim_stride).to(tl.float32)
            else:
                tail = tl.load(rope[0] + index * rope[1] + rest.to(tl.int64) * rope[2]).to(tl.float32)
            tl.store((page + token * LAYOUT.record + LAYOUT.tail_at).to(tl.pointer_type(tl.bfloat16)) + rest, tail)
