// 64 heads of a latent, which take the MMA's 64-wide side. Their sums fill two warpgroups, each with half the dims.
// The first warpgroup also computes the weights, for both.
#pragma once
#include "ops/attention/sm90/block.cuh"
#include "ops/attention/sm90/wide_softmax.cuh"

KS_INLINE void weigh_tile(const Fragment& at, WideSoftmax& softmax, u32 stage, float scale) {
  Shared& s = shared();
  const Operand queries(s.queries[0]), keys(s.tiles[stage].panels[0]);
  WideSoftmax::Logits logits;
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

  float decays[2];
  softmax.weigh(at, logits, {live, live}, scale, decays);
  if (at.quad_lane == 0) s.exchange[at.row][0] = decays[0], s.exchange[at.row + 8][0] = decays[1];
  softmax.store(logits, s.weights[0]);
  ptx::fence_proxy_async();
}

KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int DIMS = WideSums::DIMS;
  Shared& s = shared();
  const Fragment at;
  const int team = uniform(threadIdx.x / WARPGROUP);
  WideSoftmax softmax;
  WideSums sums;

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = s.pipeline.stage(tile);
    s.pipeline.consumer_wait(tile);
    team == 0 ? weigh_tile(at, softmax, stage, scale) : math_barrier();
    math_barrier();
    sums.add({s.exchange[at.row][0], s.exchange[at.row + 8][0]}, s.weights[0],
             s.tiles[stage].panels[team * (DIMS / 64)]);
    sums.wait();
    s.pipeline.consumer_release(tile);
  }

  math_barrier();  // no warp still reads the tiles that `partial` overlays
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = at.row + 8 * half;
    const float total = softmax.total(half);
    if (team == 0 && at.quad_lane == 0) s.partial.states[line] = {softmax.tops[half], total};
    float2* to = reinterpret_cast<float2*>(s.partial.sums[line] + team * DIMS) + at.quad_lane;
#pragma unroll
    for (int j = 0; j < DIMS / 8; ++j) to[4 * j] = {sums.values[4 * j + 2 * half], sums.values[4 * j + 2 * half + 1]};
  }
}
