// Scores of index keys, by persistent blocks; docs/indexer.md explains the design.
#include "ops/token_scores/sm90/roles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, KS_BLOCKS_PER_SM)
    keysieve_score(const __grid_constant__ Params p) {
  init_pipeline();
  if (WHOLE_TILES && !MXFP4 && threadIdx.x == MATH_THREADS) ptx::tma_prefetch_map(p.map);
  touch(p, shared().unused);
  const Fractions fractions;
  __syncthreads();
  ptx::pdl_wait();
  if (p.release_early) ptx::pdl_launch_dependents();

  const Work work(p, fractions, shared().tally);
  if ((MODE == Mode::all || SPANS) && p.fill) fill_unseen(p);
  score_items(p, work);
}
