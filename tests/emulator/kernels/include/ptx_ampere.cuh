// Stands in for src/keysieve/kernels/include/ptx_ampere.cuh. A copy lands only when it is waited for.
#pragma once
#include "kernels/include/ptx.cuh"

namespace emulator {

inline unsigned bf16_bits(float value) {
  const unsigned bits = bit_cast<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

namespace ptx {

void named_barrier(int id, int threads);

void copy(unsigned address, const void* from, int bytes, bool live, bool by_tma = false);
template <bool = false>
void cp_async_16(unsigned to, const void* from, bool live = true) {
  copy(to, from, 16, live);
}
inline void cp_async_4(unsigned to, const void* from) { copy(to, from, 4, true); }
void cp_async_wait_all();
inline void cp_async_16_shared_by_warps(unsigned to, const void* from, bool live) { copy(to, from, 16, live); }
void cp_async_commit();
void wait_for_groups(int still_copying);

template <int STILL_COPYING>
void cp_async_wait() {
  wait_for_groups(STILL_COPYING);
}

inline int recompute(int value) { return value; }

enum class Input { bf16, fp16, e4m3 };

uint4 load_matrices(unsigned address, bool transposed);

template <bool TRANSPOSED>
uint4 ldmatrix(unsigned address) {
  return load_matrices(address, TRANSPOSED);
}

template <Input INPUT = Input::bf16>
void mma(float (&d)[4], const uint4& a, const uint2& b);

inline unsigned permute(unsigned low, unsigned high, unsigned picks) { return __byte_perm(low, high, picks); }
inline float relu(float x) { return x <= 0.0f ? 0.0f : x; }
inline float exp2(float x) { return std::exp2(x); }

template <Input INPUT>
unsigned pack(float low, float high) {
  const auto bits = [](float value) -> unsigned {
    return INPUT == Input::bf16 ? emulator::bf16_bits(value) : emulator::bit_cast<uint16_t>(_Float16(value));
  };
  return bits(low) | bits(high) << 16;
}

inline unsigned fma_fp16(unsigned a, unsigned b, unsigned sum) {
  const auto half = [&](int shift) -> unsigned {
    const auto of = [&](unsigned pair) -> double { return half_to_float(pair >> shift); };
    return emulator::bit_cast<uint16_t>(_Float16(of(a) * of(b) + of(sum)));
  };
  return half(0) | half(16) << 16;
}

unsigned fma_bf16(unsigned a, unsigned b, unsigned sum);

inline uint2 sign_extend(unsigned bytes) {
  const auto wide = [&](int byte) -> unsigned { return uint16_t(int8_t(bytes >> 8 * byte)); };
  return {wide(0) | wide(1) << 16, wide(2) | wide(3) << 16};
}

}  // namespace ptx
