// The warpgroup that computes S = Q Kᵀ and P. With Q in registers, its WGMMAs read half as much shared memory.
#pragma once
#include "kernels/sm90/attention_fwd/persistent/storage.cuh"
#include "kernels/sm90/attention_fwd/softmax_wide.cuh"

struct QkConsumer {
  uint4 queries[HELD_STEPS];
  State iter;

  KS_INLINE void take_queries() {
    SharedStorage& s = smem();
    const u32 thread = u32(ptx::recompute(threadIdx.x)) % WARPGROUP, m = thread / 32 * 16 + thread % 16,
              half = thread / 16 % 2;
    s.pipeline.consumer_wait(iter);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      SwizzleAtom<TILE_M>& atom = s.tiles[iter.stage][step / 4];
      const int offset = SwizzleAtom<TILE_M>::offset(m, half) ^ step % 4 * 32;
      if (step < HELD_STEPS) {
        queries[step % HELD_STEPS] = ptx::ldmatrix<false>(atom.address() + offset);
      } else {
        s.queries[step % HELD_STEPS].at(m, half) = atom.at<uint4>(offset);
      }
    }
    ptx::fence_proxy_async();
    ptx::named_barrier(QK_BARRIER, WARPGROUP);
    s.s_ready.arrive(iter), s.p_ready.arrive(iter), iter = iter.next();
  }

  KS_INLINE void multiply(WideSoftmax::Logits& logits) {
    const SmemDescriptor keys(smem().tiles[iter.stage][0]);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const u64 some = keys + (step / 4 * ATOM_BYTES + step % 4 * 32);
      if (step < HELD_STEPS) {
        ptx::wgmma<INPUT>(logits, queries[step % HELD_STEPS], some, step);
      } else {
        ptx::wgmma<INPUT>(logits, smem().queries[step % HELD_STEPS].operand(), some, true);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(logits);
  }

  // Hands over a row's last P, with what normalises O. The fence would wait for global stores, so those come last.
  KS_INLINE void finish(const Params& p, const Row& row, const WideSoftmax& softmax) const {
    const Fragment at(ptx::recompute(threadIdx.x));
    const State next = iter.next();
    const auto end = [&](int half) {
      const Head m = row.head_at(at.row + 8 * half);
      const float sink = p.sinks.data && m.exists ? p.sinks.real(m.head) : minus_infinity();
      return Normalizer(softmax.maxes[half], softmax.row_sum(half), sink);
    };
    const Normalizer norms[] = {end(0), end(1)};
    smem().pipeline.producer_acquire(next);
    if (at.quad_lane == 0) smem().factors[next.stage][pair_of(at)] = {norms[0].factor, norms[1].factor};
    smem().p_ready.arrive(iter);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Head m = row.head_at(at.row + 8 * half);
      if (m.exists && at.quad_lane == 0) norms[half].write(p, ptx::recompute(m.row), m.head, 0);
    }
  }

  KS_INLINE void run(const Params& p) {
    SharedStorage& s = smem();
#pragma unroll 1
    for (Row row(p); row.exists(p); row.advance(p)) {
      take_queries();
      WideSoftmax softmax;
#pragma unroll 1
      for (int left = uniform(row.tiles()); left > 0; --left, iter = iter.next()) {
        WideSoftmax::Logits logits;
        float alphas[2];
        s.pipeline.consumer_wait(iter);
        multiply(logits);
        s.s_ready.arrive(iter);
        const Fragment at(ptx::recompute(threadIdx.x));
        const u64* live = GROUPED ? masks_of(iter.stage, at.warp) : reinterpret_cast<const u64*>(s.live[iter.stage]);
        softmax.update(at, logits, {live[0], live[Q_GROUP > 4]}, p.scale, alphas);
        if (at.quad_lane == 0) s.factors[iter.stage][pair_of(at)] = {alphas[0], alphas[1]};
        if (HAS_ROPE) s.s_ready.wait(iter);
        softmax.store(logits, s.tiles[iter.stage][LAST]);
        left == 1 ? finish(p, row, softmax) : s.p_ready.arrive(iter);
      }
    }
  }
};
