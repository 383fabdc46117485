// Stands in for src/keysieve/kernels/include/ptx_hopper.cuh. A copy lands, and an MMA reads its operands, only when it
// is waited for, so a buffer that is used too early or released too early shows. ordering.h has the rules that are
// checked.
#pragma once
#include "kernels/include/ptx.cuh"

namespace emulator {

inline unsigned bf16_bits(float value) {
  const unsigned bits = bit_cast<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

namespace ptx {

inline void mbarrier_arrive(Mbarrier* barrier) { mbarrier_arrive_expect_tx(barrier, 0); }

inline void mbarrier_invalidate(Mbarrier* barrier) { *barrier = 0; }

void named_barrier(int id, int threads);

template <int>
void setmaxnreg_dec() {}
template <int>
void setmaxnreg_inc() {}

void copy(unsigned address, const void* from, int bytes, bool live, bool by_tma = false);
void copy_bulk(unsigned to, const void* from, int bytes, Mbarrier* barrier);

template <bool = false>
void cp_async_16(unsigned to, const void* from, bool live = true) {
  copy(to, from, 16, live);
}
inline void cp_async_4(unsigned to, const void* from) { copy(to, from, 4, true); }
void cp_async_wait_all();
void cp_async_mbarrier_arrive(Mbarrier* barrier);
void cp_async_mbarrier_arrive_noinc(Mbarrier* barrier);
inline void mbarrier_expect_tx(Mbarrier* barrier, int bytes) { fields(barrier).bytes_due += bytes; }

template <bool = false>
void tma_load_bulk(unsigned to, const void* from, int bytes, Mbarrier* barrier) {
  copy_bulk(to, from, bytes, barrier);
}

// As `driver.tensor_map` encodes it.
struct alignas(64) TensorMap {
  const char* data;
  long long pages, page_stride, page_size, token_bytes, box_tokens, unused[10];
};

inline void tma_prefetch_map(const TensorMap&) {}
void copy_box(unsigned to, const TensorMap& map, int page, int token, int byte, Mbarrier* barrier);

template <bool>
void tma_load_box(unsigned to, const TensorMap& map, int page, int token, int byte, Mbarrier* barrier) {
  copy_box(to, map, page, token, byte, barrier);
}

void tma_add(int* to, unsigned from, int bytes);
void tma_add(float* to, unsigned from, int bytes);

// Blocks run one after another.
inline void wait_for_turn(const int* turn, int own) {
  if (*turn != own) emulator::fault = "a wait for a turn that no earlier block passed on";
}
inline void pass_turn(int* turn, int next) { cp_async_wait_all(), *turn = next; }
inline void tma_wait_until_read() { cp_async_wait_all(); }
inline void store_evicting_first(uint4* to, uint4 v) { *to = v; }
inline uint4 load_evicting_first(const uint4* from) { return load<true>(from); }
inline void prefetch_l2(const void*) {}

inline void claim_if(unsigned wanted, unsigned& before, unsigned* counter, unsigned amount) {
  if (wanted) before = atomicAdd(counter, amount);
}

using emulator::ordering::fence_proxy_async;
inline void wgmma_fence() {}
void wgmma_commit();

template <int STILL_RUNNING>
void wgmma_wait() {
  emulator::finish_products(STILL_RUNNING);
  __syncwarp();
}

template <int COUNT>
void pin(float (&)[COUNT]) {}
inline void pin(uint4&) {}
inline int recompute(int value) { return value; }

enum class Input { bf16, fp16, e4m3 };

// The first operand is in the registers `held`, or else at the descriptor `a`.
struct Product {
  Input input;
  float* sums;
  int count;
  const uint4* held;
  unsigned long long a, b;
  bool a_across, b_across, add;
};

void multiply(const Product& product);

template <Input INPUT, bool A_ACROSS = false, bool B_ACROSS = false, int COUNT>
void wgmma(float (&d)[COUNT], unsigned long long a, unsigned long long b, bool add) {
  multiply({INPUT, d, COUNT, nullptr, a, b, A_ACROSS, B_ACROSS, add});
}

template <Input INPUT, bool B_ACROSS = false, int COUNT>
void wgmma(float (&d)[COUNT], const uint4& a, unsigned long long b, bool add) {
  multiply({INPUT, d, COUNT, &a, 0, b, false, B_ACROSS, add});
}

uint4 load_matrices(unsigned address, bool transposed);

template <bool TRANSPOSED>
uint4 ldmatrix(unsigned address) {
  return load_matrices(address, TRANSPOSED);
}

void stmatrix(unsigned address, uint4 v);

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

unsigned to_e4m3(float low, float high);
uint2 e4m3_to_fp16(unsigned codes);
inline void cluster_sync_shared() { cluster_arrive(), cluster_wait(); }

template <class T>
T dsmem_load(const T* own, int rank) {
  if (!emulator::machine->alive[rank]) emulator::fault = "a read from a block that had exited";
  return *emulator::machine->in_block(const_cast<T*>(own), rank);
}

}  // namespace ptx
