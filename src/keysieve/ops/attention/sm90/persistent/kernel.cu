// Attention for 64 heads of a 16-bit latent, by persistent blocks that take whole rows. One warpgroup computes the
// weights while two others sum the values and load the keys; docs/attention.md explains the design.
#include "ops/attention/sm90/bundles/deal.cuh"
#include "ops/attention/sm90/persistent/score.cuh"
#include "ops/attention/sm90/persistent/sum.cuh"

// A warp takes a row, and looks for its last key from the end. Even a row with none has a tile.
KS_INLINE void count_tiles(const Params& p) {
  constexpr int AT_ONCE = 8;
  Row row(p);
#pragma unroll 1
  for (row.advance(p, warp::index()); row.exists(p); row.advance(p, THREADS / 32)) {
    const KeyFinder finder(p, row);
    u32 end = 0;
#pragma unroll 1
    for (int until = KeyFinder::LISTS == 1 ? p.sources[0].k : finder.extra_start() + p.sources[1].k; until > 0 && !end;
         until -= 32 * AT_ONCE) {
      const auto place = [&](int n) { return max(until - 1 - 32 * n - warp::lane(), 0); };
      Integer slots[AT_ONCE];
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) slots[n] = finder.listed(place(n));
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        if (is_below(slots[n], finder.in_extra(place(n)) ? finder.limit(1) : finder.limit(0)))
          end = max(end, u32(place(n) + 1));
      }
      end = warp::largest(end);
    }
    if (warp::lane() == 0) shared().tiles_of[row.index] = max(1u, (end + KEYS - 1) / KEYS);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) keysieve_attention(const __grid_constant__ Params p) {
  Shared& s = shared();
  s.scored.init(WARPGROUP / 32), s.weighed.init(WARPGROUP / 32);
  s.pipeline.init(TEAMS * WARPGROUP / 32, TEAMS * WARPGROUP / 32);
  touch(p, s.unused);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (lacks_its_copy(p)) return;
  if (!BUNDLED) count_tiles(p);
  if (BUNDLED && warp::index() == 0) deal_bundles(p);
  __syncthreads();

  const int role = uniform(threadIdx.x / WARPGROUP);
  if (role == TEAMS) {
    ptx::setmaxnreg_inc<KS_MATH_REGISTERS>();
    Scorer().run(p);
  } else {
    ptx::setmaxnreg_dec<KS_GATHER_REGISTERS>();
    sum_rows(p, role);
  }
}
