// The scale of a key's int32 accumulators, in which the order of the rows that add to it changes no bit.
#pragma once
#include "kernels/include/wgmma.cuh"

constexpr u32 LEAST_COUNT = KS_LEAST_COUNT;

// The bits of the most that one listing of a key adds to its gradient, and the number of listings.
struct alignas(8) Bound {
  u32 most, count;

  // What turns a gradient into fixed point. If e is the biased exponent of `most × count`, the key's sum is under
  // 2^(e - 126), so 2^(156 - e) keeps it under 2^30. That has the biased exponent 283 - e, which e >= 30 keeps finite.
  KS_INLINE float inverse_scale() const {
    const u32 exponent = __float_as_uint(__uint_as_float(most) * float(max(count, LEAST_COUNT))) >> 23 & 0xff;
    return __uint_as_float((283 - max(exponent, 30u)) << 23);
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
