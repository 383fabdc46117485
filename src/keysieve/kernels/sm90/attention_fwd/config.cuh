// What plan.py fixes at compile time, and arithmetic that all methods share.
#pragma once
#include "kernels/common/attention_keys.cuh"
#include "kernels/include/e8m0.cuh"
#include "kernels/sm90/attention_fwd/query_groups/status.cuh"
#include "kernels/include/pipeline.cuh"

constexpr int STAGES = KS_STAGES;
constexpr bool READ_ONCE = KS_READ_ONCE;  // whether keys should be the first to leave L2
constexpr int CLUSTER = KS_CLUSTER;       // the splits of a row that are reduced inside the kernel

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

constexpr int Q_GROUP = KS_Q_GROUP;       // its rows. To the persistent kernel a query group is one row.
constexpr bool REMAINDER = KS_REMAINDER;  // whether the launch takes only the rows that the one before it did not

constexpr bool WIDE = TILE_M == 64;
constexpr int CONSUMER_THREADS = WIDE ? 2 * WARPGROUP : WARPGROUP;
constexpr int THREADS = CONSUMER_THREADS + WARPGROUP;

using KeyFinder = KeysInTiles<KEYS>;

// Whether the launch was to read dequantised keys from the workspace, and those did not fit there.
KS_INLINE bool lacks_workspace(const Params& p) { return !QUANTIZED && p.dequantized && !*p.dequantized; }

KS_INLINE int exponent_of(float value) { return int(__float_as_uint(value) >> 23 & 255) - 127; }
KS_INLINE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// A packed key's scale, from the 16 bytes that start with its first.
KS_INLINE float scale_from(uint4 bytes, int group) {
  if (!EXPONENT_SCALES)
    return __uint_as_float(group == 0 ? bytes.x : group == 1 ? bytes.y : group == 2 ? bytes.z : bytes.w);
  const u32 exponent = (group < 4 ? bytes.x : bytes.y) >> group % 4 * 8 & 255;
  return __uint_as_float(scale_bits(exponent));
}
