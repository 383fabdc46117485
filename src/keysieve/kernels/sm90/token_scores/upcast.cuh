// Turning tiles of MXFP4 keys into e4m3 with one scale, as `to_e4m3` in formats/mxfp4_index.py does.
#pragma once
#include "kernels/sm90/token_scores/storage.cuh"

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

// A lane takes a key, and holds one of the tables for all. Eight lanes take their keys' groups in orders that meet no
// bank conflict, in either tile.
struct Mxfp4Upcast {
  const uint2 own_table = magnitudes[min(u32(warp::lane()), FARTHEST)];
  const u32 first_group = 0x78 >> (warp::lane() & 6) & 3;

  KS_INLINE void upcast_key(u32 stage, int key) const {
    constexpr int AT_ONCE = MOVES_REGISTERS ? 2 : 4;  // loads cannot pass stores, so they come first
    SharedStorage& s = smem();
    const Mxfp4Tile& mxfp4 = s.mxfp4(stage);
    const u32 all = mxfp4.exponents[key];
    const bool present = __float_as_uint(s.scales[stage][key]) != NO_KEY;
    const u32 top = max(max(all & 255, all >> 8 & 255), max(all >> 16 & 255, all >> 24));
#pragma unroll
    for (int first = 0; first < 4; first += AT_ONCE) {
      uint4 codes[AT_ONCE];
      uint2 tables[AT_ONCE];
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        const u32 group = first_group ^ (first + n), under = min(top - (all >> 8 * group & 255), FARTHEST);
        codes[n] = mxfp4.codes[key][group];
        tables[n] = {warp::shfl(own_table.x, under), warp::shfl(own_table.y, under)};
      }
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        const u32 offset = SwizzleAtom<KEYS>::offset(key, 2 * first_group) ^ 32 * (first + n);
        const uint2 a = upcast(codes[n].x, tables[n]), b = upcast(codes[n].y, tables[n]);
        s.keys[stage][0].at<uint4>(offset) = {a.x, a.y, b.x, b.y};
        const uint2 c = upcast(codes[n].z, tables[n]), d = upcast(codes[n].w, tables[n]);
        s.keys[stage][0].at<uint4>(offset ^ 16) = {c.x, c.y, d.x, d.y};
      }
    }
    const float scale = __uint_as_float(max(top << 23, 1u << 22)) * 0x1p-6f;
    if (present) s.scales[stage][key] = top == 255 ? __uint_as_float(0x7fc00000u) : scale;
  }

  KS_INLINE void operator()(u32 stage) const {
#pragma unroll 1
    for (int key = warp::lane(); key < KEYS; key += 32) upcast_key(stage, key);
  }
};
