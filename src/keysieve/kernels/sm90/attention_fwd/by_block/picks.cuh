// What the two kernels of a pass share. A pick is one entry of `blocks`; sort.py numbers and sorts them.
#pragma once
#include "kernels/sm90/attention_fwd/config.cuh"

constexpr int GROUP = KS_GROUP, KV_HEADS = KS_KV_HEADS, PICKS_PER_HEAD = KS_K;
constexpr int BLOCK_KEYS = BLOCK_SIZE, PER_PAGE = PAGE_SIZE / BLOCK_SIZE;
constexpr int WARPGROUPS = KS_WARPGROUPS, CTA_THREADS = WARPGROUPS * WARPGROUP;  // of the kernel that attends
// Whether a head's sums are fp16, in units of a power of two that puts the largest in [2¹⁴, 2¹⁵), or else fp32.
constexpr bool HALF_SUMS = KS_HALF_SUMS;
// A pick's sums are vectors [8 PAIRS dims, member of the group, 4], as the MMA's threads hold them: entry t has dims
// 2 t and 2 t + 1, and the same every 8 further on.
constexpr int PAIRS = HALF_SUMS ? 4 : 2, PICK_VECTORS = VALUE_DIM / (2 * PAIRS) * GROUP;

struct Pick {
  int bin, seen, number;
};

KS_HOST_STRUCT(Pass, PASS);
