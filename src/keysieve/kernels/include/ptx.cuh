// Named wrappers for the PTX that the kernels use. Only this file, ptx_ampere.cuh and ptx_hopper.cuh hold inline
// assembly, so the tests can run the kernels on a CPU by putting their own versions of the three first.
#pragma once

namespace ptx {

template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// If `wanted`, stores one or two words at a shared address and advances it. Written as C++, each push
// would take twice the instructions.
__device__ __forceinline__ void push_if(unsigned wanted, unsigned& address, unsigned word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], %2; @p add.u32 %0, %0, 4; }"
               : "+r"(address)
               : "r"(wanted), "r"(word)
               : "memory");
}

__device__ __forceinline__ void push_if(unsigned wanted, unsigned& address, unsigned first, unsigned second) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.v2.u32 [%0], {%2, %3}; @p add.u32 %0, %0, 8; }"
               : "+r"(address)
               : "r"(wanted), "r"(first), "r"(second)
               : "memory");
}

// Adds the value of the lane `step` below, if there is one.
__device__ __forceinline__ void add_from_below(unsigned& value, int step) {
  asm volatile("{ .reg .pred p; .reg .u32 v; shfl.sync.up.b32 v|p, %0, %1, 0, -1; @p add.u32 %0, %0, v; }"
               : "+r"(value)
               : "r"(step));
}

// A value that all lanes share, unchanged, but hidden from the compiler's search for common expressions.
__device__ __forceinline__ int opaque(int value) { return __shfl_sync(0xffffffffu, value, 0); }

// Keeps a global pointer in registers, where the compiler would recompute it for each use.
template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Global loads that are issued where they are written. With EVICT_FIRST they displace nothing from the caches.
template <bool EVICT_FIRST>
__device__ __forceinline__ uint4 load(const uint4* from) {
  uint4 v;
  if constexpr (EVICT_FIRST) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
  } else {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  }
  return v;
}

template <bool EVICT_FIRST>
__device__ __forceinline__ uint2 load(const uint2* from) {
  uint2 v;
  if constexpr (EVICT_FIRST) {
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
  } else {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
  }
  return v;
}

// A load that the compiler will not repeat, so that a value that was checked is the value that is used.
__device__ __forceinline__ int load_once(const int* from) {
  int value;
  asm volatile("ld.global.s32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

// A predicated store. Given an `if`, the compiler would sink the value's own loads behind the branch.
__device__ __forceinline__ void store_if(bool wanted, int* to, int value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(int(wanted)), "l"(to),
               "r"(value));
}

__device__ __forceinline__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// ---- Programmatic dependent launch, PDL (sm_90 and later) ----

// CTAs until the kernels ahead in the stream have finished. No global memory may be touched before it.
__device__ __forceinline__ void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel's CTAs start, and run up to their own wait.
__device__ __forceinline__ void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// ---- Clusters (sm_90 and later) ----

// An mbarrier's phase completes once it has had its arrivals, and the bytes that it expects have landed.
using Mbarrier = unsigned long long;

__device__ __forceinline__ unsigned dsmem_address(const void* pointer, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ __forceinline__ void mbarrier_init(Mbarrier* barrier, int arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// One thread calls this once for each delivery; the bytes may land before or after it.
__device__ __forceinline__ void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define KS_CLUSTER_ORDER ".relaxed.cluster"
#define KS_ACQUIRE "fence.acquire.sync_restrict::shared::cluster.cluster;"
#else
#define KS_CLUSTER_ORDER ".acquire.cluster"
#define KS_ACQUIRE ""
#endif
#define KS_TRY_WAIT(ORDER)                                             \
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity" ORDER        \
               ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
               : "=r"(open)                                            \
               : "r"(shared_address(barrier)), "r"(parity)             \
               : "memory")

// `parity` is the number of phases that this mbarrier has already completed, modulo 2.
__device__ __forceinline__ void mbarrier_wait(Mbarrier* barrier, int parity) {
  for (unsigned open = 0; !open;) KS_TRY_WAIT("");
}

// The same for what other CTAs of the cluster wrote to this one's shared memory, which takes a wider scope. The
// restricted fence costs no instruction, where a plain acquire would empty L1.
__device__ __forceinline__ void mbarrier_wait_for_cluster(Mbarrier* barrier, int parity) {
  for (unsigned open = 0; !open;) KS_TRY_WAIT(KS_CLUSTER_ORDER);
  asm volatile(KS_ACQUIRE ::: "memory");
}

// Writes `value` to CTA `rank`'s copy of `slot`, and credits 8 bytes to its copy of `barrier`.
__device__ __forceinline__ void dsmem_store_async(int rank, unsigned long long* slot, unsigned long long value,
                                                  Mbarrier* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(dsmem_address(slot, rank)),
      "l"(value), "r"(dsmem_address(barrier, rank))
      : "memory");
}

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A barrier after which the cluster's threads see all that each other wrote, to global memory too.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

__device__ __forceinline__ int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

}  // namespace ptx
