// Stands in for src/keysieve/kernels/include/ptx_hopper.cuh. A copy lands, and an MMA reads its operands, only when it
// is waited for, so a buffer that is used too early or released too early shows. ordering.h has the rules that are
// checked.
#pragma once
#include "kernels/include/ptx_ampere.cuh"

namespace ptx {

inline void mbarrier_arrive(Mbarrier* barrier) { mbarrier_arrive_expect_tx(barrier, 0); }

inline void mbarrier_invalidate(Mbarrier* barrier) { *barrier = 0; }

template <int>
void setmaxnreg_dec() {}
template <int>
void setmaxnreg_inc() {}

void copy_bulk(unsigned to, const void* from, int bytes, Mbarrier* barrier);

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

void stmatrix(unsigned address, uint4 v);

unsigned to_e4m3(float low, float high);
uint2 e4m3_to_fp16(unsigned codes);
inline void cluster_sync_shared() { cluster_arrive(), cluster_wait(); }

template <class T>
T dsmem_load(const T* own, int rank) {
  if (!emulator::machine->alive[rank]) emulator::fault = "a read from a block that had exited";
  return *emulator::machine->in_block(const_cast<T*>(own), rank);
}

}  // namespace ptx
