// e4m3 codes to 16 bits, for GPUs with no instruction for it.
//
// A code's exponent and mantissa are put at the low end of a wider format's exponent. That gives its value times
// 2^(7 - bias), subnormals included. A NaN comes out as 480 times that, so `NanWatch` must look for it.
#pragma once
#include "kernels/include/ptx_ampere.cuh"
#include "kernels/include/warp.cuh"

// Four codes to two pairs: in fp16 their values over 2^8, and in bf16 over 2^120.
template <ptx::Input INPUT>
KS_INLINE uint2 shift_codes(u32 codes) {
  constexpr int SHIFT = INPUT == ptx::Input::fp16 ? 7 : 4;
  constexpr u32 KEPT = (0x8000 | 0x7f << SHIFT) * 0x10001u;
  const uint2 wide = ptx::sign_extend(codes);
  return {wide.x << SHIFT & KEPT, wide.y << SHIFT & KEPT};
}

// Adding 1 changes a code's sign only if it is a NaN, or follows one.
struct NanWatch {
  u32 carries = 0;

  KS_INLINE void see(u32 codes) { carries |= (codes + 0x01010101) ^ codes; }

  // A pair of 16-bit values; or if a NaN has been seen, NaNs.
  KS_INLINE u32 spoil(u32 pair) const { return carries & 0x80808080 ? ~0u : pair; }
};
