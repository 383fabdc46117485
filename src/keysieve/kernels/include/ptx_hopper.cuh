// Named wrappers for the PTX of Hopper's pipelines: asynchronous copies, warpgroup MMA and cluster memory.
// The tests have their own version of this file, as they have of ptx.cuh.
#pragma once
#include "kernels/include/ptx_ampere.cuh"

namespace ptx {

// ---- Barriers ----

KS_PTX void mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

KS_PTX void mbarrier_invalidate(Mbarrier* barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Moves registers between warpgroups. All four warps of each must call it.
template <int COUNT>
KS_PTX void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
KS_PTX void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Copies from global to shared memory ----

// Keeps `barrier` from opening until this thread's copies so far have landed. It does not count as an arrival.
KS_PTX void cp_async_mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The same, as one of the arrivals that `barrier` was initialised to expect.
KS_PTX void cp_async_mbarrier_arrive_noinc(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Makes `barrier` wait for more bytes of bulk copies. It does not count as an arrival.
KS_PTX void mbarrier_expect_tx(Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Copies by TMA, and credits the bytes to `barrier`. The addresses and `bytes` are multiples of 16.
template <bool READ_ONCE = false>
KS_PTX void tma_load_bulk(unsigned to, const void* from, int bytes, Mbarrier* barrier) {
  if constexpr (READ_ONCE) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(evict_first())
        : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
  }
}

// What `driver.tensor_map` encodes.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

KS_PTX void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// As `tma_load_bulk`, for the map's box from a byte of a token, into an atom. A page that the map lacks reads as zeros.
template <bool READ_ONCE>
KS_PTX void tma_load_box(unsigned to, const TensorMap& map, int page, int token, int byte, Mbarrier* barrier) {
#define KS_TMA_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
  if constexpr (READ_ONCE) {
    asm volatile(KS_TMA_BOX ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map), "r"(byte),
                 "r"(token), "r"(page), "r"(shared_address(barrier)), "l"(evict_first())
                 : "memory");
  } else {
    asm volatile(KS_TMA_BOX " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(byte), "r"(token), "r"(page),
                 "r"(shared_address(barrier))
                 : "memory");
  }
}

// ---- Writes to global memory ----

// Adds integers in shared memory to global ones, atomically, by TMA. The addresses and `bytes` are multiples of 16.
KS_PTX void tma_add(int* to, unsigned from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(
          to),
      "r"(from), "r"(bytes)
      : "memory");
}

KS_PTX void tma_add(float* to, unsigned from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(
          to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Orders the additions of several CTAs. One waits until a global counter has its value, and then sets the next one's.
KS_PTX void wait_for_turn(const int* turn, int own) {
  int now;
  do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(turn) : "memory");
  while (now != own);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

KS_PTX void pass_turn(int* turn, int next) {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global; st.release.gpu.global.s32 [%0], %1;" ::"l"(turn),
               "r"(next)
               : "memory");
}

// Waits until this thread's additions have left shared memory.
KS_PTX void tma_wait_until_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// For data that nothing reads soon, so that it displaces nothing else from L2.
KS_PTX void store_evicting_first(uint4* to, uint4 v) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w), "l"(evict_first())
               : "memory");
}

KS_PTX uint4 load_evicting_first(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from), "l"(evict_first()));
  return v;
}

KS_PTX void prefetch_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// If `wanted`, adds to a global counter and returns its old value in `before`. Nothing waits until that is used.
KS_PTX void claim_if(unsigned wanted, unsigned& before, unsigned* counter, unsigned amount) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p atom.relaxed.gpu.global.add.u32 %0, [%2], %3; }"
               : "+r"(before)
               : "r"(wanted), "l"(counter), "r"(amount));
}

// ---- Warpgroup MMA, WGMMA ----

// Must lie between an ordinary access to shared memory and a later one by WGMMA or TMA, unless both only read. It waits
// for all of this thread's memory operations, so a thread that has global ones in flight should leave it to another.
KS_PTX void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

KS_PTX void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KS_PTX void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
KS_PTX void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving arithmetic on `sums` across this point.
template <int COUNT>
KS_PTX void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

KS_PTX void pin(uint4& v) { asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)::"memory"); }

