// The softmax of 64 heads, by one warpgroup. A thread has a quarter of a tile's keys, for two heads.
#pragma once
#include "kernels/sm90/attention_fwd/config.cuh"

struct WideSoftmax {
  using Logits = float[KEYS / 2];

  float maxes[2] = {minus_infinity(), minus_infinity()}, row_sums[2] = {};

  // Turns Q Kᵀ into P, and leaves what O must be multiplied by. For each head, `live` has a bit for each key.
  KS_INLINE void update(const Fragment& at, Logits& logits, const u64 (&live)[2], float scale, float (&alphas)[2]) {
#pragma unroll
    for (float& logit : logits) logit *= scale;
    if (~(live[0] & live[1])) {
      const u64 mine[] = {live[0] >> 2 * at.quad_lane, live[1] >> 2 * at.quad_lane};
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        logits[i] = mine[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1 ? logits[i] : minus_infinity();
    }
    float tile_maxes[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row_max = minus_infinity();
#pragma unroll
      for (int j = 0; j < 8; ++j)
        row_max = fmaxf(row_max, fmaxf(logits[4 * j + 2 * half], logits[4 * j + 2 * half + 1]));
      row_max = fmaxf(row_max, shfl_xor(row_max, 1));
      tile_maxes[half] = fmaxf(row_max, shfl_xor(row_max, 2));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Rescale by(maxes[half], tile_maxes[half]);
      alphas[half] = by.alpha, row_sums[half] *= by.alpha;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float &a = logits[4 * j + 2 * half], &b = logits[4 * j + 2 * half + 1];
        a = ptx::exp2(a - by.safe_max), b = ptx::exp2(b - by.safe_max), row_sums[half] += a + b;
      }
    }
  }

  static KS_INLINE void store(const Logits& probs, SwizzleAtom<TILE_M>& to) {
    const u32 thread = ptx::recompute(threadIdx.x),
              first = SwizzleAtom<TILE_M>::offset(thread / 32 % 4 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const auto pair = [&](int n) { return ptx::pack<INPUT>(probs[8 * step + 2 * n], probs[8 * step + 2 * n + 1]); };
      ptx::stmatrix(to.address() + (first ^ 32 * step), {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  KS_INLINE float row_sum(int half) const {
    const float two = row_sums[half] + shfl_xor(row_sums[half], 1);
    return two + shfl_xor(two, 2);
  }
};

// A warpgroup's half of the dims of O.
struct WideAccumulator {
  static constexpr int DIMS = VALUE_DIM / 2;

  float values[DIMS / 2] = {};

  // Starts the MMAs that add a tile.
  KS_INLINE void add(float2 alphas, SmemDescriptor probs, SmemDescriptor keys, bool to_earlier = true) {
    if (to_earlier && warp::ballot(alphas.x != 1.0f || alphas.y != 1.0f)) {
#pragma unroll
      for (int i = 0; i < DIMS / 2; ++i) values[i] *= i / 2 % 2 ? alphas.y : alphas.x;
    }
    ptx::pin(values);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      ptx::wgmma<INPUT, false, true>(values, probs + step * 32, keys + step * 16 * 128, to_earlier || step);
    ptx::wgmma_commit();
  }

  KS_INLINE void wait() { ptx::wgmma_wait<0>(), ptx::pin(values); }
};
