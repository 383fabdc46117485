// The warpgroup that turns keys into weights. With the queries in registers, its MMAs read half as much shared memory.
#pragma once
#include "ops/attention/sm90/persistent/ring.cuh"
#include "ops/attention/sm90/wide_softmax.cuh"

struct Scorer {
  uint4 queries[HELD_STEPS];
  Turn turn;

  KS_INLINE void take_queries() {
    Shared& s = shared();
    const u32 thread = u32(ptx::afresh(threadIdx.x)) % WARPGROUP, line = thread / 32 * 16 + thread % 16,
              half = thread / 16 % 2;
    turn.wait(s.ring.full);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      Panel<LINES>& panel = s.tiles[turn.stage][step / 4];
      const int offset = Panel<LINES>::offset(line, half) ^ step % 4 * 32;
      if (step < HELD_STEPS) {
        queries[step % HELD_STEPS] = ptx::ldmatrix<false>(panel.address() + offset);
      } else {
        s.queries[step % HELD_STEPS].at(line, half) = panel.at<uint4>(offset);
      }
    }
    ptx::fence_proxy_async();
    ptx::named_barrier(SCORER_BARRIER, WARPGROUP);
    turn.arrive(s.scored), turn.arrive(s.weighed), turn = turn.next();
  }

  KS_INLINE void multiply(WideSoftmax::Logits& logits) {
    const Operand keys(shared().tiles[turn.stage][0]);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const u64 some = keys + (step / 4 * PANEL_BYTES + step % 4 * 32);
      if (step < HELD_STEPS) {
        ptx::wgmma<INPUT>(logits, queries[step % HELD_STEPS], some, step);
      } else {
        ptx::wgmma<INPUT>(logits, shared().queries[step % HELD_STEPS].operand(), some, true);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(logits);
  }

  KS_INLINE void finish(const Params& p, const Row& row, const WideSoftmax& softmax) const {
    const Fragment at(ptx::afresh(threadIdx.x));
    const Turn next = turn.next();
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Head line = row.head_at(at.row + 8 * half);
      const float sink = p.sinks.data && line.exists ? p.sinks.real(line.head) : minus_infinity();
      const Ending ending(softmax.tops[half], softmax.total(half), sink);
      if (line.exists && at.quad_lane == 0) ending.write(p, ptx::afresh(line.row), line.head, 0);
      factors[half] = ending.factor;
    }
    Turn{next.stage, next.parity ^ 1}.wait(shared().ring.empty);
    if (at.quad_lane == 0) shared().factors[next.stage][pair_of(at)] = {factors[0], factors[1]};
  }

  KS_INLINE void run(const Params& p) {
    Shared& s = shared();
#pragma unroll 1
    for (Row row(p); row.exists(p); row.advance(p)) {
      take_queries();
      WideSoftmax softmax;
#pragma unroll 1
      for (int left = uniform(row.tiles()); left > 0; --left, turn = turn.next()) {
        WideSoftmax::Logits logits;
        float decays[2];
        turn.wait(s.ring.full);
        ptx::fence_proxy_async();
        multiply(logits);
        turn.arrive(s.scored);
        const Fragment at(ptx::afresh(threadIdx.x));
        const u64* live = BUNDLED ? masks_of(turn.stage, at.warp) : reinterpret_cast<const u64*>(s.live[turn.stage]);
        softmax.weigh(at, logits, {live[0], live[BUNDLE > 4]}, p.scale, decays);
        if (at.quad_lane == 0) s.factors[turn.stage][pair_of(at)] = {decays[0], decays[1]};
        if (HAS_ROPE) turn.wait(s.scored);
        softmax.store(logits, s.tiles[turn.stage][LAST]);
        ptx::fence_proxy_async();
        if (left == 1) finish(p, row, softmax);
        turn.arrive(s.weighed);
      }
    }
  }
};
