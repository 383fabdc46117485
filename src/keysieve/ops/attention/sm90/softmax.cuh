// The softmax of up to 32 heads, by one warpgroup. The keys take the MMA's 64-wide side, so no head is padding beyond a
// multiple of 8: logitsᵀ [keys, heads] = keys × queriesᵀ, and sumsᵀ [dims, heads] += valuesᵀ × weightsᵀ.
#pragma once
#include "ops/attention/sm90/block.cuh"

// A thread has a pair of keys, or of dims, for each of MINE heads.
struct NarrowSoftmax {
  static constexpr int MINE = LINES / 4;
  using Pairs = float[2 * MINE];

  const Fragment at;
  Pairs sums[VALUE_PANELS] = {};
  float tops[MINE], totals[MINE] = {};

  KS_INLINE NarrowSoftmax() {
#pragma unroll
    for (float& top : tops) top = minus_infinity();
  }

  KS_INLINE int head(int n) const { return n / 2 * 8 + 2 * at.quad_lane + n % 2; }
  static KS_INLINE int entry(int n, int half) { return n / 2 * 4 + 2 * half + n % 2; }

  // Replaces each head's value by `combine` over the whole warpgroup. A barrier must separate two calls.
  template <class Combine>
  KS_INLINE void reduce(float (&values)[MINE], Combine combine) const {
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) {
#pragma unroll
      for (float& value : values) value = combine(value, across_lanes(value, mask));
    }
#pragma unroll
    for (int n = 0; n < MINE; ++n) {
      if (warp::lane() < 4) shared().exchange[head(n)][at.warp] = values[n];
    }
    math_barrier();
#pragma unroll
    for (int n = 0; n < MINE; ++n) {
      const float4 v = *reinterpret_cast<const float4*>(shared().exchange[head(n)]);
      values[n] = combine(combine(v.x, v.y), combine(v.z, v.w));
    }
  }

  // Turns base-2 logits into weights of at most 2^-lift, for each of the pair's keys, and rescales the sums to match.
  // A large logit rounds its lift away, so the lift comes off again only after the maximum has.
  KS_INLINE void weigh(Pairs& logits, float2 lifts = {}) {
    float tile_tops[MINE];
#pragma unroll
    for (int n = 0; n < MINE; ++n) {
      float &a = logits[entry(n, 0)], &b = logits[entry(n, 1)];
      if (RECORDS) a += lifts.x, b += lifts.y;
      tile_tops[n] = fmaxf(a, b);
    }
    reduce(tile_tops, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int n = 0; n < MINE; ++n) {
      const Rescale by(tops[n], tile_tops[n]);
      float &a = logits[entry(n, 0)], &b = logits[entry(n, 1)];
      a = ptx::exp2(a - by.anchor - lifts.x), b = ptx::exp2(b - by.anchor - lifts.y);
      totals[n] = fmaf(totals[n], by.decay, a + b);
#pragma unroll
      for (auto& panel : sums) panel[entry(n, 0)] *= by.decay, panel[entry(n, 1)] *= by.decay;
    }
  }

  KS_INLINE void pin_sums() {
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
  }

  // `dim_of(panel, half)` says which of the panel's dims an entry is. Totals are brought into [1, 2), exactly.
  template <class DimOf>
  KS_INLINE void write_partial(DimOf dim_of) {
    reduce(totals, [](float a, float b) { return a + b; });  // after its barrier, no warp reads the tiles any more
    Partial& partial = shared().partial;
#pragma unroll
    for (int n = 0; n < MINE; ++n) {
      const int exponent = QUANTIZED ? min(exponent_of(totals[n]), 126) : 0;
      const float gain = power_of_two(-exponent);
      if (at.row == 0) partial.states[head(n)] = {tops[n] + exponent, totals[n] * gain};
#pragma unroll
      for (int i = 0; i < 2 * VALUE_PANELS; ++i)
        partial.sums[head(n)][i / 2 * 64 + dim_of(i / 2, i % 2)] = sums[i / 2][entry(n, i % 2)] * gain;
    }
  }
};
