// dK + dV = [dS | P]ᵀ [Q; dO] for one row and a span of the dims, added to the keys' fixed-point accumulators in L2 by
// TMA reductions. All rows do one span before the next starts, so that its accumulators stay in L2. Every warp loads,
// multiplies and sends its own keys; there is no producer.
#include "kernels/sm90/attention_bwd/params.cuh"

constexpr int SPAN = KS_SPAN, SPAN_DIMS = 64 * SPAN;  // in atoms
constexpr int WARPGROUPS = KS_WARPGROUPS;             // warpgroups, which take the tiles in turn

struct SharedStorage {
  SwizzleAtom<QDO_ROWS> qdo[SPAN];
  float2 added[WARPGROUPS][KEYS]
              [SPAN_DIMS / 2 + 4];  // padded, so that the stores for four keys miss each other's banks
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

// A quad's two entries of a tile.
struct Entries {
  uint4 ds_p[PLANES][2];
  int slots[2];

  KS_INLINE void load(const Params& p, int row, int first_entry) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = first_entry + 8 * half;
      slots[half] = ptx::load_once(p.sorted_of(row) + entry);
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane)
        ds_p[plane][half] = ptx::load_evicting_first(p.ds_p_of(row, plane) + 4 * entry + threadIdx.x % 4);
    }
  }

  KS_INLINE void multiply(float (&acc)[SPAN][32], const SwizzleAtom<QDO_ROWS> (&qdo)[SPAN]) const {
    uint4 steps[2 * PLANES];
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const auto& [upper, lower] = ds_p[plane];
      steps[2 * plane] = {upper.x, lower.x, upper.y, lower.y}, ptx::pin(steps[2 * plane]);
      steps[2 * plane + 1] = {upper.z, lower.z, upper.w, lower.w}, ptx::pin(steps[2 * plane + 1]);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < 2 * PLANES * SPAN; ++n) {
      const int atom = n % SPAN, step = n / SPAN;
      ptx::wgmma<INPUT, true>(acc[atom], steps[step], SmemDescriptor(qdo[atom]) + step * 16 * 128, step);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
};

// Each warp stages and sends its own 16 keys, so none waits for another.
extern "C" __global__ void __launch_bounds__(WARPGROUPS* WARPGROUP)
    keysieve_bwd_dkv_atomic(const __grid_constant__ Params p) {
  SharedStorage& s = ptx::shared_memory<SharedStorage>();
  const int row = blockIdx.x % p.rows, first_atom = blockIdx.x / p.rows * SPAN;
  const Summary summary = p.summaries[row];
  const int live = uniform(summary.in_smem ? 0 : summary.live), wg = uniform(threadIdx.x / WARPGROUP);
  if (!live) return;

#pragma unroll 1
  for (int r = threadIdx.x / 8; r < QDO_ROWS; r += WARPGROUPS * WARPGROUP / 8)
    p.load_qdo_row(row, r, first_atom, s.qdo, r);
  const Fragment at;
  Entries entries;
  if (KEYS * wg < live) entries.load(p, row, KEYS * wg + at.row);
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
  __syncthreads();

#pragma unroll 1
  for (int first = KEYS * wg; first < live; first += KEYS * WARPGROUPS) {
    const Bound upper = p.bounds[max(entries.slots[0], 0)], lower = p.bounds[max(entries.slots[1], 0)];
    const int sent = at.quad_lane > 1 ? -1 : at.quad_lane ? entries.slots[1] : entries.slots[0];
    float acc[SPAN][32];
    entries.multiply(acc, s.qdo);
    const float inverse_scale[] = {upper.inverse_scale(), lower.inverse_scale()};
    if (first + KEYS * WARPGROUPS < live) entries.load(p, row, first + KEYS * WARPGROUPS + at.row);
#pragma unroll
    for (auto& of_atom : acc) to_fixed_point(of_atom, inverse_scale);  // while the last tile's are still being sent

    auto* added = s.added[wg] + at.row;
    ptx::tma_wait_until_read();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 16 * SPAN; ++n)
      added[n % 2 * 8][n / 2 * 4 + at.quad_lane] = {acc[n / 16][n % 16 * 2], acc[n / 16][n % 16 * 2 + 1]};
    ptx::fence_proxy_async();
    __syncwarp();
    if (sent >= 0)
      ptx::tma_add(p.fixed.row_ptr(sent) + 64 * first_atom, ptx::shared_address(added[8 * at.quad_lane]),
                   4 * SPAN_DIMS);
  }
  ptx::tma_wait_until_read();
}
