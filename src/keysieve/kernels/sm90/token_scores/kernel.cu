// Token scores, by persistent CTAs that take equal runs of tiles of 64 keys (scheduler.cuh):
//   score[row, key] = scale[key] · Σ over heads h of weight[row, h] · relu(q[row, h] · key)
//   Consumer warpgroups 0, 1: the WGMMAs and the sum (consumer.cuh), and then storing or filtering (epilogue.cuh).
//   Producer warps: one issues TMA for whole tiles, or two gather scattered keys with `cp.async` (producer.cuh).
//   Relay warps: fence what was gathered for WGMMA, and upcast MXFP4 (upcast.cuh).
#include "kernels/sm90/token_scores/roles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, KS_CTAS_PER_SM)
    keysieve_token_score(const __grid_constant__ Params p) {
  init_pipeline();
  if (WHOLE_TILES && !MXFP4 && threadIdx.x == CONSUMER_THREADS) ptx::tma_prefetch_map(p.map);
  prefetch_params(p, smem().unused);
  const Fractions fractions;
  __syncthreads();
  ptx::pdl_wait();
  if (p.release_early) ptx::pdl_launch_dependents();

  const TileScheduler scheduler(p, fractions, smem().scheduling);
  if ((MODE == Mode::all || SPANS) && p.fill) fill_unseen(p);
  run_roles(p, scheduler);
}
