// Named wrappers for the PTX of the pipelines that run from sm_80 on: `cp.async`, `ldmatrix` and a warp's MMA.
// The tests have their own version of this file, as they have of ptx.cuh.
#pragma once
#include "kernels/include/ptx.cuh"

#define KS_PTX __device__ __forceinline__

namespace ptx {

// A barrier among some of a CTA's warps. `__syncthreads` has id 0.
KS_PTX void named_barrier(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A lane's own value. What is derived from it is not hoisted out of a loop, where it would hold registers.
KS_PTX int recompute(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// ---- Copies from global to shared memory ----

// An L2 policy for data that is read once, so that it displaces nothing else.
KS_PTX unsigned long long evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Copies 16 bytes, or with `live` false writes zeros and reads nothing.
template <bool READ_ONCE = false>
KS_PTX void cp_async_16(unsigned to, const void* from, bool live = true) {
  if constexpr (READ_ONCE) {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }" ::"r"(
            to),
        "l"(from), "r"(int(live)), "l"(evict_first())
        : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
                 "l"(from), "r"(int(live))
                 : "memory");
  }
}

// The same through L1, for bytes that the SM's other warps read too.
KS_PTX void cp_async_16_shared_by_warps(unsigned to, const void* from, bool live) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, p; }" ::"r"(to),
               "l"(from), "r"(int(live))
               : "memory");
}

KS_PTX void cp_async_4(unsigned to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

KS_PTX void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

KS_PTX void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_COPYING>
KS_PTX void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_COPYING) : "memory");
}

// ---- MMA ----

// Four 8 × 8 matrices of 16-bit values; lane 8 m + r gives the address of row r of matrix m. Lane 4 g + t gets columns
// 2 t and 2 t + 1 of row g of each, or if TRANSPOSED those rows of column g.
template <bool TRANSPOSED>
KS_PTX uint4 ldmatrix(unsigned address) {
  uint4 v;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
  }
  return v;
}

enum class Input { bf16, fp16, e4m3 };

// One warp's MMA: d [16, 8] += a [16, 32 bytes] × b [8, 32 bytes]ᵀ. e4m3 takes sm_89. In lane 4 g + t, d[2 r + e] is
// row 8 r + g, column 2 t + e. The words of `a` hold bytes 4 t to 4 t + 3 of row g, the same of row g + 8, and then
// those 16 bytes further on. `b` is laid out as the first 8 rows of `a`.
template <Input INPUT = Input::bf16>
KS_PTX void mma(float (&d)[4], const uint4& a, const uint2& b) {
#define KS_WARP_MMA(K, TYPE)                                                          \
  asm volatile("mma.sync.aligned.m16n8" K ".row.col.f32." TYPE "." TYPE               \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (INPUT == Input::bf16) KS_WARP_MMA("k16", "bf16");
  if constexpr (INPUT == Input::fp16) KS_WARP_MMA("k16", "f16");
  if constexpr (INPUT == Input::e4m3) KS_WARP_MMA("k32", "e4m3");
}

// ---- Arithmetic ----

KS_PTX float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike `fmaxf`, it keeps a NaN.
KS_PTX float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// `__byte_perm` without masking the picks. One of 8 or more gives its byte's sign in all eight bits.
KS_PTX unsigned permute(unsigned low, unsigned high, unsigned picks) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(picks) : "r"(low), "r"(high));
  return picks;
}

// Rounds two values to nearest. `low` takes the low half.
template <Input INPUT>
KS_PTX unsigned pack(float low, float high) {
  unsigned pair;
  if constexpr (INPUT == Input::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (INPUT == Input::fp16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// On pairs of fp16, rounding once.
KS_PTX unsigned fma_fp16(unsigned a, unsigned b, unsigned sum) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

KS_PTX unsigned fma_bf16(unsigned a, unsigned b, unsigned sum) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Four signed bytes, as two pairs of 16 bits.
KS_PTX uint2 sign_extend(unsigned bytes) { return {permute(bytes, 0, 0x9180), permute(bytes, 0, 0xb3a2)}; }

}  // namespace ptx
