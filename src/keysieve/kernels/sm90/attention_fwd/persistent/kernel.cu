// The attention of ../kernel.cu for 64 heads of a 16-bit latent, by persistent CTAs that take whole rows.
//   Warpgroup 2: S = Q Kᵀ with Q in registers, and the online softmax. It leaves P in shared memory (qk.cuh).
//   Warpgroups 0, 1: O += P V for half the dims each (pv.cuh). As producers, they refill the stage that they have read.
#include "kernels/sm90/attention_fwd/query_groups/scheduler.cuh"
#include "kernels/sm90/attention_fwd/persistent/qk.cuh"
#include "kernels/sm90/attention_fwd/persistent/pv.cuh"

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
      end = warp::reduce_max(end);
    }
    if (warp::lane() == 0) smem().tiles_of[row.index] = max(1u, (end + KEYS - 1) / KEYS);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    keysieve_attention_persistent(const __grid_constant__ Params p) {
  SharedStorage& s = smem();
  s.s_ready.init(WARPGROUP / 32), s.p_ready.init(WARPGROUP / 32);
  s.pipeline.init(WARPGROUPS * WARPGROUP / 32, WARPGROUPS * WARPGROUP / 32);
  prefetch_params(p, s.unused);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (lacks_workspace(p)) return;
  if (!GROUPED) count_tiles(p);
  if (GROUPED && warp::index() == 0) schedule_groups(p);
  __syncthreads();

  const int role = uniform(threadIdx.x / WARPGROUP);
  if (role == WARPGROUPS) {
    ptx::setmaxnreg_inc<KS_CONSUMER_REGISTERS>();
    QkConsumer().run(p);
  } else {
    ptx::setmaxnreg_dec<KS_PRODUCER_REGISTERS>();
    run_pv(p, role);
  }
}
