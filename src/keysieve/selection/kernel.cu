// Exact top-k with ascending output. The strategy follows each row's live length, read on the device;
// docs/topk.md explains the method.
#include "resident.cuh"
#include "streamed.cuh"

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and team.cuh disagree on the shared memory layout");
static_assert(sizeof(Params) == KS_PARAM_BYTES, "launch.py and config.cuh disagree on the parameters");

// Below this many keys beyond its fair share, a row is not worth a pooled cluster's joint latency.
constexpr int WORTH_SHARING = 65536;

template <bool MAY_STREAM>
KS_INLINE void select_alone(const Params& p, Block& block, const Row& row) {
  if (row.length <= p.k) {
    Outputs(p, row).write_whole_row();
  } else if (!MAY_STREAM || row.length <= TILE) {
    select_resident(p, block, row);
  } else if constexpr (MAY_STREAM) {
    select_streamed(p, block, block, row);
  }
}

// The cluster takes its unusually long rows together, one after another; then each block takes its own.
KS_INLINE void select_pooled(const Params& p, Block& block, Cluster& cluster) {
  const int first = blockIdx.x - cluster.rank(), peer = first + warp::lane();
  const u32 length = warp::lane() < CLUSTER && peer < p.rows ? Row(p, peer).length : 0;
  const u32 joint = warp::vote(length > warp::sum(length) * 3 / (2 * CLUSTER) + WORTH_SHARING);
#pragma unroll 1
  for (u32 left = joint; left; left &= left - 1) select_streamed(p, cluster, block, Row(p, first + __ffs(left) - 1));
  if (blockIdx.x < p.rows && !(joint >> cluster.rank() & 1)) select_alone<true>(p, block, Row(p, blockIdx.x));
}

extern "C" __global__ void __launch_bounds__(THREADS, KS_BLOCKS_PER_SM) keysieve_topk(const __grid_constant__ Params p) {
  shared().histogram[threadIdx.x] = {0, 0, 0, 0};  // a barrier precedes every strategy's first tally
  if constexpr (CLUSTER > 1) Cluster::open_mailboxes();
  if constexpr (DEPENDENT_LAUNCH) {
    // The parameters' first reads miss the constant cache. Take that wait while the earlier kernel still runs.
    const u32* words = reinterpret_cast<const u32*>(&p);
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < sizeof(Params) / sizeof(u32); i += 14) sum += words[i];
    if (threadIdx.x == 0) shared().unused[0] = sum;
    ptx::wait_for_earlier_kernels();
    if constexpr (CLUSTER > 1) ptx::release_later_kernels();
  }

  Block block;
  if constexpr (CLUSTER == 1) {
    select_alone<(LIST > 0)>(p, block, Row(p, blockIdx.x));
  } else {
    Cluster cluster{block};
    if constexpr (POOLED) {
      select_pooled(p, block, cluster);
    } else {
      const Row row(p, blockIdx.x / CLUSTER);
      if (row.length > TILE) {
        select_streamed(p, cluster, block, row);
      } else if (cluster.rank() == 0) {
        select_alone<false>(p, block, row);
      }
    }
  }
}
