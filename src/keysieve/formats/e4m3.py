"""The e4m3 number format in Triton. Bytes travel as uint8, since sm_80 has no FP8 type."""

import triton
import triton.language as tl

from keysieve.formats import quantization

LARGEST, LEAST_NORMAL = tl.constexpr(quantization.E4M3_MAX), tl.constexpr(2.0**-6)
LEAST_MAGNITUDE = tl.constexpr(quantization.LEAST_MAGNITUDE)
SIGN, NAN = tl.constexpr(0x80), tl.constexpr(0x7F)
FP16_NAN = tl.constexpr(0x7E00)
FP16_REBIAS, FP32_REBIAS = tl.constexpr(2 ** (15 - 7)), tl.constexpr(127 - 7)  # from the exponents' biases
FP32_MANTISSA, FP32_EXPONENT = tl.constexpr(0x7FFFFF), tl.constexpr(0x7F800000)
ROUND_TO_INTEGER = tl.constexpr(2.0**23)  # adding it leaves the nearest integer in an fp32's low bits


@triton.jit
def decode(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Bytes to fp16, which holds every e4m3 value exactly."""
    if NATIVE:
        value = code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = code.to(tl.uint16)
        bits = tl.where((wide & NAN) == NAN, FP16_NAN, ((wide & NAN) << 7) | ((wide & SIGN) << 8))
        value = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * FP16_REBIAS).to(tl.float16)
    return value


@triton.jit
def encode(value: tl.tensor) -> tl.tensor:
    """fp32 to bytes: to nearest, ties to even, saturating at 448. There is no infinity, so that becomes NaN."""
    size = tl.minimum(tl.abs(value), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    # Drops 20 of the 23 mantissa bits, after adding just under half of the last one kept, and that bit.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (FP32_REBIAS << 3)
    subnormal = (size * (8 / LEAST_NORMAL) + ROUND_TO_INTEGER).to(tl.int32, bitcast=True) & 0xF
    sign = (value.to(tl.int32, bitcast=True) >> 24) & SIGN
    code = tl.where(size < LEAST_NORMAL, subnormal, normal) | sign
    return tl.where(tl.abs(value) < float("inf"), code, NAN).to(tl.uint8)


@triton.jit
def scales_of(groups: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """A scale for each group of fp32 [groups, size]."""
    largest = tl.max(tl.where(groups != groups, float("inf"), tl.abs(groups)), 1)
    scales = tl.div_rn(tl.maximum(largest, LEAST_MAGNITUDE), LARGEST)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + FP32_MANTISSA) & FP32_EXPONENT).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def quantize(groups: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """fp32 [groups, size] to bytes and a scale for each group, bit for bit as quantization.py does."""
    scales = scales_of(groups, POWER_OF_TWO)
    return encode(tl.div_rn(groups, scales[:, None])), scales
