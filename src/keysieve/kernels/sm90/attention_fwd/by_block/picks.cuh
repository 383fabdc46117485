// What the two kernels of a pass share. A pick is one entry of `blocks`; sort.py numbers and sorts them.
#pragma once
#include "kernels/sm90/attention_fwd/config.cuh"

constexpr int GROUP = KS_GROUP, KV_HEADS = KS_KV_HEADS, PICKS_PER_HEAD = KS_K;
// A pick's sums are float4s [16 dims, member of the group, 4], as the MMA's threads hold them: entry t has dims 2 t and
// 2 t + 1, and the same 8 further on.
constexpr int PICK_VECTORS = VALUE_DIM / 4 * GROUP;

struct Pick {
  int bin, seen, number;
};

KS_HOST_STRUCT(Pass, PASS);
