// Turning tiles of MXFP4 keys into e4m3 with one scale.
#pragma once
#include "kernels/include/mxfp4.cuh"
#include "kernels/sm90/token_scores/storage.cuh"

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
    const u32 top = largest_exponent(all);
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
    if (present) s.scales[stage][key] = upcast_scale(top);
  }

  KS_INLINE void operator()(u32 stage) const {
#pragma unroll 1
    for (int key = warp::lane(); key < KEYS; key += 32) upcast_key(stage, key);
  }
};
