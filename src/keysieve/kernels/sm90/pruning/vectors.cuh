// Arithmetic on vectors of e4m3 codes, or of bf16 values.
#pragma once
#include "kernels/include/wgmma.cuh"

constexpr float SAFE_SIZE = 0x1p30f;  // of bf16 vectors, whose products then stay far from fp32's limits

KS_INLINE float bf16_at(u32 pair, int half) { return half ? high_of(pair) : low_of(pair); }

template <ptx::Input>
struct Squares;

// An upper bound on the sum of the squares of up to 128 codes. Shifted into fp16, a code is 2⁻⁸ of its value, so no sum
// overflows. Each has at most 16 terms, and the constants make up for their rounding and underflow.
template <>
struct Squares<ptx::Input::e4m3> {
  u32 sums[4] = {};

  KS_INLINE void add(uint4 codes) {
    const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const u32 pair = (n % 2 ? words[n / 2] >> 1 : words[n / 2] << 7) & 0x3f803f80;
      sums[n / 2] = ptx::fma_fp16(pair, pair, sums[n / 2]);
    }
  }

  KS_INLINE float total() const {
    float sum = 0x1p-18f;
#pragma unroll
    for (u32 pair : sums) sum += ptx::half_to_float(pair) + ptx::half_to_float(pair >> 16);
    return 1.01f * 0x1p16f * sum;
  }
};

// The same for bf16, and at least SAFE_SIZE⁻². A word read as fp32 is no smaller than its high half.
template <>
struct Squares<ptx::Input::bf16> {
  float sums[2] = {1.0f / (SAFE_SIZE * SAFE_SIZE), 0.0f};

  KS_INLINE void add(uint4 values) {
    const u32 words[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float value = __uint_as_float(n % 2 ? words[n / 2] : words[n / 2] << 16);
      sums[n % 2] = fmaf(value, value, sums[n % 2]);
    }
  }

  KS_INLINE float total() const { return 1.001f * (sums[0] + sums[1]); }
};

// Of a positive normal number, within 2⁻²¹.
KS_INLINE float root(float x) { return x * rsqrtf(x); }

// Eight vectors of 128 dims in fp16. Each quad has one, and each of its lanes the 32 dims that one of the scorer's FP8
// MMAs sums. That is a valid operand of a warp's MMA, to which the order of the dims is nothing.
struct Octet {
  uint2 pairs[8] = {};
  float squares = 0.0f;  // a bound on those of this lane's dims, and at least 1 / 4
  float unit = 1.0f;     // of the values here

  static KS_INLINE Octet of_codes(const void* vector) {
    Octet own;
    Squares<ptx::Input::e4m3> squares;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 codes = static_cast<const uint4*>(vector)[2 * (warp::lane() % 4) + half];
      const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
      squares.add(codes);
#pragma unroll
      for (int n = 0; n < 4; ++n) own.pairs[4 * half + n] = ptx::e4m3_to_fp16(words[n]);
    }
    own.squares = squares.total();
    return own;
  }

  // The unit is a power of two that puts the largest value in [128, 256), or NaN if that is beyond SAFE_SIZE.
  static KS_INLINE Octet of_bf16(const void* vector) {
    float values[32], largest = 1.0f / SAFE_SIZE, squares = 0.25f;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 v = static_cast<const uint4*>(vector)[4 * (warp::lane() % 4) + part];
      const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int n = 0; n < 8; ++n)
        values[8 * part + n] = bf16_at(words[n / 2], n % 2), largest = fmaxf(largest, fabsf(values[8 * part + n]));
    }
    largest = fmaxf(largest, shfl_xor(largest, 1)), largest = fmaxf(largest, shfl_xor(largest, 2));
    const u32 unit_bits = (__float_as_uint(largest) & 0x7f800000) - (7 << 23);
    Octet own;
#pragma unroll
    for (float& value : values)
      value *= __uint_as_float((254 << 23) - unit_bits), squares = fmaf(value, value, squares);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float* v = values + 4 * n;
      own.pairs[n] = {ptx::pack<ptx::Input::fp16>(v[0], v[1]), ptx::pack<ptx::Input::fp16>(v[2], v[3])};
    }
    own.squares = 1.001f * squares, own.unit = __uint_as_float(largest <= SAFE_SIZE ? unit_bits : ~0u);
    return own;
  }

  KS_INLINE void add(float factor, const Octet& other) {
    const u32 twice = ptx::pack<ptx::Input::fp16>(factor, factor);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      pairs[n].x = ptx::fma_fp16(twice, other.pairs[n].x, pairs[n].x);
      pairs[n].y = ptx::fma_fp16(twice, other.pairs[n].y, pairs[n].y);
    }
  }
};

// Each quad gets its vector of `a[n]` times those of `b`. `with[n][e]` is for vector 2 × quad_lane + e of those.
struct Products {
  float with[2][2];

  KS_INLINE Products(const Octet (&a)[2], const Octet& b) {
    float sums[4] = {};
#pragma unroll
    for (int n = 0; n < 8; ++n)
      ptx::mma<ptx::Input::fp16>(sums, {a[0].pairs[n].x, a[1].pairs[n].x, a[0].pairs[n].y, a[1].pairs[n].y},
                                 b.pairs[n]);
    with[0][0] = sums[0], with[0][1] = sums[1], with[1][0] = sums[2], with[1][1] = sums[3];
  }
};

// Over the lanes whose numbers differ only in the bits from FIRST on.
template <int FIRST = 1>
KS_INLINE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = FIRST; mask < 32; mask *= 2) value += shfl_xor(value, mask);
  return value;
}
