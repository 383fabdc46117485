// The warps that turn tiles of MXFP4 keys into e4m3 with one scale, as `to_e4m3` in formats/mxfp4_index.py does.
#pragma once
#include "ops/token_scores/sm90/work.cuh"

// For a group whose exponent is n under its key's largest, the e4m3 codes of e2m1's eight magnitudes.
__device__ const uint2 magnitudes[] = {KS_MAGNITUDES};
constexpr u32 FARTHEST = sizeof magnitudes / sizeof(uint2) - 1;

// Eight codes. Each one's low three bits pick a byte of `table`, and its sign is the top bit of a byte of `codes`, or
// for an even one of `codes << 4`.
KS_INLINE uint2 widen(u32 codes, uint2 table) {
  const auto four = [&](u32 picks, u32 signs) {
    return __byte_perm(table.x, table.y, picks & 0x7777) | (__byte_perm(codes << 4, codes, signs) & 0x80808080u);
  };
  return {four(codes, 0x5140), four(codes >> 16, 0x7362)};
}

// Four lanes take a key, a group each.
KS_INLINE void widen_tile(u32 stage) {
  Shared& s = shared();
  const Narrow& narrow = s.narrow(stage);
  const int group = warp::lane() % 4;
#pragma unroll(COLUMNS > 128 ? 2 : 4)
  for (int first = 0; first < KEYS; first += 8) {
    const int key = first + warp::lane() / 4;
    const uint4 codes = narrow.codes[key][group];
    const u32 all = narrow.exponents[key];
    const u32 top = max(max(all & 255, all >> 8 & 255), max(all >> 16 & 255, all >> 24));
    const uint2 table = magnitudes[min(top - (all >> 8 * group & 255), FARTHEST)];
    const uint2 a = widen(codes.x, table), b = widen(codes.y, table), c = widen(codes.z, table),
                d = widen(codes.w, table);
    const u32 offset = Panel<KEYS>::offset(key, 2 * group);
    s.keys[stage][0].at<uint4>(offset) = {a.x, a.y, b.x, b.y};
    s.keys[stage][0].at<uint4>(offset ^ 16) = {c.x, c.y, d.x, d.y};
    if (group == 0 && __float_as_uint(s.scales[stage][key]) != NO_KEY) {
      const float scale = __uint_as_float(max(top << 23, 1u << 22)) * 0x1p-6f;
      s.scales[stage][key] = top == 255 ? __uint_as_float(0x7fc00000u) : scale;
    }
  }
}

template <class Items>
KS_INLINE void widen_tiles(const Params& p, Items work, u32 widener) {
  Shared& s = shared();
  u32 turn = work.first_turn;
#pragma unroll 1
  for (Item item; work.next(p, item);) {
#pragma unroll 1
    for (int tile = item.begin; tile < item.end; ++tile, ++turn) {
      if (turn % WIDENERS != widener) continue;
      ptx::mbarrier_wait(s.landed + s.ring.stage(turn), s.ring.parity(turn));
      widen_tile(s.ring.stage(turn));
      ptx::fence_proxy_async();
      s.ring.mark_full(turn);
    }
  }
}
