// MXFP4 codes as e4m3 with one scale for a key, as `to_e4m3` in formats/mxfp4_index.py has them.
#pragma once
#include "kernels/include/e8m0.cuh"
#include "kernels/include/ptx_ampere.cuh"
#include "kernels/include/warp.cuh"

// For a group whose exponent is n under its key's largest, the e4m3 codes of e2m1's eight magnitudes.
__device__ const uint2 magnitudes[] = {KS_MAGNITUDES};
constexpr u32 FARTHEST = sizeof magnitudes / sizeof(uint2) - 1;

// Eight codes. Each one's low three bits pick a byte of `table`, and its sign is the top bit of a byte of `codes`, or
// for an even one of `codes << 4`.
KS_INLINE uint2 upcast(u32 codes, uint2 table) {
  const u32 selectors = codes & 0x77777777;
  const auto four = [&](u32 some, u32 signs) {
    return ptx::permute(table.x, table.y, some) | (__byte_perm(codes << 4, codes, signs) & 0x80808080u);
  };
  return {four(selectors, 0x5140), four(selectors >> 16, 0x7362)};
}

KS_INLINE u32 largest_exponent(u32 all) { return max(max(all & 255, all >> 8 & 255), max(all >> 16 & 255, all >> 24)); }

KS_INLINE float upcast_scale(u32 top) {
  return top == 255 ? __uint_as_float(0x7fc00000u) : __uint_as_float(scale_bits(top)) * 0x1p-6f;
}
