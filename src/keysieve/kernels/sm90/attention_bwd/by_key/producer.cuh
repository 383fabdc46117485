// The third warpgroup of kernel.cu: two warps that gather the queries, and two that store dQ.
#pragma once
#include "kernels/sm90/attention_bwd/by_key/storage.cuh"

// A lane has one tile row of each step.
KS_INLINE void produce(const Params& p, const WorkTile& work, int half) {
  SharedStorage& s = smem();
  const int own = 32 * half + warp::lane();
  int next = work.steps ? work.entry_of(p, work.first_of(0) + own) : -1;
  PipelineState<STAGES> at;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, at = at.next()) {
    const u32 m = work.first_of(step) + own, row = BY_PICK ? u32(next) / p.picks : next;
    const int head = next < 0 ? -1 : int((row * KV_HEADS + work.kv_head) * GROUP + m % GROUP);
    const auto [lse, delta, seen, oldest] = head < 0 ? float4{} : p.stats[head];
    if (step + 1 < work.steps) next = work.entry_of(p, m + work.stride);
    s.pipeline.producer_acquire(at);
#pragma unroll 2
    for (int round = 0; round < 32 / 4; ++round) {
      const int lane = 4 * round + warp::lane() / 8, chunk = warp::lane() % 8, theirs = warp::shfl(head, lane);
      const i64 from = i64(max(theirs, 0)) * DIM + 8 * chunk;
      const int offset = SwizzleAtom<TILE_M>::offset(32 * half + lane, chunk);
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom) {
        ptx::cp_async_16(s.q[at.stage][atom].address() + offset, p.q + from + 64 * atom, theirs >= 0);
        ptx::cp_async_16(s.d_out[at.stage][atom].address() + offset, p.d_out + from + 64 * atom, theirs >= 0);
      }
    }
    s.pipeline.producer_expect_copies(at);
    const auto within = [&](float position) { return min(max(int(position) - work.first, 0), TILE_KEYS); };
    const int masked = warp::ballot(seen < work.limit || oldest > work.first);
    RowStats& stats = s.stats[at.stage];
    stats.lse[own] = lse, stats.delta[own] = delta, stats.span[own] = within(oldest) | within(seen) << 16;
    if (warp::lane() == 0) stats.masked[half] = masked;
    s.pipeline.producer_commit(at);
  }
  ptx::cp_async_wait_all();
}

// Each pick has a partial dQ of its own.
KS_INLINE void store_partials(const Params& p, const WorkTile& work, int step) {
  SharedStorage& s = smem();
  const int first = work.first_of(step);
  const int picks[] = {work.entry_of(p, first + warp::lane()), work.entry_of(p, first + 32 + warp::lane())};
  s.dq_written.wait(step);
#pragma unroll 4
  for (int round = 0; round < TILE_M / 2; ++round) {
    const int row = 2 * round + warp::lane() / 16, chunk = warp::lane() % 16;
    const int pick = warp::shfl(round < 16 ? picks[0] : picks[1], row % 32);
    const uint4 dims =
        s.dq.partial[step % WARPGROUPS][chunk / 8].at<uint4>(SwizzleAtom<TILE_M>::offset(row, chunk % 8));
    if (pick >= 0) p.dq_partials[(i64(pick) * GROUP + u32(first + row) % GROUP) * (DIM / 8) + chunk] = dims;
  }
  s.dq_read.arrive(step);
}

// A request's tiles of keys add to a step's fp32 dQ in the order of their positions, which `turns` counts. Another
// request may share the step, but it adds zeros to this one's tile rows.
KS_INLINE void add_in_turn(const Params& p, const WorkTile& work, int step) {
  SharedStorage& s = smem();
  const int first = work.first_of(step), tile = u32(first) / TILE_M, own = u32(work.first) / TILE_KEYS;
  int* turn = p.turns + (tile + work.request) * KV_HEADS + work.kv_head;
  if (warp::lane() == 0 && first < work.before) ptx::wait_for_turn(turn, own);
  __syncwarp();
  s.dq_written.wait(step);
  if (warp::lane() == 0) {
    float* to = p.dq_sums + i64(tile * KV_HEADS + work.kv_head) * (TILE_M * DIM);
    ptx::tma_add(to, ptx::shared_address(s.dq.added), sizeof s.dq.added);
    ptx::tma_wait_until_read();
  }
  s.dq_read.arrive(step);
  if (warp::lane() == 0) ptx::pass_turn(turn, own + 1);
}

// Each serves one consumer warpgroup, so that it has two steps' time for its waits.
KS_INLINE void store_dq(const Params& p, const WorkTile& work, int warpgroup) {
#pragma unroll 1
  for (int step = warpgroup; step < work.steps; step += WARPGROUPS)
    BY_PICK ? store_partials(p, work, step) : add_in_turn(p, work, step);
}
