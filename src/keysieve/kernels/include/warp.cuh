// Integer types and warp-wide arithmetic. All 32 lanes must call each of these together.
#pragma once
#include "kernels/include/ptx.cuh"

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define KS_INLINE __device__ __forceinline__

namespace warp {

constexpr u32 ALL = 0xffffffffu;

KS_INLINE int lane() { return threadIdx.x & 31; }
KS_INLINE int index() { return threadIdx.x >> 5; }

KS_INLINE u32 reduce_add(u32 value) { return __reduce_add_sync(ALL, value); }
KS_INLINE u32 reduce_max(u32 value) { return __reduce_max_sync(ALL, value); }
KS_INLINE u32 ballot(bool yes) { return __ballot_sync(ALL, yes); }
KS_INLINE u32 shfl(u32 value, int source) { return __shfl_sync(ALL, value, source); }

KS_INLINE u64 reduce_max(u64 value) {
  const u32 high = reduce_max(u32(value >> 32));
  return u64(high) << 32 | reduce_max(u32(value >> 32) == high ? u32(value) : 0u);
}

// The sum over this lane and those below it.
KS_INLINE u32 inclusive_scan(u32 value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) ptx::add_from_below(value, step);
  return value;
}

}  // namespace warp
