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
    s.pipeline.consumer_wait(turn);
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
    s.scored.arrive(turn), s.weighed.arrive(turn), turn = turn.next();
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

  // Hands over a row's last weights, with what normalises its sums. The fence would wait for stores to global memory,
  // so those come last.
  KS_INLINE void finish(const Params& p, const Row& row, const WideSoftmax& softmax) const {
    const Fragment at(ptx::afresh(threadIdx.x));
    const Turn next = turn.next();
    const auto end = [&](int half) {
      const Head line = row.head_at(at.row + 8 * half);
      const float sink = p.sinks.data && line.exists ? p.sinks.real(line.head) : minus_infinity();
      return Ending(softmax.tops[half], softmax.total(half), sink);
    };
    const Ending endings[] = {end(0), end(1)};
    shared().pipeline.producer_acquire(next);
    if (at.quad_lane == 0) shared().factors[next.stage][pair_of(at)] = {endings[0].factor, endings[1].factor};
    shared().weighed.arrive(turn);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Head line = row.head_at(at.row + 8 * half);
      if (line.exists && at.quad_lane == 0) endings[half].write(p, ptx::afresh(line.row), line.head, 0);
    }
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
        s.pipeline.consumer_wait(turn);
        multiply(logits);
        s.scored.arrive(turn);
        const Fragment at(ptx::afresh(threadIdx.x));
        const u64* live = BUNDLED ? masks_of(turn.stage, at.warp) : reinterpret_cast<const u64*>(s.live[turn.stage]);
        softmax.weigh(at, logits, {live[0], live[BUNDLE > 4]}, p.scale, decays);
        if (at.quad_lane == 0) s.factors[turn.stage][pair_of(at)] = {decays[0], decays[1]};
        if (HAS_ROPE) s.scored.wait(turn);
        softmax.store(logits, s.tiles[turn.stage][LAST]);
        left == 1 ? finish(p, row, softmax) : s.weighed.arrive(turn);
      }
    }
  }
};
