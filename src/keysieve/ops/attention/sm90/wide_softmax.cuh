// The softmax of 64 heads, by one warpgroup. A thread has a quarter of a tile's keys, for two heads.
#pragma once
#include "ops/attention/sm90/config.cuh"

struct WideSoftmax {
  using Logits = float[KEYS / 2];

  float tops[2] = {minus_infinity(), minus_infinity()}, totals[2] = {};

  // Turns products into weights, and leaves what the earlier sums must be multiplied by. For each of the two heads,
  // `live` has a bit for each key.
  KS_INLINE void weigh(const Fragment& at, Logits& logits, const u64 (&live)[2], float scale, float (&decays)[2]) {
#pragma unroll
    for (float& logit : logits) logit *= scale;
    if (~(live[0] & live[1])) {
      const u64 mine[] = {live[0] >> 2 * at.quad_lane, live[1] >> 2 * at.quad_lane};
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        logits[i] = mine[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1 ? logits[i] : minus_infinity();
    }
    float tile_tops[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = minus_infinity();
#pragma unroll
      for (int j = 0; j < 8; ++j) top = fmaxf(top, fmaxf(logits[4 * j + 2 * half], logits[4 * j + 2 * half + 1]));
      top = fmaxf(top, across_lanes(top, 1));
      tile_tops[half] = fmaxf(top, across_lanes(top, 2));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Rescale by(tops[half], tile_tops[half]);
      decays[half] = by.decay, totals[half] *= by.decay;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float &a = logits[4 * j + 2 * half], &b = logits[4 * j + 2 * half + 1];
        a = ptx::exp2(a - by.anchor), b = ptx::exp2(b - by.anchor), totals[half] += a + b;
      }
    }
  }

  static KS_INLINE void store(const Logits& weights, Panel<LINES>& to) {
    const u32 thread = ptx::afresh(threadIdx.x),
              first = Panel<LINES>::offset(thread / 32 % 4 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const auto pair = [&](int n) {
        return ptx::pack<INPUT>(weights[8 * step + 2 * n], weights[8 * step + 2 * n + 1]);
      };
      ptx::stmatrix(to.address() + (first ^ 32 * step), {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  KS_INLINE float total(int half) const {
    const float two = totals[half] + across_lanes(totals[half], 1);
    return two + across_lanes(two, 2);
  }
};

// A warpgroup's half of the dims of the weighted sums.
struct WideSums {
  static constexpr int DIMS = VALUE_DIM / 2;

  float values[DIMS / 2] = {};

  // Starts the MMAs that add a tile.
  KS_INLINE void add(float2 decays, Operand weights, Operand keys, bool to_earlier = true) {
    if (to_earlier && warp::vote(decays.x != 1.0f || decays.y != 1.0f)) {
#pragma unroll
      for (int i = 0; i < DIMS / 2; ++i) values[i] *= i / 2 % 2 ? decays.y : decays.x;
    }
    ptx::pin(values);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      ptx::wgmma<INPUT, false, true>(values, weights + step * 32, keys + step * 16 * 128, to_earlier || step);
    ptx::wgmma_commit();
  }

  KS_INLINE void wait() { ptx::wgmma_wait<0>(), ptx::pin(values); }
};
