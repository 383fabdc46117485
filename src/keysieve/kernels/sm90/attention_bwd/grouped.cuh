// What the backward kernels for a grouped-query cache share. Each has two consumer warpgroups and a producer.
#pragma once
#include "kernels/include/params.cuh"
#include "kernels/include/pipeline.cuh"

constexpr ptx::Input INPUT = ptx::Input::bf16;
constexpr int KV_HEADS = KS_KV_HEADS, GROUP = KS_GROUP, PAGE_SIZE = KS_PAGE_SIZE, STAGES = KS_STAGES;
constexpr int DIM = 128, ATOMS = DIM / 64, WARPGROUPS = 2, CONSUMER_THREADS = WARPGROUPS * WARPGROUP;
constexpr int CONSUMER_REGISTERS = 232, PRODUCER_REGISTERS = 40;
constexpr float LOG2_E = 1.44269504f;

using Integer = i64;

// The place of tile row `m`, which is a head of `row`, among all the queries' heads.
KS_INLINE int head_index(int row, int kv_head, u32 m) { return (row * KV_HEADS + kv_head) * GROUP + m % GROUP; }

// Zeroes the values that are not finite, and says whether there were any.
KS_INLINE bool clear_if_not_finite(u32& pair) {
  constexpr u32 EXPONENT = 0x7f80;
  const u32 cleared = (~pair & EXPONENT ? 0 : 0xffff) | (~pair & EXPONENT << 16 ? 0 : 0xffff0000);
  pair &= ~cleared;
  return cleared;
}

KS_INLINE bool clear_if_not_finite(uint4& v) {
  return clear_if_not_finite(v.x) | clear_if_not_finite(v.y) | clear_if_not_finite(v.z) | clear_if_not_finite(v.w);
}
