// What attention's CUDA kernels share: the parameters that attention.py declares, a CTA's work, and the softmax.
#pragma once
#include "kernels/include/batch.cuh"
#include "kernels/include/ptx_ampere.cuh"

// How a row names its keys.
enum class Reach { slots, blocks, window };

constexpr Reach REACH = Reach::KS_REACH;
constexpr ptx::Input INPUT = ptx::Input::KS_INPUT;  // of the queries, and of the keys once they are in a tile
constexpr int TILE_M = KS_TILE_M;                   // the heads of one row that a CTA takes
constexpr int CTA_KV_HEADS = KS_CTA_KV_HEADS;       // adjacent KV heads that a CTA takes, to read longer runs of memory
constexpr u32 PAGE_SIZE = KS_PAGE_SIZE, EXTRA_PAGE_SIZE = KS_EXTRA_PAGE_SIZE;  // the latter is 0 with one source
constexpr u32 BLOCK_SIZE = KS_BLOCK_SIZE;
constexpr int TAIL_BACK = KS_TAIL_BACK;  // unless it is -1, a list's first block is that of position `seen - TAIL_BACK`
constexpr bool FLASH_MLA = KS_FLASH_MLA;  // the conventions of `FlashMla`, in sources.py

struct GroupStatus;

// A cache, and a row's list of what to read from it.
KS_HOST_STRUCT(Source, SOURCE);

KS_HOST_STRUCT(Params, ATTENTION);

// What one CTA works on.
struct WorkTile {
  int row, kv_head, first_head, heads, split;

  KS_INLINE WorkTile(const Params& p, u32 block = blockIdx.x) {
    const u32 work = block / p.splits, first_member = work % p.head_blocks * TILE_M, pair = work / p.head_blocks;
    split = block % p.splits;
    row = p.offset + pair / p.kv_heads, kv_head = pair % p.kv_heads;
    first_head = kv_head * p.group + first_member, heads = min(TILE_M, int(p.group - first_member));
  }
};

// The end of one head's softmax, from `row_sum = sum(exp2(logit - row_max))`. The sink joins as it does in softmax.py.
struct Normalizer {
  float factor, lse, max_logit;  // `factor` normalises sums that are weighted as `row_sum` is

  KS_INLINE Normalizer(float row_max, float row_sum, float sink) : max_logit(row_max * LN_2) {
    const float peak = fmaxf(max_logit, sink), rescale = max_logit == peak ? 1.0f : __expf(max_logit - peak);
    const float denominator = row_sum * rescale + (sink == peak ? 1.0f : __expf(sink - peak));
    factor = peak == minus_infinity() ? 0.0f * row_sum : __fdividef(rescale, denominator);
    lse = FLASH_MLA ? max_logit + __logf(row_sum) : peak + __logf(denominator);
    if (FLASH_MLA && lse == minus_infinity()) lse = -lse;
  }

  KS_INLINE void write(const Params& p, int row, int head, int part) const {
    *reinterpret_cast<float*>(p.lse.at(row - p.offset, head, part)) = lse;
    if (FLASH_MLA && p.max_logits.data) *reinterpret_cast<float*>(p.max_logits.at(row, head)) = max_logit;
  }
};

// One step of the online softmax: P = exp2(S - safe_max), and what was accumulated before is multiplied by `alpha`.
struct Rescale {
  float safe_max, alpha;

  KS_INLINE Rescale(float& row_max, float tile_max) {
    const float new_max = fmaxf(row_max, tile_max);
    safe_max = new_max == minus_infinity() ? 0.0f : new_max;
    alpha = ptx::exp2(row_max - safe_max), row_max = new_max;
  }
};
