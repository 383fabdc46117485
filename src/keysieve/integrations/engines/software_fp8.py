"""e4m3 for Triton on Ampere, which has no instruction to convert it.

The engines' kernels that quantise queries and write caches only convert, load and store such values. With conversions
in software they compile unchanged, and give the bits that `cvt.rn.satfinite` gives on later GPUs.
"""

from typing import Any

import triton.language as tl

from keysieve.integrations.engines.hooks import wrap_once
from keysieve.integrations.engines.plugin import Function

_SEMANTIC = "triton.language.semantic:TritonSemantic"
_AMPERE = ("sm80", "sm86", "sm87")

# A normal value drops 20 bits of its mantissa, after adding just under half of the last one kept, and that bit.
# A subnormal one is rounded as an integer, by adding 2^23.
_ENCODE = """{
.reg .b32 size, odd, code, tiny, sign;
.reg .pred is_tiny, is_nan;
abs.f32 size, $1;
setp.nan.f32 is_nan, size, size;
min.f32 size, size, 0f43E00000;
bfe.u32 odd, size, 20, 1;
add.u32 code, size, odd;
add.u32 code, code, 0x7FFFF;
shr.u32 code, code, 20;
sub.u32 code, code, 960;
fma.rn.f32 tiny, size, 0f44000000, 0f4B000000;
and.b32 tiny, tiny, 15;
setp.lt.f32 is_tiny, size, 0f3C800000;
selp.b32 code, tiny, code, is_tiny;
mov.b32 sign, $1;
shr.u32 sign, sign, 31;
bfi.b32 code, sign, code, 7, 1;
selp.b32 $0, 127, code, is_nan;
}"""
# A code at the low end of fp32's exponent is its value over 2^120.
_DECODE = """{
.reg .b32 size, sign;
.reg .pred is_nan;
and.b32 size, $1, 127;
setp.eq.u32 is_nan, size, 127;
shl.b32 size, size, 20;
shr.u32 sign, $1, 7;
bfi.b32 size, sign, size, 31, 1;
mul.rn.f32 size, size, 0f7B800000;
selp.b32 $0, 0x7FFFFFFF, size, is_nan;
}"""


def _is_ampere(semantic: Any) -> bool:
    return semantic.builder.options.arch in _AMPERE


def _casting(theirs: Function) -> Function:
    def cast(self: Any, input: Any, dst_ty: Any, fp_downcast_rounding: str | None = None) -> Any:
        source, target = input.type.scalar, dst_ty.scalar
        if (source == tl.float8e4nv) == (target == tl.float8e4nv) or not _is_ampere(self):
            return theirs(self, input, dst_ty, fp_downcast_rounding)
        if fp_downcast_rounding not in (None, "rtne"):
            raise ValueError(f"on this GPU, e4m3 is rounded only to nearest, and not by {fp_downcast_rounding!r}")

        def convert(ptx: str, constraints: str, value: Any, dtype: Any) -> Any:
            return tl.inline_asm_elementwise(ptx, constraints, [value], dtype, True, 1, _semantic=self)

        if source == tl.float8e4nv:
            codes = theirs(self, self.bitcast(input, tl.uint8), tl.uint32)
            return theirs(self, convert(_DECODE, "=f,r", codes, tl.float32), target)
        codes = convert(_ENCODE, "=r,f", theirs(self, input, tl.float32), tl.uint32)
        return self.bitcast(theirs(self, codes, tl.uint8), tl.float8e4nv)

    return cast


def _multiplying(theirs: Function) -> Function:
    """fp16 holds every e4m3 value."""

    def dot(self: Any, *arguments: Any, **keywords: Any) -> Any:
        pair = [
            self.cast(one, tl.float16) if one.dtype == tl.float8e4nv and _is_ampere(self) else one
            for one in arguments[:2]
        ]
        return theirs(self, *pair, *arguments[2:], **keywords)

    return dot


def install() -> None:
    """For all of this process' Triton kernels. What compiled before compiles as it did."""
    from triton.backends.nvidia.compiler import CUDAOptions

    wrap_once(f"{_SEMANTIC}.cast", _casting)
    wrap_once(f"{_SEMANTIC}.dot", _multiplying)
    CUDAOptions.supported_fp8_dtypes = tuple(sorted({*CUDAOptions.supported_fp8_dtypes, "fp8e4nv"}))
