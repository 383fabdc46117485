// Up to 32 heads over 16-bit keys, which the tensor cores read straight from the tile.
#pragma once
#include "ops/attention/sm90/softmax.cuh"

// Each of the TOGETHER KV heads has its own panels, and its own run of the lines.
KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int RUN = LINES / TOGETHER, PANEL_BYTES = sizeof(Panel<KEYS>);
  const auto run_of = [](auto& pairs, int kv_head) -> auto& {
    return reinterpret_cast<float (*)[RUN / 2]>(pairs)[kv_head];
  };
  Shared& s = shared();
  const Operand queries(s.queries[0]), weights(s.weights[0]);
  NarrowSoftmax softmax;
  const Fragment& at = softmax.at;

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = s.pipeline.stage(tile);
    const Operand keys(s.tiles[stage].panels[0]);
    s.pipeline.consumer_wait(tile);
    NarrowSoftmax::Pairs logits;
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < 4 * KEY_PANELS * TOGETHER; ++n) {
      const int kv_head = n % TOGETHER, step = n / TOGETHER, panel = step / 4, along = step % 4 * 32;
      ptx::wgmma<INPUT>(run_of(logits, kv_head), keys + ((kv_head * KEY_PANELS + panel) * PANEL_BYTES + along),
                        queries + ((panel * LINES + kv_head * RUN) * 128 + along), step);
    }
    ptx::wgmma_commit();
    const u32 live = s.live[stage][at.warp] >> at.row % 8;
    ptx::wgmma_wait<0>();
    ptx::pin(logits);

#pragma unroll
    for (int i = 0; i < 2 * NarrowSoftmax::MINE; ++i)
      logits[i] = live >> i / 2 % 2 * 8 & 1 ? logits[i] * scale : minus_infinity();
    softmax.weigh(logits);
#pragma unroll
    for (int n = 0; n < NarrowSoftmax::MINE; ++n) {
      const u32 pair = ptx::pack<INPUT>(logits[softmax.entry(n, 0)], logits[softmax.entry(n, 1)]);
      const u32 offset = Panel<LINES>::offset(softmax.head(n), 2 * at.warp) + at.row % 8 * 2;
      s.weights[0].at<u16>(offset) = pair, s.weights[0].at<u16>(offset ^ 16) = pair >> 16;
    }
    ptx::fence_proxy_async();
    math_barrier();

    softmax.pin_sums();
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < KEYS / 16 * VALUE_PANELS * TOGETHER; ++n) {
      const int step = n / (VALUE_PANELS * TOGETHER), panel = n % (VALUE_PANELS * TOGETHER),
                kv_head = panel / VALUE_PANELS;
      ptx::wgmma<INPUT, true>(run_of(softmax.sums[panel % VALUE_PANELS], kv_head),
                              keys + ((FIRST_VALUE_PANEL + panel) * PANEL_BYTES + step * 16 * 128),
                              weights + (kv_head * RUN * 128 + step * 32), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    softmax.pin_sums();
    s.pipeline.consumer_release(tile);
  }
  softmax.write_partial([&](int, int half) { return at.row + 8 * half; });
}
