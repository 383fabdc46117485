// Loading a warpgroup's queries, so placed that each lane of a quad gets a run of LANE_COLUMNS (row, head) pairs.
#pragma once
#include "kernels/sm90/token_scores/storage.cuh"

constexpr int LANE_COLUMNS = COLUMNS / 4;

// Calls `meanwhile()` while the copies are in flight. Rows from `rows` on, and heads that are not given, are zeros.
template <class Meanwhile>
KS_INLINE void load_queries(const Params& p, int wg, int first, int rows, Meanwhile meanwhile) {
  ptx::named_barrier(1 + wg, WARPGROUP);  // no warp still multiplies by the last group's
  const int chunk = threadIdx.x % 8;
#pragma unroll 4
  for (int column = threadIdx.x % WARPGROUP / 8; column < COLUMNS; column += WARPGROUP / 8) {
    const int flat = column % 8 / 2 * LANE_COLUMNS + column / 8 * 2 + column % 2;
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      ptx::cp_async_16(smem().queries[wg][atom].address() + SwizzleAtom<COLUMNS>::offset(column, chunk),
                       p.q.at(first + flat / HEADS, flat % HEADS) + 128 * atom + 16 * chunk,
                       flat / HEADS < rows && flat % HEADS < GIVEN_HEADS);
    }
  }
  meanwhile();
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
  ptx::named_barrier(1 + wg, WARPGROUP);
}

// Starts the MMAs of a tile's keys with one of PARTS equal parts of the queries.
template <int PARTS>
KS_INLINE void multiply_part(float (&products)[COLUMNS / 2 / PARTS], int wg, u32 stage, int part) {
  const SmemDescriptor keys(smem().keys[stage][0]), queries(smem().queries[wg][0]);
#pragma unroll
  for (int step = 0; step < 4 * ATOMS; ++step) {
    const int atom = step / 4, along = step % 4 * 32, q_row = atom * COLUMNS + part * COLUMNS / PARTS;
    ptx::wgmma<INPUT>(products, keys + (atom * KEYS * 128 + along), queries + (q_row * 128 + along), step);
  }
  ptx::wgmma_commit();
}
