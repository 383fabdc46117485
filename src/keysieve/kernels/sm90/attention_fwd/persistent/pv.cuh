// The two warpgroups that each accumulate half the dims of O = P V, and keep the pipeline full.
#pragma once
#include "kernels/sm90/attention_fwd/persistent/producer.cuh"
#include "kernels/sm90/attention_fwd/softmax_wide.cuh"

// Neighbouring lanes trade pairs of 16-bit values, so that every store fills whole sectors.
template <ptx::Input TYPE>
KS_INLINE void store_halves(const WideAccumulator& acc, int half, float factor, char* to, bool wanted) {
  const int quad_lane = warp::lane() % 4, odd = quad_lane % 2;
  uint2* first = reinterpret_cast<uint2*>(to) + ptx::recompute(2 * odd + quad_lane / 2);
#pragma unroll
  for (int j = 0; j < WideAccumulator::DIMS / 16; ++j) {
    const float* v = acc.values + 8 * j + 2 * half;
    const u32 a = ptx::pack<TYPE>(v[0] * factor, v[1] * factor), b = ptx::pack<TYPE>(v[4] * factor, v[5] * factor);
    const u32 theirs = warp::shfl(odd ? a : b, warp::lane() ^ 1);
    if (wanted) first[4 * j] = {odd ? theirs : a, odd ? b : theirs};
  }
}

KS_INLINE void store_output(const Params& p, const Row& row, int wg, const WideAccumulator& acc,
                            const float2* factors) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Fragment at(ptx::recompute(threadIdx.x));
    const Head m = row.head_at(at.row + 8 * half);
    const float factor = half ? factors[pair_of(at)].y : factors[pair_of(at)].x;
    char* out = p.out.at(m.row - p.offset, m.head);
    if (p.out.type == Strided::BF16) {
      store_halves<ptx::Input::bf16>(acc, half, factor, out + 2 * wg * WideAccumulator::DIMS, m.exists);
    } else if (p.out.type == Strided::FP16) {
      store_halves<ptx::Input::fp16>(acc, half, factor, out + 2 * wg * WideAccumulator::DIMS, m.exists);
    } else if (m.exists) {
      float2* to = reinterpret_cast<float2*>(out + 4 * wg * WideAccumulator::DIMS) + at.quad_lane;
#pragma unroll
      for (int j = 0; j < WideAccumulator::DIMS / 8; ++j)
        to[4 * j] = {acc.values[4 * j + 2 * half] * factor, acc.values[4 * j + 2 * half + 1] * factor};
    }
  }
}

// A weight of 0 does not hide a NaN or an infinity in a key that only a neighbour chose. Such a query group is done
// again.
KS_INLINE void report_finite(const Params& p, const Row& row, const WideAccumulator& acc) {
  float zero = 0.0f;
#pragma unroll
  for (float value : acc.values) zero = fmaf(value, 0.0f, zero);
  const bool finite = !warp::ballot(zero != 0.0f);
  if (warp::lane() == 0)
    reinterpret_cast<char*>(&p.statuses[row.row].finite)[ptx::recompute(threadIdx.x) / 32] = finite;
}

KS_INLINE void run_pv(const Params& p, int wg) {
  SharedStorage& s = smem();
  Producer producer(p, wg);
  WideAccumulator acc;
  State iter;
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES; ++stage) producer.refill(stage);
#pragma unroll 1
  for (Row row(p); row.exists(p); row.advance(p)) {
#pragma unroll 1
    for (int tile = -1, tiles = uniform(row.tiles()); tile < tiles; ++tile, iter = iter.next()) {
      if (tile <= 0) s.s_ready.wait(iter);  // the others were waited for an iteration ahead
      s.p_ready.wait(iter);
      // Waiting for the next tile's logits puts these MMAs beside their softmax, when the tensor cores would be idle.
      if (tile >= 0 && tile + 1 < tiles) s.s_ready.wait(iter.next());
      auto& atoms = s.tiles[iter.stage];
      if (tile >= 0)
        acc.add(s.factors[iter.stage][pair_of(ptx::recompute(threadIdx.x))], atoms[LAST], atoms[wg * WG_ATOMS],
                tile > 0);
      acc.wait();
      s.pipeline.consumer_release(iter);
      // The first warpgroup refills only what it alone has read. The second also overwrites P.
      wg ? s.pipeline.producer_acquire(iter.other_round()) : ptx::named_barrier(FIRST_WG_BARRIER, WARPGROUP);
      producer.refill(iter.stage);
    }
    if (GROUPED) report_finite(p, row, acc);
    store_output(p, row, wg, acc, s.factors[iter.stage]);
  }
}
