"""The e4m3 number format in Triton. Bytes travel as uint8, since sm_80 has no FP8 type."""

import triton
import triton.language as tl


@triton.jit
def decode(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Bytes to fp16, which holds every e4m3 value exactly."""
    if NATIVE:
        value = code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = code.to(tl.uint16)
        bits = tl.where((wide & 0x7F) == 0x7F, 0x7E00, ((wide & 0x7F) << 7) | ((wide & 0x80) << 8))
        value = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    return value


@triton.jit
def encode(value: tl.tensor) -> tl.tensor:
    """fp32 to bytes: to nearest, ties to even, saturating at 448."""
    size = tl.minimum(tl.abs(value), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size * 512.0 + 8388608.0).to(tl.int32, bitcast=True) & 0xF
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(value != value, 0x7F, tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def quantize(groups: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """fp32 [groups, size] to bytes and a scale for each group, bit for bit as caches/quantization.py does."""
    largest = tl.max(tl.where(groups != groups, float("inf"), tl.abs(groups)), 1)
    scales = tl.div_rn(tl.maximum(largest, 1e-4), 448.0)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return encode(tl.div_rn(groups, scales[:, None])), scales
