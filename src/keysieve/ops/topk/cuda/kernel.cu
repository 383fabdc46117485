// Exact top-k with ascending output. The strategy follows each row's live length, read on the device;
// docs/topk.md explains the method.
#include "ops/topk/cuda/listed.cuh"
#include "ops/topk/cuda/resident.cuh"
#include "ops/topk/cuda/streamed.cuh"

static_assert(!HINTED || CLUSTER == 1, "a cluster must agree on its gate, and another row may be overwriting the hint");

template <class Team>
KS_INLINE void select_row(const Params& p, Team& team, Block& block, const Row& row) {
  if (LIST > 0 && row.length > max(TILE, int(p.k))) {
    if constexpr (LIST > 0) select_streamed(p, team, block, row);
  } else if (team.rank() == 0) {
    row.length > p.k ? select_resident(p, block, row) : Outputs(p, row).write_whole_row();
  }
}

// The length beyond which a row is an outlier. Only a long row needs it, so each warp works it out alone.
KS_INLINE int outlier_limit(const Params& p) {
  u32 sum = 0;
#pragma unroll 4
  for (int row = warp::lane(); row < p.rows; row += 32) sum += u32(Row(p, row).length) / p.outlier_divisor;
  return max(warp::sum(sum), u32(p.outlier_floor));
}

// A few persistent clusters deal the batch's outliers out among themselves.
KS_INLINE void select_outliers(const Params& p, Cluster& cluster, Block& block) {
  u32 any = 0;
#pragma unroll 2
  for (int row = threadIdx.x; row < p.rows; row += THREADS) any |= Row(p, row).length > p.outlier_floor;
  if (block.sum_warps(warp::sum(any)).total == 0) return;
  const int limit = outlier_limit(p);
  deal_out(
      p, [&](int row) { return Row(p, row).length > limit; },
      [&](int row) { select_streamed(p, cluster, block, Row(p, row)); });
}

extern "C" __global__ void __launch_bounds__(THREADS, KS_BLOCKS_PER_SM)
    keysieve_topk(const __grid_constant__ Params p) {
  clear_histogram();
  if constexpr (HINTED) {
    if (threadIdx.x < THREADS / 2) shared().hinted[threadIdx.x] = 0;
    __syncthreads();
  }
  if constexpr (CLUSTER > 1) Cluster::init_mbarriers();
  if constexpr (PDL) {
    touch(p, shared().unused);
    ptx::pdl_wait();
    if (SHARE != Share::outliers && p.release_early) ptx::pdl_launch_dependents();
  }

  Block block;
  Cluster cluster{block};
  if constexpr (SHARE == Share::outliers) {
    select_outliers(p, cluster, block);
  } else {
    const Row row(p, blockIdx.x / CLUSTER);
    if (SHARE == Share::others && row.length > p.outlier_floor && row.length > outlier_limit(p)) return;
    if constexpr (SHARE == Share::gated) {
      if (row.length > p.longest_whole) return select_listed(p, block, row);
      if (threadIdx.x == 0) p.to_redo[row.index] = 0;
    }
    if constexpr (CLUSTER > 1) {
      select_row(p, cluster, block, row);
    } else {
      select_row(p, block, block, row);
    }
  }
}
