// The consumer for up to 32 heads over 16-bit keys, which WGMMA reads straight from the tile.
#pragma once
#include "kernels/sm90/attention_fwd/softmax_narrow.cuh"

// Each of the CTA's KV heads has its own atoms, and its own run of the tile's rows.
KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int RUN = TILE_M / CTA_KV_HEADS, ATOM_BYTES = sizeof(SwizzleAtom<KEYS>);
  const auto run_of = [](auto& pairs, int kv_head) -> auto& {
    return reinterpret_cast<float (*)[RUN / 2]>(pairs)[kv_head];
  };
  SharedStorage& s = smem();
  const SmemDescriptor queries(s.queries[0]), probs(s.probs[0]);
  NarrowSoftmax softmax;
  const Fragment& at = softmax.at;

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = s.pipeline.stage(tile);
    const SmemDescriptor keys(s.tiles[stage].atoms[0]);
    s.pipeline.consumer_wait(tile);
    NarrowSoftmax::Pairs logits;
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < 4 * KEY_ATOMS * CTA_KV_HEADS; ++n) {
      const int kv_head = n % CTA_KV_HEADS, step = n / CTA_KV_HEADS, atom = step / 4, along = step % 4 * 32;
      ptx::wgmma<INPUT>(run_of(logits, kv_head), keys + ((kv_head * KEY_ATOMS + atom) * ATOM_BYTES + along),
                        queries + ((atom * TILE_M + kv_head * RUN) * 128 + along), step);
    }
    ptx::wgmma_commit();
    const u32 live = s.live[stage][at.warp] >> at.row % 8;
    ptx::wgmma_wait<0>();
    ptx::pin(logits);

#pragma unroll
    for (int i = 0; i < 2 * NarrowSoftmax::THREAD_HEADS; ++i)
      logits[i] = live >> i / 2 % 2 * 8 & 1 ? logits[i] * scale : minus_infinity();
    softmax.update(logits);
#pragma unroll
    for (int n = 0; n < NarrowSoftmax::THREAD_HEADS; ++n) {
      const u32 pair = ptx::pack<INPUT>(logits[softmax.entry(n, 0)], logits[softmax.entry(n, 1)]);
      const u32 offset = SwizzleAtom<TILE_M>::offset(softmax.head(n), 2 * at.warp) + at.row % 8 * 2;
      s.probs[0].at<u16>(offset) = pair, s.probs[0].at<u16>(offset ^ 16) = pair >> 16;
    }
    ptx::fence_proxy_async();
    consumer_sync();

    softmax.pin_acc();
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < KEYS / 16 * VALUE_ATOMS * CTA_KV_HEADS; ++n) {
      const int step = n / (VALUE_ATOMS * CTA_KV_HEADS), atom = n % (VALUE_ATOMS * CTA_KV_HEADS),
                kv_head = atom / VALUE_ATOMS;
      ptx::wgmma<INPUT, true>(run_of(softmax.acc[atom % VALUE_ATOMS], kv_head),
                              keys + ((FIRST_VALUE_ATOM + atom) * ATOM_BYTES + step * 16 * 128),
                              probs + (kv_head * RUN * 128 + step * 32), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    softmax.pin_acc();
    s.pipeline.consumer_release(tile);
  }
  softmax.write_partial([&](int, int half) { return at.row + 8 * half; });
}
