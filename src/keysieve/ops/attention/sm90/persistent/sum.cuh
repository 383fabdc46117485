// The two warpgroups, or teams, that each sum half the dims of the values, and keep the ring full.
#pragma once
#include "ops/attention/sm90/persistent/load.cuh"
#include "ops/attention/sm90/wide_softmax.cuh"

// Neighbouring lanes trade pairs of 16-bit values, so that every store fills whole sectors.
template <ptx::Input TYPE>
KS_INLINE void store_halves(const WideSums& sums, int half, float factor, char* to, bool wanted) {
  const int quad_lane = warp::lane() % 4, odd = quad_lane % 2;
  uint2* first = reinterpret_cast<uint2*>(to) + ptx::afresh(2 * odd + quad_lane / 2);
#pragma unroll
  for (int j = 0; j < WideSums::DIMS / 16; ++j) {
    const float* v = sums.values + 8 * j + 2 * half;
    const u32 a = ptx::pack<TYPE>(v[0] * factor, v[1] * factor), b = ptx::pack<TYPE>(v[4] * factor, v[5] * factor);
    const u32 theirs = warp::from_lane(odd ? a : b, warp::lane() ^ 1);
    if (wanted) first[4 * j] = {odd ? theirs : a, odd ? b : theirs};
  }
}

KS_INLINE void store_sums(const Params& p, const Row& row, int team, const WideSums& sums, const float2* factors) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Fragment at(ptx::afresh(threadIdx.x));
    const Head line = row.head_at(at.row + 8 * half);
    const float factor = half ? factors[pair_of(at)].y : factors[pair_of(at)].x;
    char* out = p.out.at(line.row - p.offset, line.head);
    if (p.out.type == Strided::BF16) {
      store_halves<ptx::Input::bf16>(sums, half, factor, out + 2 * team * WideSums::DIMS, line.exists);
    } else if (p.out.type == Strided::FP16) {
      store_halves<ptx::Input::fp16>(sums, half, factor, out + 2 * team * WideSums::DIMS, line.exists);
    } else if (line.exists) {
      float2* to = reinterpret_cast<float2*>(out + 4 * team * WideSums::DIMS) + at.quad_lane;
#pragma unroll
      for (int j = 0; j < WideSums::DIMS / 8; ++j)
        to[4 * j] = {sums.values[4 * j + 2 * half] * factor, sums.values[4 * j + 2 * half + 1] * factor};
    }
  }
}

// A weight of 0 does not hide a NaN or an infinity in a key that only a neighbour chose. Such a bundle is done again.
KS_INLINE void report_sums(const Params& p, const Row& row, const WideSums& sums) {
  float zero = 0.0f;
#pragma unroll
  for (float value : sums.values) zero = fmaf(value, 0.0f, zero);
  const bool finite = !warp::vote(zero != 0.0f);
  if (warp::lane() == 0) reinterpret_cast<char*>(&p.verdicts[row.row].summed)[ptx::afresh(threadIdx.x) / 32] = finite;
}

KS_INLINE void sum_rows(const Params& p, int team) {
  Shared& s = shared();
  Loader loader(p, team);
  WideSums sums;
  Turn turn;
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES; ++stage) loader.refill(stage);
#pragma unroll 1
  for (Row row(p); row.exists(p); row.advance(p)) {
#pragma unroll 1
    for (int tile = -1, tiles = uniform(row.tiles()); tile < tiles; ++tile, turn = turn.next()) {
      if (tile <= 0) s.scored.wait(turn);  // the others were waited for a turn ahead
      s.weighed.wait(turn);
      // Waiting for the next tile's logits puts these MMAs beside their softmax, when the tensor cores would be idle.
      if (tile >= 0 && tile + 1 < tiles) s.scored.wait(turn.next());
      auto& panels = s.tiles[turn.stage];
      if (tile >= 0)
        sums.add(s.factors[turn.stage][pair_of(ptx::afresh(threadIdx.x))], panels[LAST], panels[team * TEAM_PANELS],
                 tile > 0);
      sums.wait();
      s.pipeline.consumer_release(turn);
      // The first team refills only what it alone has read. The second also overwrites the weights.
      team ? s.pipeline.producer_acquire(turn.other_round()) : ptx::named_barrier(FIRST_TEAM_BARRIER, WARPGROUP);
      loader.refill(turn.stage);
    }
    if (BUNDLED) report_sums(p, row, sums);
    store_sums(p, row, team, sums, s.factors[turn.stage]);
  }
}
