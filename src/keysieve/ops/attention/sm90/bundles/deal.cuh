// Dealing the united bundles out to the persistent blocks. Every block works that out for itself.
#pragma once
#include "ops/attention/sm90/persistent/ring.cuh"

// One warp calls it. A last round that would leave too many blocks idle is left to the next launch.
KS_INLINE void deal_bundles(const Params& p) {
  constexpr int AT_ONCE = 16;
  Shared& s = shared();
  u32 united = 0, keys = 0, worth = 0;
#pragma unroll 1
  for (int first = warp::lane(); first - warp::lane() < p.rows; first += 32 * AT_ONCE) {
    uint2 found[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const Verdict& verdict = p.verdicts[min(first + 32 * n, p.rows - 1)];
      found[n] = {first + 32 * n < p.rows ? verdict.tiles : 0, verdict.worth};
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const u32 votes = warp::vote(found[n].x), rank = united + __popc(votes & ((1u << warp::lane()) - 1));
      united += __popc(votes);
      if (!found[n].x) continue;
      keys += found[n].x * KEYS, worth += found[n].y;
      if (rank % gridDim.x == blockIdx.x)
        s.tiles_of[rank / gridDim.x] = found[n].x, s.bundle_of[rank / gridDim.x] = first + 32 * n;
    }
  }
  const u32 rest = united % gridDim.x;
  const bool rest_pays = u64(warp::sum(worth)) * rest >= u64(warp::sum(keys)) * gridDim.x;
  __syncwarp();
  if (warp::lane() == 0) s.bundle_of[united / gridDim.x + (rest_pays && blockIdx.x < rest)] = NO_BUNDLE;
}
