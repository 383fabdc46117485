// Exact top-k: the positions of the k largest (score, -position) of each row, ascending. A row is streamed once past a
// threshold guessed from a sample, unless it fits in registers. A histogram of the survivors finds the bin of the k-th
// key, and that bin is ranked exactly. All warps have the same role, and a long row may have a cluster of CTAs.
#include "kernels/topk/filtered.cuh"
#include "kernels/topk/marks.cuh"
#include "kernels/topk/resident.cuh"
#include "kernels/topk/streamed.cuh"

static_assert(!HINTED || CLUSTER == 1,
              "a cluster must agree on its threshold, and another row may be overwriting the hint");

template <class Scope>
KS_INLINE void select_row(const Params& p, Scope& scope, Cta& cta, const Row& row) {
  if (LIST > 0 && row.length > max(TILE, int(p.k))) {
    if constexpr (LIST > 0) select_streamed(p, scope, cta, row);
  } else if (scope.rank() == 0) {
    row.length > p.k ? select_resident(p, cta, row) : Outputs(p, row).write_whole_row();
  }
}

// The length beyond which a row is an outlier. Only a long row needs it, so each warp works it out alone.
KS_INLINE int outlier_limit(const Params& p) {
  u32 sum = 0;
#pragma unroll 4
  for (int row = warp::lane(); row < p.rows; row += 32) sum += u32(Row(p, row).length) / p.outlier_divisor;
  return max(warp::reduce_add(sum), u32(p.outlier_floor));
}

// A few persistent clusters share the batch's outliers.
KS_INLINE void select_outliers(const Params& p, Cluster& cluster, Cta& cta) {
  u32 any = 0;
#pragma unroll 2
  for (int row = threadIdx.x; row < p.rows; row += THREADS) any |= Row(p, row).length > p.outlier_floor;
  if (cta.sum_warps(warp::reduce_add(any)).total == 0) return;
  const int limit = outlier_limit(p);
  schedule_rows(
      p, [&](int row) { return Row(p, row).length > limit; },
      [&](int row) { select_streamed(p, cluster, cta, Row(p, row)); });
}

extern "C" __global__ void __launch_bounds__(THREADS, KS_CTAS_PER_SM) keysieve_topk(const __grid_constant__ Params p) {
  clear_histogram();
  if constexpr (HINTED) {
    if (threadIdx.x < THREADS / 2) smem().hinted[threadIdx.x] = 0;
    __syncthreads();
  }
  if constexpr (CLUSTER > 1) Cluster::init_mbarriers();
  if constexpr (PDL) {
    prefetch_params(p, smem().unused);
    ptx::pdl_wait();
    if (SHARE != Share::outliers && p.release_early) ptx::pdl_launch_dependents();
  }

  Cta cta;
  Cluster cluster{cta};
  if constexpr (SHARE == Share::outliers) {
    select_outliers(p, cluster, cta);
  } else if constexpr (SHARE == Share::marking) {
    const Row row(p, blockIdx.x % p.rows);
    const int segment = blockIdx.x / p.rows;
    if (row.length > max(int(p.marked_floor), segment * TILE)) mark_segment(p, cta, row, segment);
  } else {
    const Row row(p, blockIdx.x / CLUSTER);
    if (SHARE == Share::others && row.length > p.outlier_floor && row.length > outlier_limit(p)) return;
    if constexpr (SHARE == Share::filtered) {
      if (row.length > p.longest_whole) return select_filtered(p, cta, row);
      if (threadIdx.x == 0) p.to_fallback[row.index] = 0;
    }
    if constexpr (SHARE == Share::marked) {
      if (row.length > p.marked_floor) return select_marked(p, cta, row);
    }
    if constexpr (CLUSTER > 1) {
      select_row(p, cluster, cta, row);
    } else {
      select_row(p, cta, cta, row);
    }
  }
}
