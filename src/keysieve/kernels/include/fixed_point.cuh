// The scale of a key's int32 accumulators, in which the order of the rows that add to it changes no bit.
#pragma once
#include "kernels/include/wgmma.cuh"

constexpr u32 MOST_ROWS = KS_MOST_ROWS;  // of a pass

// Floats that are not negative order as their bits do, with NaN last.
KS_INLINE u32 abs_bits(u32 bits) { return bits & 0x7fffffff; }

// The bits of the most that one listing of a key adds to its gradient. It has up to one listing in each row, and
// `repeats` more: counting all would take an atomic for each.
struct alignas(8) Bound {
  u32 most, repeats;

  // What turns a gradient into fixed point. If e is the biased exponent of `most × listings`, the key's sum is under
  // 2^(e - 126), so 2^(156 - e) keeps it under 2^30. That has the biased exponent 283 - e, which e >= 30 keeps finite.
  KS_INLINE float inverse_scale() const {
    const u32 exponent = __float_as_uint(__uint_as_float(most) * float(MOST_ROWS + repeats)) >> 23 & 0xff;
    return __uint_as_float((283 - max(exponent, 30u)) << 23);
  }
};

// Finds the slots that one row may list more than once: those whose low bits another entry has too.
struct alignas(16) Repeats {
  static constexpr u32 WORDS = 1024;

  u32 once[WORDS], twice[WORDS];

  // By `threads` that then synchronise, as they do between `note` and `count`.
  KS_INLINE void clear(int thread, int threads) {
    for (int n = thread; n < sizeof *this / sizeof(uint4); n += threads) reinterpret_cast<uint4*>(this)[n] = {};
  }

  KS_INLINE void note(u32 slot) {
    const u32 word = slot / 32 % WORDS, bit = 1u << slot % 32;
    if (atomicOr(once + word, bit) & bit) atomicOr(twice + word, bit);
  }

  KS_INLINE void count(u32 slot, Bound* bounds) const {
    if (twice[slot / 32 % WORDS] >> slot % 32 & 1) atomicAdd(&bounds[slot].repeats, 1);
  }
};

// For an MMA's sums with keys on the M side. Leaves the bits of the int32 values in place of the floats.
template <int COUNT>
KS_INLINE void to_fixed_point(float (&acc)[COUNT], const float (&inverse_scale)[2]) {
  ptx::pin(acc);
#pragma unroll
  for (int n = 0; n < COUNT; ++n) acc[n] = __uint_as_float(__float2int_rn(acc[n] * inverse_scale[n / 2 % 2]));
  ptx::pin(acc);
}
