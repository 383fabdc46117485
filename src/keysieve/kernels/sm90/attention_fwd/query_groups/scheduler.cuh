// The tile scheduler: each persistent CTA finds its own round-robin share of the query groups that have a union.
#pragma once
#include "kernels/sm90/attention_fwd/persistent/storage.cuh"

// One warp calls it. A last round that would leave too many CTAs idle is left to the next launch.
KS_INLINE void schedule_groups(const Params& p) {
  SharedStorage& s = smem();
  u32 keys = 0, listed = 0;
  const auto has_union = [](const GroupStatus& status) { return status.keys > 0; };
  const u32 unions = each_ranked(p.statuses, p.rows, has_union, [&](int q_group, u32 rank, const GroupStatus& status) {
    keys += status.keys, listed += status.listed;
    if (rank % gridDim.x == blockIdx.x)
      s.tiles_of[rank / gridDim.x] = status.keys / KEYS, s.group_of[rank / gridDim.x] = q_group;
  });
  const u32 rest = unions % gridDim.x;
  // Row by row they would take some shorter rounds, in which a key costs about 4 / 5 of a union's.
  const u32 rounds = (rest * Q_GROUP + gridDim.x - 1) / gridDim.x;
  const bool rest_pays = 4 * u64(warp::reduce_add(listed)) * rounds >= 5 * u64(warp::reduce_add(keys)) * Q_GROUP;
  __syncwarp();
  if (warp::lane() == 0) s.group_of[unions / gridDim.x + (rest_pays && blockIdx.x < rest)] = NO_GROUP;
}
