// What plan.py fixes at compile time, and the layout of shared memory.
#pragma once
#include "kernels/common/attention_keys.cuh"
#include "kernels/include/chunks.cuh"
#include "kernels/include/lanes.cuh"

constexpr int KEYS = 32, DIM = KS_DIM, VALUE_DIM = 512;
constexpr int SLICES = KS_SLICES, WARPS = TILE_M / 16 * SLICES, THREADS = 32 * WARPS;

// A source's `Layout`, from formats/base.py. A 16-bit cache is all tail, and one with a single scale has no scale
// words.
struct Stored {
  int quantized, group, tail_at, scale_words;
  bool exponent_scales;
  Access access;
};

constexpr Stored FIRST = {KS_FIRST_STORED}, EXTRA = {KS_EXTRA_STORED};
constexpr bool DEQUANTIZES = FIRST.quantized || EXTRA.quantized;

template <int LIST>
KS_INLINE constexpr Stored stored() {
  constexpr Stored OWN = LIST ? EXTRA : FIRST;
  return OWN;
}

// With the padding, any eight rows of a column lie in different banks.
struct TileRow {
  uint4 chunks[DIM / 8 + 1];
};

// A key as it was stored: its codes, its tail and then its scales. Neighbours start 64 bytes apart in the banks.
struct RawRow {
  uint4 chunks[DEQUANTIZES ? KS_RAW_BYTES / 16 : 1];
};

union SharedStorage {
  TileRow queries[TILE_M];  // until they are in registers
  struct {
    TileRow tiles[DEQUANTIZES ? 1 : 2][KEYS];
    float4 logits[WARPS][KEYS / 8][32];  // each warp's sums over its slice of the dims
#if KS_RAW_BYTES
    RawRow raw[KEYS];
#endif
  };
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }
