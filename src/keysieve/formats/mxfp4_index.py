"""MXFP4 index keys: a page holds each token's 128 e2m1 values, and then each token's four exponents.

Two values share a byte, the even one low. An e2m1 code is a sign bit, and then an index into `MAGNITUDES`.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve.formats.base import Layout, register
from keysieve.formats.packed import PackedFormat, scale_addresses, scales_of_exponents
from keysieve.formats.slots import gather, scatter
from keysieve.runtime import checks

LAYOUT = Layout(
    quantized=128,
    group=32,
    tail=0,
    record=64,
    tail_at=64,
    scale_plane=64,
    scale_at=0,
    scale_stride=4,
    exponent_scales=True,
    bits=4,
)
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST, LEAST_SCALE = tl.constexpr(MAGNITUDES[-1]), tl.constexpr(1e-4)
SPOILED = tl.constexpr(255)  # the exponent of a group with a NaN or an infinity
HEADROOM = tl.constexpr(6)  # 6 × 2⁶ still fits e4m3
AS_FP16 = tl.constexpr(14)  # a code's bits, put at the top of an fp16's mantissa, are its value over 2¹⁴


def _values(pairs: Tensor) -> Tensor:
    """uint8 [..., 64] to fp32 [..., 4, 32], unscaled."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).to(torch.int16).unflatten(-2, (4, -1)).flatten(-2)
    bits: Tensor = (codes & 7) << 9 | (codes & 8) << 12
    return bits.view(torch.float16).float() * float(2**AS_FP16.value)


def _scales(exponents: Tensor) -> Tensor:
    return torch.where(exponents == SPOILED.value, math.nan, scales_of_exponents(exponents))


def to_e4m3(pairs: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [..., 64] and [..., 4], as e4m3 and one fp32 scale. Groups within 2¹⁴ of the largest stay exact."""
    top = exponents.amax(-1, keepdim=True)
    gains = (exponents.float() - top + HEADROOM.value).exp2()
    return (_values(pairs) * gains[..., None]).flatten(-2).to(checks.FP8), _scales(top)[..., 0] / 2**HEADROOM.value


@functools.cache
def magnitude_tables() -> str:
    """`to_e4m3`'s codes for a group that is n under the largest, as two words of C. In the last table all are 0."""
    values = [[size * 2.0 ** (HEADROOM.value - n) for size in MAGNITUDES] for n in range(20)]
    words = torch.tensor(values, dtype=torch.float32, device="cpu").to(checks.FP8).view(torch.int32)
    return ", ".join(f"{{{low}u, {high}u}}" for low, high in words.tolist())


def quantize(keys: Tensor) -> tuple[Tensor, Tensor]:
    """[..., 128] to pairs of codes and exponents. Values round to the nearest, ties to the even code."""
    groups = keys.float().unflatten(-1, (-1, LAYOUT.group))
    largest = groups.abs().nan_to_num(math.inf, math.inf).amax(-1)
    least = (largest / torch.full_like(largest, LARGEST.value)).clamp(min=LEAST_SCALE.value)
    exponents = ((least.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)
    size = (groups / _scales(exponents)[..., None]).abs()
    codes = torch.zeros_like(size, dtype=torch.uint8)
    for code in range(1, len(MAGNITUDES)):
        halfway = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += size > halfway if code % 2 else size >= halfway
    codes = torch.where((groups < 0) & (codes > 0), codes | 8, codes).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, exponents


@triton.jit
def load_widened(
    page: tl.tensor, token: tl.tensor, present: tl.tensor, PAGE_SIZE: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`to_e4m3` for a tile of keys, which it leaves in fp16."""
    GROUPS: tl.constexpr = LAYOUT.quantized // LAYOUT.group
    record = (page + token * LAYOUT.record)[:, None] + tl.arange(0, LAYOUT.record)[None, :]
    pairs = tl.load(record, present[:, None], 0).to(tl.uint16)
    codes = tl.join(pairs & 15, pairs >> 4).reshape(token.shape[0], GROUPS, LAYOUT.group)
    values = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True)
    addresses = scale_addresses(page[:, None], token[:, None], tl.arange(0, GROUPS)[None, :], PAGE_SIZE, LAYOUT)
    exponents = tl.load(addresses, present[:, None], 0).to(tl.int32)
    top = tl.max(exponents, 1)
    gains = tl.maximum(exponents - top[:, None] + (127 + HEADROOM + AS_FP16), 0) << 23
    keys = values.to(tl.float32) * gains.to(tl.float32, bitcast=True)[:, :, None]
    scales = tl.maximum(top << 23, 1 << 22).to(tl.float32, bitcast=True) * (1 / 2**HEADROOM)
    return keys.reshape(token.shape[0], LAYOUT.quantized).to(tl.float16), tl.where(top == SPOILED, float("nan"), scales)


@triton.jit
def write_mxfp4_kernel(
    buffer: tl.tensor,
    page_stride: tl.tensor,
    slot_count: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    source: tl.tensor,
    source_strides: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """One program writes one token, bit for bit as `quantize` does."""
    index = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + index * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < slot_count):
        page, token, group = buffer + slot // PAGE_SIZE * page_stride, slot % PAGE_SIZE, tl.arange(0, GROUPS)
        dim = (group[:, None] * LAYOUT.group + tl.arange(0, LAYOUT.group)[None, :]).to(tl.int64)
        values = tl.load(source + index * source_strides[0] + dim * source_strides[1]).to(tl.float32)
        largest = tl.max(tl.where(values != values, float("inf"), tl.abs(values)), 1)
        exponents = (tl.maximum(tl.div_rn(largest, LARGEST), LEAST_SCALE).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        size = tl.div_rn(tl.abs(values), (exponents << 23).to(tl.float32, bitcast=True)[:, None])
        codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
        codes += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5.0)
        even, odd = tl.split(tl.where((values < 0) & (codes > 0), codes | 8, codes).reshape(LAYOUT.record, 2))
        tl.store(page + token * LAYOUT.record + tl.arange(0, LAYOUT.record), (even | (odd << 4)).to(tl.uint8))
        tl.store(scale_addresses(page, token, group, PAGE_SIZE, LAYOUT), exponents.to(tl.uint8))


class Mxfp4Format(PackedFormat):
    power_of_two_queries = True

    def read(self, buffer: Tensor, slots: Tensor, scale: float) -> Tensor:
        pairs, exponents = (gather(plane, slots) for plane in self.planes(buffer))
        return (_values(pairs) * _scales(exponents)[..., None]).flatten(-2)

    def write(self, buffer: Tensor, slots: Tensor, keys: Tensor, scale: float, power_of_two: bool) -> None:
        for plane, part in zip(self.planes(buffer), quantize(keys), strict=True):
            scatter(plane, slots, part)

    def write_kernel(self, power_of_two: bool, rope: object) -> tuple[object, dict[str, object]]:
        return write_mxfp4_kernel, {}


MXFP4_INDEX = Mxfp4Format("mxfp4_index", "index", 68, LAYOUT)
register(MXFP4_INDEX)