// The reverse of `ldmatrix<false>`.
KS_PTX void stmatrix(unsigned address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// clang-format off
#define KS_NAMES_4 "%0,%1,%2,%3"
#define KS_NAMES_8 KS_NAMES_4 ",%4,%5,%6,%7"
#define KS_TEN(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define KS_NAMES_16 KS_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define KS_NAMES_32 KS_NAMES_16 ",%16,%17,%18,%19" KS_TEN(2) ",%30,%31"
#define KS_NAMES_64 KS_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39" KS_TEN(4) KS_TEN(5) ",%60,%61,%62,%63"
#define KS_NAMES_128 KS_NAMES_64 ",%64,%65,%66,%67,%68,%69" KS_TEN(7) KS_TEN(8) KS_TEN(9) KS_TEN(10) KS_TEN(11) \
                     ",%120,%121,%122,%123,%124,%125,%126,%127"
#define KS_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define KS_SUMS_8(i) KS_SUMS_4(i), KS_SUMS_4(i + 4)
#define KS_SUMS_16(i) KS_SUMS_8(i), KS_SUMS_8(i + 8)
#define KS_SUMS_32(i) KS_SUMS_16(i), KS_SUMS_16(i + 16)
#define KS_SUMS_64(i) KS_SUMS_32(i), KS_SUMS_32(i + 32)
#define KS_SUMS_128(i) KS_SUMS_64(i), KS_SUMS_64(i + 64)
#define KS_WGMMA(COUNT, SHAPE, AB, ADD, REST)                                                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64" SHAPE " {"          \
               KS_NAMES_##COUNT "}, " AB ", p, 1, 1" REST "; }"                                                  \
               : KS_SUMS_##COUNT(0) : "l"(a), "l"(b), "r"(int(add)), "n"(int(A_ACROSS)), "n"(int(B_ACROSS)))
#define KS_MMA(COUNT, N, AB, ADD, ACROSS)                                                                        \
  template <Input INPUT, bool A_ACROSS = false, bool B_ACROSS = false>                                           \
  KS_PTX void wgmma(float (&d)[COUNT], unsigned long long a, unsigned long long b, bool add) {                     \
    if constexpr (INPUT == Input::bf16) KS_WGMMA(COUNT, N "k16.f32.bf16.bf16", AB, ADD, ACROSS);                 \
    if constexpr (INPUT == Input::fp16) KS_WGMMA(COUNT, N "k16.f32.f16.f16", AB, ADD, ACROSS);                   \
    if constexpr (INPUT == Input::e4m3) KS_WGMMA(COUNT, N "k32.f32.e4m3.e4m3", AB, ADD, "");                     \
  }

// d [64, 2 COUNT] = a [64, 32 bytes] × b [2 COUNT, 32 bytes]ᵀ, plus d if `add`. `a` and `b` describe shared memory,
// where the summed axis runs along the rows, or for a 16-bit operand that is ACROSS, across them.
// d[4 j + 2 r + e] of lane 4 g + t of warp w is row 16 w + 8 r + g, column 8 j + 2 t + e.
KS_MMA(4, "n8", "%4, %5", "%6", ", %7, %8")
KS_MMA(8, "n16", "%8, %9", "%10", ", %11, %12")
KS_MMA(16, "n32", "%16, %17", "%18", ", %19, %20")
KS_MMA(32, "n64", "%32, %33", "%34", ", %35, %36")
KS_MMA(64, "n128", "%64, %65", "%66", ", %67, %68")
KS_MMA(128, "n256", "%128, %129", "%130", ", %131, %132")

#define KS_WGMMA_HELD(COUNT, SHAPE, AB, ADD, REST)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64" SHAPE " {"          \
               KS_NAMES_##COUNT "}, " AB ", p, 1, 1" REST "; }"                                                  \
               : KS_SUMS_##COUNT(0)                                                                              \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(add)), "n"(int(B_ACROSS)))
#define KS_MMA_HELD(COUNT, N, AB, ADD, ACROSS)                                                                   \
  template <Input INPUT, bool B_ACROSS = false>                                                                  \
  KS_PTX void wgmma(float (&d)[COUNT], const uint4& a, unsigned long long b, bool add) {                           \
    if constexpr (INPUT == Input::bf16) KS_WGMMA_HELD(COUNT, N "k16.f32.bf16.bf16", AB, ADD, ACROSS);            \
    if constexpr (INPUT == Input::fp16) KS_WGMMA_HELD(COUNT, N "k16.f32.f16.f16", AB, ADD, ACROSS);              \
    if constexpr (INPUT == Input::e4m3) KS_WGMMA_HELD(COUNT, N "k32.f32.e4m3.e4m3", AB, ADD, "");                \
  }

// The same with `a` in registers as for `mma`, which must keep their values until the MMA has been waited for.
KS_MMA_HELD(4, "n8", "{%4, %5, %6, %7}, %8", "%9", ", %10")
KS_MMA_HELD(8, "n16", "{%8, %9, %10, %11}, %12", "%13", ", %14")
KS_MMA_HELD(16, "n32", "{%16, %17, %18, %19}, %20", "%21", ", %22")
KS_MMA_HELD(32, "n64", "{%32, %33, %34, %35}, %36", "%37", ", %38")
KS_MMA_HELD(64, "n128", "{%64, %65, %66, %67}, %68", "%69", ", %70")
// clang-format on

// ---- Arithmetic ----

// Two codes, to nearest and saturating. `low` takes the low byte.
KS_PTX unsigned to_e4m3(float low, float high) {
  unsigned short codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

// Four codes to two pairs, exactly.
KS_PTX uint2 e4m3_to_fp16(unsigned codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

// ---- Distributed shared memory, DSMEM: reading the other CTAs of a cluster ----

// A barrier among a cluster's living threads, after which they see what the others wrote to shared memory.
// The restricted fences spare the wait for global memory that a plain release has.
KS_PTX void cluster_sync_shared() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive(), cluster_wait();
#else
  cluster_sync();
#endif
}

template <class T>
KS_PTX T dsmem_load(const T* own, int rank) {
  return *static_cast<const T*>(__cluster_map_shared_rank(own, rank));
}

}  // namespace ptx
