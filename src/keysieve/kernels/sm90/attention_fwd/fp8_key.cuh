// Packed latents to bf16, by eight lanes for each key.
#pragma once
#include "kernels/sm90/attention_fwd/config.cuh"

// Eight codes, times their scale.
KS_INLINE uint4 dequantize(u32 low, u32 high, float scale) {
  const auto scaled = [scale](u32 halves) {
    return ptx::pack<INPUT>(ptx::half_to_float(halves) * scale, ptx::half_to_float(halves >> 16) * scale);
  };
  const uint2 a = ptx::e4m3_to_fp16(low), b = ptx::e4m3_to_fp16(high);
  return {scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
}

// The part of a key that lane `chunk` of its eight has: 16 codes of every 128, their scales, and a chunk of the tail.
// A dead key is zeros.
struct Fp8Key {
  static constexpr int RUNS = (QUANTIZED + 127) / 128;
  static constexpr bool SCALES_APART = EXPONENT_SCALES || ONE_SCALE;  // so that a key's `second` is needed

  uint4 codes[RUNS ? RUNS : 1] = {}, tail = {}, scales = {};

  Fp8Key() = default;

  KS_INLINE Fp8Key(Key key, int chunk) {
    if (!key.first) return;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (has(chunk, run)) codes[run] = ptx::load<false>(reinterpret_cast<const uint4*>(key.first + 128 * run) + chunk);
    }
    if constexpr (ONE_SCALE) {
      scales.x = u64(key.second);
    } else if constexpr (EXPONENT_SCALES) {
      const uint2 exponents = ptx::load<false>(reinterpret_cast<const uint2*>(key.second));
      scales.x = exponents.x, scales.y = exponents.y;
    } else {
      scales = ptx::load<false>(reinterpret_cast<const uint4*>(key.first + QUANTIZED));
    }
    if (TAIL_BYTES) tail = ptx::load<false>(reinterpret_cast<const uint4*>(key.first + TAIL_AT) + chunk);
  }

  static KS_INLINE bool has(int chunk, int run) {
    return 128 * (run + 1) <= QUANTIZED || 128 * run + 16 * chunk < QUANTIZED;
  }

  KS_INLINE float scale(int chunk, int run) const {
    static_assert(!QUANTIZED || ONE_SCALE || (RUNS == 4 && QUANTIZED == SCALE_GROUPS * (EXPONENT_SCALES ? 64 : 128)));
    if (!EXPONENT_SCALES) return scale_from(scales, ONE_SCALE ? 0 : run);
    return scale_from({scales.x >> chunk / 4 * 8, scales.y >> chunk / 4 * 8}, 2 * run);
  }

  // Calls `store(atom, chunk within it, values)`. 16 codes make two chunks. The lanes of the odd atom give theirs in
  // the other order, to use the other banks.
  template <class Store>
  KS_INLINE void each_chunk(int chunk, Store store) const {
    const int odd = chunk / 4, within = chunk % 4 * 2 + odd;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const uint4 v = codes[run];
      const uint4 first = dequantize(odd ? v.z : v.x, odd ? v.w : v.y, scale(chunk, run));
      const uint4 second = dequantize(odd ? v.x : v.z, odd ? v.y : v.w, scale(chunk, run));
      if (has(chunk, run)) store(2 * run + odd, within, first), store(2 * run + odd, within ^ 1, second);
    }
    if constexpr (TAIL_BYTES > 0) store(KEY_ATOMS - 1, chunk, tail);
  }
};
