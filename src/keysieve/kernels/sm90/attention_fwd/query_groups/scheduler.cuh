// The tile scheduler: each persistent CTA finds its own share of the query groups that have a union. A prompt's unions
// grow with its rows, so the last come first, and the CTAs take each round in the opposite order to the one before.
#pragma once
#include "kernels/sm90/attention_fwd/persistent/storage.cuh"

// One warp calls it. A last round that would leave too many CTAs idle is left to the next launch.
KS_INLINE void schedule_groups(const Params& p) {
  SharedStorage& s = smem();
  u32 keys = 0, listed = 0;
  const auto has_union = [](const GroupStatus& status) { return status.keys > 0; };
  const auto own_turn = [](u32 round) { return round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x; };
  const auto take = [&](int q_group, u32 rank, const GroupStatus& status) {
    const u32 round = rank / gridDim.x;
    keys += status.keys, listed += status.listed;
    if (rank % gridDim.x == own_turn(round)) s.tiles_of[round] = status.keys / KEYS, s.group_of[round] = q_group;
  };
  const u32 unions = each_ranked<true>(p.statuses, p.rows, has_union, take), whole_rounds = unions / gridDim.x;
  const u32 rest = unions % gridDim.x;
  // Row by row they would take some shorter rounds, in which a key costs about 4 / 5 of a union's.
  const u32 rounds = (rest * Q_GROUP + gridDim.x - 1) / gridDim.x;
  const bool rest_pays = 4 * u64(warp::reduce_add(listed)) * rounds >= 5 * u64(warp::reduce_add(keys)) * Q_GROUP;
  __syncwarp();
  if (warp::lane() == 0) s.group_of[whole_rounds + (rest_pays && own_turn(whole_rounds) < rest)] = NO_GROUP;
}
