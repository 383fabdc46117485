// A row's threshold is the worst of its best samples. Where a bound pays, a tighter one shortens the lists by more than
// its failures cost, so some of those samples are struck out.
#pragma once
#include "kernels/sm90/token_scores/params.cuh"

// A warp holds them. They lie in the order of their strata, which breaks ties.
struct BestSamples {
  static constexpr int EACH = (KS_THRESHOLD_RANK + 31) / 32;

  float* const stored;
  float scores[EACH];
  int ranks[EACH] = {};  // from 0

  KS_INLINE BestSamples(const Params& p, int row) : stored(p.best_samples.row_ptr(row)) {
#pragma unroll
    for (int n = 0; n < EACH; ++n) scores[n] = score_at(min(32 * n + warp::lane(), p.threshold_rank - 1));
#pragma unroll 8
    for (int other = 0; other < p.threshold_rank; ++other) {
      const float theirs = score_at(other);
#pragma unroll
      for (int n = 0; n < EACH; ++n)
        ranks[n] += (theirs > scores[n]) | ((theirs == scores[n]) & (other < 32 * n + warp::lane()));
    }
  }

  KS_INLINE float score_at(int index) const { return fmaxf(stored[index], minus_infinity()); }

  // Of the best `count`.
  KS_INLINE float worst(int count) const {
    float found = -minus_infinity();
#pragma unroll
    for (int n = 0; n < EACH; ++n) found = ranks[n] < count ? fminf(found, scores[n]) : found;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) found = fminf(found, shfl_xor(found, mask));
    return found;
  }

  KS_INLINE void tighten(const Params& p) const {
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const int index = 32 * n + warp::lane();
      if (index < p.threshold_rank && ranks[n] >= p.tight_rank) stored[index] = -minus_infinity();
    }
  }
};
