// 64 heads of a latent, which take the MMA's 64-wide side. Their sums fill two warpgroups, each with half the dims.
// The first warpgroup also computes the weights, for both.
#pragma once
#include "ops/attention/sm90/config.cuh"

// The logits of this thread's two heads, turned into weights that are packed in pairs of keys.
struct WideWeights {
  float tops[2] = {minus_infinity(), minus_infinity()}, totals[2] = {};

  KS_INLINE void add_tile(const Fragment& at, u32 stage, float scale) {
    Shared& s = shared();
    const Operand queries(s.queries[0]), keys(s.tiles[stage].panels[0]);
    float logits[KEYS / 2];
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * KEY_PANELS; ++step) {
      const int offset = step / 4 * sizeof(Panel<KEYS>) + step % 4 * 32;
      ptx::wgmma<INPUT>(logits, queries + offset, keys + offset, step);
    }
    ptx::wgmma_commit();
    const u64 live = *reinterpret_cast<const u64*>(s.live[stage]);
    math_barrier();  // the other warpgroup has finished with the last tile's weights
    ptx::wgmma_wait<0>();
    ptx::pin(logits);

#pragma unroll
    for (float& logit : logits) logit *= scale;
    if (~live) {
      const u64 mine = live >> 2 * at.quad_lane;
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) logits[i] = mine >> (i / 4 * 8 + i % 2) & 1 ? logits[i] : minus_infinity();
    }
    float tile_tops[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = minus_infinity();
#pragma unroll
      for (int j = 0; j < 8; ++j) top = fmaxf(top, fmaxf(logits[4 * j + 2 * half], logits[4 * j + 2 * half + 1]));
      top = fmaxf(top, across_lanes(top, 1));
      tile_tops[half] = fmaxf(top, across_lanes(top, 2));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Rescale by(tops[half], tile_tops[half]);
      const int line = at.row + 8 * half;
      if (at.quad_lane == 0) s.exchange[line][0] = by.decay;
      totals[half] *= by.decay;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float* two = logits + 4 * j + 2 * half;
        const float a = ptx::exp2(two[0] - by.anchor), b = ptx::exp2(two[1] - by.anchor);
        totals[half] += a + b;
        s.weights[0].at<u32>(Panel<LINES>::offset(line, j) + 4 * at.quad_lane) = ptx::pack<INPUT>(a, b);
      }
    }
    ptx::fence_proxy_async();
  }
};

KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int DIMS = VALUE_DIM / 2;
  Shared& s = shared();
  const Fragment at;
  const int team = uniform(threadIdx.x / WARPGROUP);
  const Operand weights(s.weights[0]);
  WideWeights softmax;
  float sums[DIMS / 2] = {};

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = s.ring.stage(tile);
    s.ring.wait_until_full(tile);
    ptx::fence_proxy_async();
    team == 0 ? softmax.add_tile(at, stage, scale) : math_barrier();
    math_barrier();

    const float decays[2] = {s.exchange[at.row][0], s.exchange[at.row + 8][0]};
    if (warp::vote(decays[0] != 1.0f || decays[1] != 1.0f)) {
#pragma unroll
      for (int i = 0; i < DIMS / 2; ++i) sums[i] *= decays[i / 2 % 2];
    }
    const Operand values(s.tiles[stage].panels[team * (DIMS / 64)]);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      ptx::wgmma<INPUT, false, true>(sums, weights + step * 32, values + step * 16 * 128, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    s.ring.mark_empty(tile);
  }

  math_barrier();  // no warp still reads the tiles that `partial` overlays
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = at.row + 8 * half;
    float total = softmax.totals[half];
    total += across_lanes(total, 1), total += across_lanes(total, 2);
    if (team == 0 && at.quad_lane == 0) s.partial.states[line] = {softmax.tops[half], total};
    float2* to = reinterpret_cast<float2*>(s.partial.sums[line] + team * DIMS) + at.quad_lane;
#pragma unroll
    for (int j = 0; j < DIMS / 8; ++j) to[4 * j] = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
  }
}
