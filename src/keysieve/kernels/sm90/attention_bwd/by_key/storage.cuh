// The shared memory of kernel.cu, and the steps of its work tile.
#pragma once
#include "kernels/include/params.cuh"
#include "kernels/include/pipeline.cuh"

constexpr ptx::Input INPUT = ptx::Input::bf16;
constexpr bool BY_PICK = KS_BY_PICK;  // of a block, or else over ranges
constexpr int KV_HEADS = KS_KV_HEADS, GROUP = KS_GROUP, PAGE_SIZE = KS_PAGE_SIZE;
constexpr int WARPGROUPS = 2, CONSUMER_THREADS = WARPGROUPS * WARPGROUP, PRODUCER_WARPS = 2, STAGES = 3;
constexpr int TILE_KEYS = WARPGROUPS * KEYS, TILE_M = 64, DIM = 128, ATOMS = DIM / 64;

using Integer = i64;

KS_HOST_STRUCT(Params, PARAMS);

// A tile of keys, and the tile rows [begin, end) that attend to it. Over ranges, a step is an aligned run of TILE_M of
// those, and `splits` CTAs take the steps in turn.
struct WorkTile {
  int begin, end, request, kv_head, first, limit;
  int before;  // the previous tile of keys has the tile rows up to here
  int start, stride, steps;

  KS_INLINE WorkTile(const Params& p, u32 cta) {
    const int* words = p.items.row_ptr(cta / p.splits);
    begin = words[0], end = words[1], request = words[2], kv_head = words[3], first = words[4], limit = words[5];
    before = BY_PICK ? 0 : words[6], stride = p.splits * TILE_M;
    start = BY_PICK ? begin : begin / stride * stride + cta % p.splits * TILE_M;
    if (start + TILE_M <= begin) start += stride;
    steps = uniform((end - start + stride - 1) / stride);
    if (!BY_PICK && words[7]) start += (steps - 1) * stride, stride = -stride;
  }

  KS_INLINE int first_of(int step) const { return start + step * stride; }

  // A tile row's entry of `order`, or -1.
  KS_INLINE int entry_of(const Params& p, int m) const { return m >= begin && m < end ? p.order[u32(m) / GROUP] : -1; }
};

struct alignas(8) RowStats {
  float lse[TILE_M], delta[TILE_M];
  u32 span[TILE_M];            // of the tile's keys that a tile row attends to: the first in the low half, and the end
  int masked[PRODUCER_WARPS];  // whether any tile row misses a key
};

union StagedDq {
  SwizzleAtom<TILE_M> partial[WARPGROUPS][ATOMS];
  float2 added[TILE_M][DIM / 2];  // a tile row's runs of 8 dims are permuted by its two low bits
};

struct SharedStorage {
  SwizzleAtom<TILE_KEYS> keys[ATOMS], values[ATOMS];
  SwizzleAtom<TILE_KEYS> ds[WARPGROUPS];  // for the steps whose dQ each warpgroup finds
  SwizzleAtom<TILE_M> q[STAGES][ATOMS], d_out[STAGES][ATOMS];
  StagedDq dq;
  RowStats stats[STAGES];
  Pipeline<STAGES, Route::copies_to_mma> pipeline;
  Signal<WARPGROUPS, Fence::before_arriving> ds_written, dq_written;
  Signal<WARPGROUPS> dq_read;
  u32 cta;
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }
