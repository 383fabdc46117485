// The total order on (score, position), and the histogram bins that approximate it.
#pragma once
#include "kernels/topk/config.cuh"

// A larger key is a better entry. No two entries of a row share a key.
using Key = u64;

KS_INLINE float without_nan(float score) { return fmaxf(score, minus_infinity()); }

// An unsigned integer that sorts as the score does, with NaN as -inf and -0.0 as 0.0.
KS_INLINE u32 sortable(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(without_nan(score), 0.0f));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

KS_INLINE float from_sortable(u32 code) { return __uint_as_float(code ^ (u32(int(~code) >> 31) | 0x80000000u)); }

KS_INLINE Key key_of(float score, int position) { return Key(sortable(score)) << 32 | u32(~position); }
KS_INLINE int position_of(Key key) { return int(~u32(key)); }

// A place in the order: higher scores pass it, and so do equal ones up to position `last`.
struct Cutoff {
  float score;
  int last;

  static KS_INLINE Cutoff at(Key key) { return {from_sortable(u32(key >> 32)), position_of(key)}; }

  // `value` must not be NaN.
  KS_INLINE bool passes(float value, int position) const {
    return (value > score) | ((value == score) & (position <= last));
  }
};

// COUNT equal bins from `high` (bin 0) down to `low`; the end bins take whatever lies outside.
// A better score never gets a later bin, whatever the range: a poor range costs time, not exactness.
template <int COUNT>
struct Bins {
  float low, range, scale, offset;

  KS_INLINE Bins(float low_, float high) : low(low_), range(high - low_) {
    scale = __fdividef(1.0f, range);
    offset = -low * scale;
    if (!(scale > 0.0f && scale < 3e38f && fabsf(offset) < 3e38f)) low = offset = 0.0f, range = scale = 1.0f;
  }

  KS_INLINE u32 of(float score) const {
    constexpr float LAST = (COUNT - 1) * 0x1p-149f;                // a subnormal's bits count steps of 2^-149
    const float height = __saturatef(fmaf(score, scale, offset));  // NaN saturates to 0, like -inf
    return __float_as_uint(fmaf(height, -LAST, LAST));
  }

  // Roughly the score at a fractional bin index.
  KS_INLINE float score_at(float bin) const { return fmaf(1.0f - bin * (1.0f / (COUNT - 1)), range, low); }
};

// The least and greatest finite scores seen.
struct Extent {
  float low = __uint_as_float(0x7f800000u);
  float high = minus_infinity();

  KS_INLINE void add(float score) {
    const float finite = fmaf(score, 0.0f, score);  // an infinity becomes NaN, which min and max skip
    low = fminf(low, finite);
    high = fmaxf(high, finite);
  }
};
