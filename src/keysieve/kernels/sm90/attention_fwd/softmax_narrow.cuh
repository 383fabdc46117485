// The online softmax of up to 32 heads, by one warpgroup. The keys take WGMMA's M side, so heads are padded only to a
// multiple of 8: Sᵀ [keys, heads] = K Qᵀ, and Oᵀ [dims, heads] += Vᵀ Pᵀ.
#pragma once
#include "kernels/sm90/attention_fwd/storage.cuh"

// A thread has a pair of keys, or of dims, for each of THREAD_HEADS heads.
struct NarrowSoftmax {
  static constexpr int THREAD_HEADS = TILE_M / 4;
  using Pairs = float[2 * THREAD_HEADS];

  const Fragment at;
  Pairs acc[VALUE_ATOMS] = {};
  float maxes[THREAD_HEADS], row_sums[THREAD_HEADS] = {};

  KS_INLINE NarrowSoftmax() {
#pragma unroll
    for (float& row_max : maxes) row_max = minus_infinity();
  }

  KS_INLINE int head(int n) const { return n / 2 * 8 + 2 * at.quad_lane + n % 2; }
  static KS_INLINE int entry(int n, int half) { return n / 2 * 4 + 2 * half + n % 2; }

  // Replaces each head's value by `combine` over the whole warpgroup. A barrier must separate two calls.
  template <class Combine>
  KS_INLINE void reduce(float (&values)[THREAD_HEADS], Combine combine) const {
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) {
#pragma unroll
      for (float& value : values) value = combine(value, shfl_xor(value, mask));
    }
#pragma unroll
    for (int n = 0; n < THREAD_HEADS; ++n) {
      if (warp::lane() < 4) smem().exchange[head(n)][at.warp] = values[n];
    }
    consumer_sync();
#pragma unroll
    for (int n = 0; n < THREAD_HEADS; ++n) {
      const float4 v = *reinterpret_cast<const float4*>(smem().exchange[head(n)]);
      values[n] = combine(combine(v.x, v.y), combine(v.z, v.w));
    }
  }

  // Turns base-2 S into a P of at most 2^-lift, for each of the pair's keys, and rescales O to match.
  // A large logit rounds its lift away, so the lift comes off again only after the maximum has.
  KS_INLINE void update(Pairs& logits, float2 lifts = {}) {
    float tile_maxes[THREAD_HEADS];
#pragma unroll
    for (int n = 0; n < THREAD_HEADS; ++n) {
      float &a = logits[entry(n, 0)], &b = logits[entry(n, 1)];
      if (RECORDS) a += lifts.x, b += lifts.y;
      tile_maxes[n] = fmaxf(a, b);
    }
    reduce(tile_maxes, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int n = 0; n < THREAD_HEADS; ++n) {
      const Rescale by(maxes[n], tile_maxes[n]);
      float &a = logits[entry(n, 0)], &b = logits[entry(n, 1)];
      a = ptx::exp2(a - by.safe_max - lifts.x), b = ptx::exp2(b - by.safe_max - lifts.y);
      row_sums[n] = fmaf(row_sums[n], by.alpha, a + b);
#pragma unroll
      for (auto& atom : acc) atom[entry(n, 0)] *= by.alpha, atom[entry(n, 1)] *= by.alpha;
    }
  }

  KS_INLINE void pin_acc() {
#pragma unroll
    for (auto& atom : acc) ptx::pin(atom);
  }

  // `dim_of(atom, half)` says which of the atom's dims an entry is. Totals are brought into [1, 2), exactly.
  template <class DimOf>
  KS_INLINE void write_partial(DimOf dim_of) {
    reduce(row_sums, [](float a, float b) { return a + b; });  // after its barrier, no warp reads the tiles any more
    Partial& partial = smem().partial;
#pragma unroll
    for (int n = 0; n < THREAD_HEADS; ++n) {
      const int exponent = QUANTIZED ? min(exponent_of(row_sums[n]), 126) : 0;
      const float gain = power_of_two(-exponent);
      if (at.row == 0) partial.states[head(n)] = {maxes[n] + exponent, row_sums[n] * gain};
#pragma unroll
      for (int i = 0; i < 2 * VALUE_ATOMS; ++i)
        partial.acc[head(n)][i / 2 * 64 + dim_of(i / 2, i % 2)] = acc[i / 2][entry(n, i % 2)] * gain;
    }
  }
};
