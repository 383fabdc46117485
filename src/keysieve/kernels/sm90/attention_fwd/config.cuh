// What plan.py fixes at compile time, the parameters that launch.py declares, and arithmetic that all methods share.
#pragma once
#include "kernels/include/batch.cuh"
#include "kernels/sm90/attention_fwd/query_groups/status.cuh"
#include "kernels/include/pipeline.cuh"

// How a row names its keys.
enum class Reach { slots, blocks, window };

constexpr Reach REACH = Reach::KS_REACH;
constexpr ptx::Input INPUT = ptx::Input::KS_INPUT;  // of the queries, and of the keys once they are in a tile
constexpr int TILE_M = KS_TILE_M;                   // the heads of one row that a CTA takes
constexpr int STAGES = KS_STAGES;
constexpr bool READ_ONCE = KS_READ_ONCE;       // whether keys should be the first to leave L2
constexpr int CLUSTER = KS_CLUSTER;            // the splits of a row that are reduced inside the kernel
constexpr int CTA_KV_HEADS = KS_CTA_KV_HEADS;  // adjacent KV heads that a CTA takes, to read longer runs of memory

// A tile has an atom for each 64 dims. A latent's values are its first atoms; other values follow the keys.
constexpr int KEY_ATOMS = KS_KEY_ATOMS, VALUE_ATOMS = KS_VALUE_ATOMS;
constexpr int FIRST_VALUE_ATOM = KS_LATENT ? 0 : CTA_KV_HEADS * KEY_ATOMS;
constexpr int ATOMS = KS_LATENT ? KEY_ATOMS : CTA_KV_HEADS * (KEY_ATOMS + VALUE_ATOMS);
constexpr int VALUE_DIM = 64 * VALUE_ATOMS;

// A packed latent's `Layout`, from formats/base.py. QUANTIZED is 0 for a 16-bit cache.
constexpr int QUANTIZED = KS_QUANTIZED, SCALE_GROUPS = KS_SCALE_GROUPS, TAIL_AT = KS_TAIL_AT;
constexpr int TAIL_BYTES = KS_TAIL_BYTES, STORED_BYTES = TAIL_AT + TAIL_BYTES;
constexpr bool EXPONENT_SCALES = KS_EXPONENT_SCALES;
constexpr bool ONE_SCALE = KS_ONE_SCALE;  // for the whole cache. A key's `second` is then its bits, and no address.

constexpr u32 PAGE_SIZE = KS_PAGE_SIZE, EXTRA_PAGE_SIZE = KS_EXTRA_PAGE_SIZE;  // the latter is 0 with one source
constexpr u32 BLOCK_SIZE = KS_BLOCK_SIZE;
constexpr int TAIL_BACK = KS_TAIL_BACK;   // unless it is -1, a list's first CTA is that of position `seen - TAIL_BACK`
constexpr bool FLASH_MLA = KS_FLASH_MLA;  // the conventions of `FlashMla`, in sources.py

constexpr int Q_GROUP = KS_Q_GROUP;       // its rows. To the persistent kernel a query group is one row.
constexpr bool REMAINDER = KS_REMAINDER;  // whether the launch takes only the rows that the one before it did not

constexpr bool WIDE = TILE_M == 64;
constexpr int CONSUMER_THREADS = WIDE ? 2 * WARPGROUP : WARPGROUP;
constexpr int THREADS = CONSUMER_THREADS + WARPGROUP;

// A cache, and a row's list of what to read from it.
KS_HOST_STRUCT(Source, SOURCE);

KS_HOST_STRUCT(Params, ATTENTION);

// Whether the launch was to read dequantised keys from the workspace, and those did not fit there.
KS_INLINE bool lacks_workspace(const Params& p) { return !QUANTIZED && p.dequantized && !*p.dequantized; }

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

KS_INLINE int exponent_of(float value) { return int(__float_as_uint(value) >> 23 & 255) - 127; }
KS_INLINE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// A packed key's scale, from the 16 bytes that start with its first.
KS_INLINE float scale_from(uint4 bytes, int group) {
  if (!EXPONENT_SCALES)
    return __uint_as_float(group == 0 ? bytes.x : group == 1 ? bytes.y : group == 2 ? bytes.z : bytes.w);
  const u32 exponent = (group < 4 ? bytes.x : bytes.y) >> group % 4 * 8 & 255;
  return __uint_as_float(max(exponent << 23, 1u << 22));  // 2^-127 is subnormal
}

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
