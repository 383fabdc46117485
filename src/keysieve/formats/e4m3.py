"""The e4m3 number format in Triton. Bytes travel as uint8, since sm_80 has no FP8 type."""

import triton
import triton.language as tl

from keysieve.formats import quantization

LARGEST, LEAST_NORMAL = tl.constexpr(quantization.E4M3_MAX), tl.constexpr(2.0**-6)
LEAST_MAGNITUDE = tl.constexpr(quantization.LEAST_MAGNITUDE)
SIGN, NAN = tl.constexpr(0x80), tl.constexpr(0x7F)
FP32_REBIAS = tl.constexpr(127 - 7)  # from the exponents' biases
FP32_MANTISSA, FP32_EXPONENT = tl.constexpr(0x7FFFFF), tl.constexpr(0x7F800000)
ROUND_TO_INTEGER = tl.constexpr(2.0**23)  # adding it leaves the nearest integer in an fp32's low bits
# As kernels/include/e4m3.cuh shifts them, and then times 2⁸. Only a NaN overflows when it is multiplied by 36,864.
DECODE_FOUR = tl.constexpr(
    "{ .reg .b32 x, big, rebias, overflow, zero;"
    "mov.b32 rebias, 0x5c005c00; mov.b32 overflow, 0x78807880; mov.b32 zero, 0;"
    + "".join(
        f"prmt.b32 x, $2, 0, {picks}; shl.b32 x, x, 7; and.b32 x, x, 0xbf80bf80; mul.rn.f16x2 big, x, overflow;"
        f"mul.rn.f16x2 x, x, rebias; fma.rn.f16x2 ${pair}, big, zero, x;"
        for pair, picks in enumerate(("0x9180", "0xb3a2"))
    )
    + "}"
)


@triton.jit
def decode(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Bytes to fp16, which holds every e4m3 value exactly."""
    if NATIVE:
        value = code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        value = tl.inline_asm_elementwise(DECODE_FOUR, "=r,=r,r", [code], tl.float16, True, 4)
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
