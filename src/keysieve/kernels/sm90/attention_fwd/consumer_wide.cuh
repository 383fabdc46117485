// The consumers for 64 heads of a latent, which take WGMMA's M side. Each of two warpgroups accumulates half the dims
// of O. The first also computes S and P, for both.
#pragma once
#include "kernels/sm90/attention_fwd/storage.cuh"
#include "kernels/sm90/attention_fwd/softmax_wide.cuh"

KS_INLINE void softmax_tile(const Fragment& at, WideSoftmax& softmax, u32 stage, float scale) {
  SharedStorage& s = smem();
  const SmemDescriptor queries(s.queries[0]), keys(s.tiles[stage].atoms[0]);
  WideSoftmax::Logits logits;
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * KEY_ATOMS; ++step) {
    const int offset = step / 4 * sizeof(SwizzleAtom<KEYS>) + step % 4 * 32;
    ptx::wgmma<INPUT>(logits, queries + offset, keys + offset, step);
  }
  ptx::wgmma_commit();
  const u64 live = *reinterpret_cast<const u64*>(s.live[stage]);
  consumer_sync();  // the other warpgroup has finished with the last tile's P
  ptx::wgmma_wait<0>();
  ptx::pin(logits);

  float alphas[2];
  softmax.update(at, logits, {live, live}, scale, alphas);
  if (at.quad_lane == 0) s.exchange[at.row][0] = alphas[0], s.exchange[at.row + 8][0] = alphas[1];
  softmax.store(logits, s.probs[0]);
  ptx::fence_proxy_async();
}

KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int DIMS = WideAccumulator::DIMS;
  SharedStorage& s = smem();
  const Fragment at;
  const int wg = uniform(threadIdx.x / WARPGROUP);
  WideSoftmax softmax;
  WideAccumulator acc;

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = s.pipeline.stage(tile);
    s.pipeline.consumer_wait(tile);
    wg == 0 ? softmax_tile(at, softmax, stage, scale) : consumer_sync();
    consumer_sync();
    acc.add({s.exchange[at.row][0], s.exchange[at.row + 8][0]}, s.probs[0], s.tiles[stage].atoms[wg * (DIMS / 64)]);
    acc.wait();
    s.pipeline.consumer_release(tile);
  }

  consumer_sync();  // no warp still reads the tiles that `partial` overlays
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int m = at.row + 8 * half;
    const float row_sum = softmax.row_sum(half);
    if (wg == 0 && at.quad_lane == 0) s.partial.states[m] = {softmax.maxes[half], row_sum};
    float2* to = reinterpret_cast<float2*>(s.partial.acc[m] + wg * DIMS) + at.quad_lane;
#pragma unroll
    for (int j = 0; j < DIMS / 8; ++j) to[4 * j] = {acc.values[4 * j + 2 * half], acc.values[4 * j + 2 * half + 1]};
  }
}
