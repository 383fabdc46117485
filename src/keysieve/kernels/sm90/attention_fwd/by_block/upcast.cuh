// Reading a block of an FP8 cache.
#pragma once
#include "kernels/sm90/attention_fwd/by_block/picks.cuh"

// A thread's part of a block's e4m3 keys or values, on its way to shared memory in 16 bits. That is exact.
template <int COUNT>
struct Upcast {
  static constexpr int KEY_VECTORS = 4 * COUNT, KEY_STEP = CTA_THREADS / KEY_VECTORS;

  const int thread = ptx::recompute(threadIdx.x), first_key = thread / KEY_VECTORS, vector = thread % KEY_VECTORS;
  uint4 codes[BLOCK_KEYS / KEY_STEP] = {};

  // The keys from `live` on are zeros.
  template <class Start>
  KS_INLINE Upcast(int live, Start start_of) {
#pragma unroll
    for (int n = 0, key = first_key; n < BLOCK_KEYS / KEY_STEP; ++n, key += KEY_STEP) {
      if (key < live) codes[n] = ptx::load<false>(reinterpret_cast<const uint4*>(start_of(key)) + vector);
    }
  }

  static KS_INLINE uint4 of(u32 low, u32 high) {
    const auto pair = [](u32 fp16) {
      return INPUT == ptx::Input::fp16 ? fp16
                                       : ptx::pack<INPUT>(ptx::half_to_float(fp16), ptx::half_to_float(fp16 >> 16));
    };
    const uint2 a = ptx::e4m3_to_fp16(low), b = ptx::e4m3_to_fp16(high);
    return {pair(a.x), pair(a.y), pair(b.x), pair(b.y)};
  }

  KS_INLINE void store(SwizzleAtom<BLOCK_KEYS> (&atoms)[COUNT]) const {
#pragma unroll
    for (int n = 0; n < BLOCK_KEYS / KEY_STEP; ++n) {
      const int offset = SwizzleAtom<BLOCK_KEYS>::offset(first_key + n * KEY_STEP, vector % 4 * 2);
      atoms[vector / 4].template at<uint4>(offset) = of(codes[n].x, codes[n].y);
      atoms[vector / 4].template at<uint4>(offset ^ 16) = of(codes[n].z, codes[n].w);
    }
  }
};
