// After a launch that may have done some rows or all, persistent CTAs share out the rest. A CTA for each row would
// take over a microsecond of an SM to find that it has nothing to do.
#pragma once
#include "kernels/sm90/attention_fwd/storage.cuh"

// One warp calls it. Without query groups, every row is left if the keys did not fit in the workspace.
KS_INLINE void list_remainder(const Params& p) {
  u32* left = smem().left;
  u32 work_tiles = 0;
  if constexpr (Q_GROUP == 1) {
    work_tiles = *p.dequantized ? 0 : p.rows * p.head_blocks;
    for (int n = warp::lane(); n < KS_ROWS_PER_CTA; n += 32) left[n] = blockIdx.x + n * gridDim.x;
  } else {
    const u32 of_row = (KS_LATENT ? 1 : p.kv_heads) * p.head_blocks;
    const u32 q_groups = (p.rows + Q_GROUP - 1) / Q_GROUP, each = Q_GROUP * of_row;
    const auto is_left = [](const GroupStatus& status) { return !status.done(); };
    const auto take = [&](int q_group, u32 rank, const GroupStatus&) {
#pragma unroll 1
      for (u32 own = (blockIdx.x + gridDim.x - rank * each % gridDim.x) % gridDim.x; own < each; own += gridDim.x)
        left[(rank * each + own) / gridDim.x] = q_group * each + own;
    };
    const u32 missing = q_groups * each - p.rows * of_row;  // from the last query group, which is then always left
    work_tiles = each * each_ranked(p.statuses, q_groups, is_left, take) - missing;
  }
  __syncwarp();
  if (warp::lane() == 0) left[(work_tiles + gridDim.x - 1 - blockIdx.x) / gridDim.x] = NO_WORK;
}

// Every thread of the CTA must call it.
template <class Body>
KS_INLINE void each_work_tile(const Params& p, const WorkTile& own, Body body) {
  if constexpr (!REMAINDER) return body(own);
  SharedStorage& s = smem();
#pragma unroll 1
  for (int n = 0; s.left[n] != NO_WORK; ++n) {
    body(WorkTile(p, uniform(s.left[n])));
    s.pipeline.restart(PRODUCER_WARPS, CONSUMER_WARPS, [] { ptx::named_barrier(WORK_BARRIER, THREADS); });
  }
}
