// Scores of packed FP8 index keys, by persistent blocks; docs/indexer.md explains the design.
#include "feed.cuh"
#include "score.cuh"

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and config.cuh disagree on the shared memory layout");
static_assert(sizeof(Params) == KS_PARAM_BYTES, "launch.py and config.cuh disagree on the parameters");

constexpr bool MOVES_REGISTERS = COLUMNS > 128;

extern "C" __global__ void __launch_bounds__(THREADS, KS_BLOCKS_PER_SM)
    keysieve_score(const __grid_constant__ Params p) {
  Shared& s = shared();
  s.ring.open(1, (SHARED_TILES ? MATH_THREADS : WARPGROUP) / 32);
  if (threadIdx.x < STAGES) ptx::mailbox_init(s.landed + threadIdx.x);
  if (WHOLE_TILES && threadIdx.x == MATH_THREADS) ptx::prefetch_map(p.map);
  touch(p, s.unused);
  const Fractions fractions;
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  if (p.release_early) ptx::release_later_kernels();

  const Work work(p, fractions);
  if (MODE == Mode::all && p.fill) fill_unseen(p);
  const int role = uniform(warp::index()) - MATH_THREADS / 32;
  if (role < 0) {
    if constexpr (MOVES_REGISTERS) ptx::claim_registers_to<232>();
    Team(p).run(work);
  } else {
    if constexpr (MOVES_REGISTERS) ptx::release_registers_to<40>();
    if constexpr (WHOLE_TILES) {
      if (role == 0) request_tiles(p, work);
    } else {
      if (role < LOADERS) gather_tiles(p, work, role);
      if (role == LOADERS) publish_tiles(p, work);
    }
    if (role > LOADERS && p.row_lengths) report_rows(p);
  }
}
