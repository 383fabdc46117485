// The producer for FP8 latents and 64 heads. It upcasts the keys to bf16 on their way into the tile.
#pragma once
#include "kernels/sm90/attention_fwd/fp8_key.cuh"
#include "kernels/sm90/attention_fwd/producer.cuh"

KS_INLINE Fp8Key load_round(const Producer& g, Key found, int round) {
  const char* record = g.of_round(found.first, round);
  return {{record, Fp8Key::SCALES_APART ? g.of_round(found.second, round) : nullptr}, g.chunk};
}

KS_INLINE void prefetch(Key found) {
  if (!found.first) return;
#pragma unroll
  for (int at = 0; at < STORED_BYTES; at += 256)
    ptx::prefetch_l2(found.first + min(at + warp::lane() / WARP_KEYS * 128, STORED_BYTES - 1));
  if (EXPONENT_SCALES && warp::lane() < WARP_KEYS) ptx::prefetch_l2(found.second);
}

// Packed keys pass through registers, which hold two rounds. L2 takes the longer wait for the tiles after those.
KS_INLINE void dequantize_tiles(const Producer& g) {
  SharedStorage& s = smem();
  Key now = g.find(0), next = g.find(1);
  Fp8Key held[2] = {load_round(g, now, 0), load_round(g, now, 1)};
  prefetch(now), prefetch(next);
  const int tiles = g.finder.count_tiles();
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    s.pipeline.producer_acquire(tile);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      held[round % 2].each_chunk(g.chunk, [&](int atom, int chunk, uint4 values) {
        s.tiles[s.pipeline.stage(tile)].atoms[atom].at<uint4>(SwizzleAtom<KEYS>::offset(g.row(round), chunk)) = values;
      });
      if (round == ROUNDS - 1) g.commit(tile, now);
      held[round % 2] = load_round(g, round + 2 < ROUNDS ? now : next, (round + 2) % ROUNDS);
    }
    now = next, next = g.find(tile + 2);
    prefetch(next);
  }
}
