// After a launch that may have done some rows or all, persistent blocks share out the rest. A block for each row would
// take over a microsecond of an SM to find that it has nothing to do.
#pragma once
#include "ops/attention/sm90/block.cuh"

// One warp calls it. Without bundles, every row is left if the keys were not staged.
KS_INLINE void list_leftovers(const Params& p) {
  u32* left = shared().left;
  u32 units = 0;
  if constexpr (BUNDLE == 1) {
    units = *p.staged ? 0 : p.rows * p.head_blocks;
    for (int n = warp::lane(); n < KS_ROWS_PER_BLOCK; n += 32) left[n] = blockIdx.x + n * gridDim.x;
  } else {
    const u32 bundles = (p.rows + BUNDLE - 1) / BUNDLE, each = BUNDLE * p.head_blocks;
    const auto is_left = [](const Verdict& verdict) { return !verdict.done(); };
    const auto take = [&](int bundle, u32 rank, const Verdict&) {
#pragma unroll 1
      for (u32 own = (blockIdx.x + gridDim.x - rank * each % gridDim.x) % gridDim.x; own < each; own += gridDim.x)
        left[(rank * each + own) / gridDim.x] = bundle * each + own;
    };
    const u32 missing = bundles * each - p.rows * p.head_blocks;  // from the last bundle, which is then always left
    units = each * each_ranked(p.verdicts, bundles, is_left, take) - missing;
  }
  __syncwarp();
  if (warp::lane() == 0) left[(units + gridDim.x - 1 - blockIdx.x) / gridDim.x] = NO_UNIT;
}

// Every thread of the block must call it.
template <class Body>
KS_INLINE void each_unit(const Params& p, const Unit& own, Body body) {
  if constexpr (!LEFTOVERS) return body(own);
  Shared& s = shared();
#pragma unroll 1
  for (int n = 0; s.left[n] != NO_UNIT; ++n) {
    body(Unit(p, uniform(s.left[n])));
    s.pipeline.restart(PRODUCER_WARPS, CONSUMER_WARPS, [] { ptx::named_barrier(UNIT_BARRIER, THREADS); });
  }
}
