// The exact top-k of the token scores, for rows whose threshold let too few or too many keys through.
// A cluster scores one row into a buffer of its own, with the scorer's warp roles. Then all its warps select from that,
// as the top-k kernel does, and it takes the next. So one launch serves any number of rows, in a few buffers.
#include "kernels/include/batch.cuh"
#include "kernels/include/pipeline.cuh"

namespace scorer {
#include "kernels/sm90/token_scores/roles.cuh"
}

namespace selector {
#include "kernels/topk/streamed.cuh"
}

using selector::CLUSTER;

KS_HOST_STRUCT(Params, FALLBACK_PARAMS);
static_assert(selector::THREADS >= scorer::THREADS && !scorer::MOVES_REGISTERS, "all warps take part in selecting");

// This CTA's tiles of a row.
struct Part {
  scorer::WorkTile work;
  u32 first_iter;

  KS_INLINE Part(const Params& p, const selector::Row& row, u32 iter) : first_iter(iter) {
    scorer::Group& group = work.group;
    group.request = row.request, group.first_row = p.score.offset + row.index, group.rows = 1, group.keys = row.length;
    const u32 tiles = (u32(row.length) + KEYS - 1) / KEYS, rank = blockIdx.x % CLUSTER;
    work.begin = tiles * rank / CLUSTER, work.end = tiles * (rank + 1) / CLUSTER;
  }

  KS_INLINE bool next(const scorer::Params&, scorer::WorkTile& to) {
    to = work, work.begin = work.end;
    return to.begin < to.end;
  }
};

extern "C" __global__ void __launch_bounds__(selector::THREADS, 1)
    keysieve_select_fallback(const __grid_constant__ Params p) {
  scorer::init_pipeline();
  selector::clear_histogram();
  prefetch_params(p.select, selector::smem().unused);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const auto failed = [&](int row) { return p.select.lengths.as(row, 0) > 0; };
  u32 any = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < p.select.rows; row += selector::THREADS) any |= failed(row);
  selector::Cta cta;
  if (cta.sum_warps(warp::reduce_add(any)).total == 0) return;

  selector::Cluster cluster{cta};
  u32 iter = 0;
  selector::schedule_rows(p.select, failed, [&](int index) {
    const selector::Row row(p.select, index);
    const Part part(p, row, iter);
    scorer::run_roles(p.score, part);
    iter += part.work.end - part.work.begin;
    ptx::cluster_sync();
    if (cluster.exchanges == 0) cluster.init_mbarriers();
    selector::select_streamed(p.select, cluster, cta, row);
    ptx::cluster_sync();
  });
}
