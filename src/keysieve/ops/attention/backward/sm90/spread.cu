// A block works out what one row adds to a span of its keys' dims, and has TMA add that to their integers. All rows do
// one span before the next starts, so that its integers stay in L2.
#include "ops/attention/backward/sm90/listed.cuh"

constexpr int SPAN = KS_SPAN, SPAN_DIMS = 64 * SPAN;  // in panels
constexpr int TEAMS = KS_TEAMS;                       // warpgroups, which take the tiles in turn

struct Shared {
  Panel<LINES> lines[SPAN];
  float2 added[TEAMS][KEYS][SPAN_DIMS / 2 + 4];  // padded, so that the stores for four keys miss each other's banks
};

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and spread.cu disagree on the shared memory layout");

// A quad's two entries of a tile.
struct Entries {
  uint4 weights[PLANES][2];
  int slots[2];

  KS_INLINE void load(const Params& p, int row, int first_entry) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = first_entry + 8 * half;
      slots[half] = ptx::load_once(p.sorted_of(row) + entry);
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane)
        weights[plane][half] = ptx::load_evicting_first(p.weights_of(row, plane) + 4 * entry + threadIdx.x % 4);
    }
  }

  KS_INLINE void multiply(float (&sums)[SPAN][32], const Panel<LINES> (&lines)[SPAN]) const {
    uint4 steps[2 * PLANES];
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const auto& [upper, lower] = weights[plane];
      steps[2 * plane] = {upper.x, lower.x, upper.y, lower.y}, ptx::pin(steps[2 * plane]);
      steps[2 * plane + 1] = {upper.z, lower.z, upper.w, lower.w}, ptx::pin(steps[2 * plane + 1]);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < 2 * PLANES * SPAN; ++n) {
      const int panel = n % SPAN, step = n / SPAN;
      ptx::wgmma<INPUT, true>(sums[panel], steps[step], Operand(lines[panel]) + step * 16 * 128, step);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
};

// Leaves the integers' bits in place of the sums.
KS_INLINE void round_to_units(float (&sums)[32], const float (&units)[2]) {
  ptx::pin(sums);
#pragma unroll
  for (int n = 0; n < 32; ++n) sums[n] = __uint_as_float(__float2int_rn(sums[n] * units[n / 2 % 2]));
  ptx::pin(sums);
}

// Each warp stages and sends its own 16 keys, so none waits for another.
extern "C" __global__ void __launch_bounds__(TEAMS* WARPGROUP) keysieve_spread(const __grid_constant__ Params p) {
  Shared& s = ptx::shared_memory<Shared>();
  const int row = blockIdx.x % p.rows, first_panel = blockIdx.x / p.rows * SPAN;
  const Summary summary = p.summaries[row];
  const int live = uniform(summary.tallied ? 0 : summary.live), team = uniform(threadIdx.x / WARPGROUP);
  if (!live) return;

#pragma unroll 1
  for (int line = threadIdx.x / 8; line < LINES; line += TEAMS * WARPGROUP / 8)
    p.load_line(row, line, first_panel, s.lines, line);
  const Fragment at;
  Entries entries;
  if (KEYS * team < live) entries.load(p, row, KEYS * team + at.row);
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
  __syncthreads();

#pragma unroll 1
  for (int first = KEYS * team; first < live; first += KEYS * TEAMS) {
    const Bound upper = p.bounds[max(entries.slots[0], 0)], lower = p.bounds[max(entries.slots[1], 0)];
    const int sent = at.quad_lane > 1 ? -1 : at.quad_lane ? entries.slots[1] : entries.slots[0];
    float sums[SPAN][32];
    entries.multiply(sums, s.lines);
    const float units[] = {upper.units(), lower.units()};
    if (first + KEYS * TEAMS < live) entries.load(p, row, first + KEYS * TEAMS + at.row);
#pragma unroll
    for (auto& of_panel : sums) round_to_units(of_panel, units);  // while the last tile's are still being sent

    auto* added = s.added[team] + at.row;
    ptx::tma_wait_until_read();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 16 * SPAN; ++n)
      added[n % 2 * 8][n / 2 * 4 + at.quad_lane] = {sums[n / 16][n % 16 * 2], sums[n / 16][n % 16 * 2 + 1]};
    ptx::fence_proxy_async();
    __syncwarp();
    if (sent >= 0)
      ptx::tma_add(p.integers.line(sent) + 64 * first_panel, ptx::shared_address(added[8 * at.quad_lane]),
                   4 * SPAN_DIMS);
  }
  ptx::tma_wait_until_read();
}
