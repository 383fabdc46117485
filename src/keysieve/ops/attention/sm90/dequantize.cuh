// Gathering packed keys for a wide block, whose tiles hold them as bf16.
#pragma once
#include "ops/attention/sm90/gather.cuh"

// Eight codes, times their scale.
KS_INLINE uint4 dequantize(u32 low, u32 high, float scale) {
  const auto scaled = [scale](u32 halves) {
    return ptx::pack<INPUT>(ptx::half_to_float(halves) * scale, ptx::half_to_float(halves >> 16) * scale);
  };
  const uint2 a = ptx::e4m3_to_fp16(low), b = ptx::e4m3_to_fp16(high);
  return {scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
}

// A lane's part of a packed latent: 16 codes of every 128, their scales, and a chunk of the tail. A dead key is zeros.
struct Packed {
  static constexpr int RUNS = (QUANTIZED + 127) / 128;

  uint4 codes[RUNS ? RUNS : 1] = {}, tail = {}, scales = {};

  Packed() = default;

  KS_INLINE Packed(const Gatherer& g, Key found, int round) {
    const char* record = g.of_round(found.first, round);
    const char* scales_at = EXPONENT_SCALES || ONE_SCALE ? g.of_round(found.second, round) : record + QUANTIZED;
    if (!record) return;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (has(g, run)) codes[run] = ptx::load<false>(reinterpret_cast<const uint4*>(record + 128 * run) + g.chunk);
    }
    if constexpr (ONE_SCALE) {
      scales.x = u64(scales_at);
    } else if constexpr (EXPONENT_SCALES) {
      const uint2 exponents = ptx::load<false>(reinterpret_cast<const uint2*>(scales_at));
      scales.x = exponents.x, scales.y = exponents.y;
    } else {
      scales = ptx::load<false>(reinterpret_cast<const uint4*>(scales_at));
    }
    if (TAIL_BYTES) tail = ptx::load<false>(reinterpret_cast<const uint4*>(record + TAIL_AT) + g.chunk);
  }

  static KS_INLINE bool has(const Gatherer& g, int run) {
    return 128 * (run + 1) <= QUANTIZED || 128 * run + 16 * g.chunk < QUANTIZED;
  }

  KS_INLINE float scale(const Gatherer& g, int run) const {
    static_assert(!QUANTIZED || ONE_SCALE || (RUNS == 4 && QUANTIZED == SCALE_GROUPS * (EXPONENT_SCALES ? 64 : 128)));
    if (!EXPONENT_SCALES) return scale_from(scales, ONE_SCALE ? 0 : run);
    return scale_from({scales.x >> g.chunk / 4 * 8, scales.y >> g.chunk / 4 * 8}, 2 * run);
  }

  // 16 codes make two chunks. The lanes of the odd panel write theirs in the other order, to use the other banks.
  KS_INLINE void store(const Gatherer& g, Tile& tile, int round) const {
    const int odd = g.chunk / 4, offset = Panel<KEYS>::offset(g.row(round), g.chunk % 4 * 2 + odd);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const uint4 v = codes[run];
      const uint4 first = dequantize(odd ? v.z : v.x, odd ? v.w : v.y, scale(g, run));
      const uint4 second = dequantize(odd ? v.x : v.z, odd ? v.y : v.w, scale(g, run));
      Panel<KEYS>& panel = tile.panels[2 * run + odd];
      if (has(g, run)) panel.at<uint4>(offset) = first, panel.at<uint4>(offset ^ 16) = second;
    }
    if constexpr (TAIL_BYTES > 0) tile.panels[PANELS - 1].at<uint4>(Panel<KEYS>::offset(g.row(round), g.chunk)) = tail;
  }

  static KS_INLINE void prefetch(Key found) {
    if (!found.first) return;
#pragma unroll
    for (int at = 0; at < STORED_BYTES; at += 256)
      ptx::prefetch_line(found.first + min(at + warp::lane() / WARP_KEYS * 128, STORED_BYTES - 1));
    if (EXPONENT_SCALES && warp::lane() < WARP_KEYS) ptx::prefetch_line(found.second);
  }
};

// Packed keys pass through registers, which hold two rounds. L2 takes the longer wait for the tiles after those.
KS_INLINE void dequantize_tiles(const Gatherer& g) {
  Shared& s = shared();
  Key now = g.find(0), next = g.find(1);
  Packed held[2] = {{g, now, 0}, {g, now, 1}};
  Packed::prefetch(now), Packed::prefetch(next);
  const int tiles = g.finder.count_tiles();
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    s.ring.wait_until_empty(tile);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      held[round % 2].store(g, s.tiles[s.ring.stage(tile)], round);
      if (round == ROUNDS - 1) g.hand_over(tile, now);
      held[round % 2] = Packed(g, round + 2 < ROUNDS ? now : next, (round + 2) % ROUNDS);
    }
    now = next, next = g.find(tile + 2);
    Packed::prefetch(next);
  }
}
