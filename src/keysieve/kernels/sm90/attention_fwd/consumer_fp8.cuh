// The consumer for up to 16 heads of an FP8 latent. The tile holds the records as the cache does. They are upcast to
// fp16 in registers, which is exact and takes one instruction for two. The scales stay in fp32, and multiply S and P.
//
// fp16 has little range, so Q is scaled by a power of two for each head, and P is lifted by the key's largest scale.
// Any bf16 query and any fp32 scale then keep their precision.
#pragma once
#include "kernels/sm90/attention_fwd/softmax_narrow.cuh"

constexpr int CODE_ATOMS = QUANTIZED / 64;

// Rewrites the queries that meet codes as fp16, and in the order in which `ldmatrix` hands out the codes: dims 4 t + e
// and 4 t + 2 + e of every 16 at places 2 t + e and 8 + 2 t + e. Leaves in `exchange` what undoes a head's scaling.
KS_INLINE void queries_to_fp16() {
  constexpr int PER_ROW = WARPGROUP / TILE_M, RUNS = (4 * CODE_ATOMS + PER_ROW - 1) / PER_ROW;
  SharedStorage& s = smem();
  const int m = threadIdx.x / PER_ROW;
  const auto run_at = [&](int n) { return int(threadIdx.x % PER_ROW + n * PER_ROW); };
  const auto chunk = [&](int run, int half) -> uint4& {
    return s.queries[run / 4].at<uint4>(SwizzleAtom<TILE_M>::offset(m, run % 4 * 2 + half));
  };
  uint4 held[RUNS][2] = {};
  float largest = 0.0f;
#pragma unroll
  for (int n = 0; n < 2 * RUNS; ++n) {
    uint4& v = held[n / 2][n % 2];
    if (run_at(n / 2) < 4 * CODE_ATOMS) v = chunk(run_at(n / 2), n % 2);
    const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (u32 word : words) largest = fmaxf(largest, fmaxf(fabsf(low_of(word)), fabsf(high_of(word))));
  }
#pragma unroll
  for (int mask = 1; mask < PER_ROW; mask *= 2) largest = fmaxf(largest, shfl_xor(largest, mask));
  const int shift = min(12 - exponent_of(largest), 126);
  const auto narrow = [gain = power_of_two(shift)](u32 word) {
    return ptx::pack<ptx::Input::fp16>(low_of(word) * gain, high_of(word) * gain);
  };
#pragma unroll
  for (int n = 0; n < RUNS; ++n) {
    if (run_at(n) >= 4 * CODE_ATOMS) break;
    const uint4 a = held[n][0], b = held[n][1];
    chunk(run_at(n), 0) = {narrow(a.x), narrow(a.z), narrow(b.x), narrow(b.z)};
    chunk(run_at(n), 1) = {narrow(a.y), narrow(a.w), narrow(b.y), narrow(b.w)};
  }
  if (threadIdx.x % PER_ROW == 0) s.exchange[m][0] = power_of_two(-shift);
  ptx::fence_proxy_async();
  consumer_sync();
}

// One key's scales.
struct Scales {
  float of_group[SCALE_GROUPS];

  KS_INLINE Scales(const unsigned char* record) {
    const uint4 v = *reinterpret_cast<const uint4*>(record + SCALES_IN_RECORD);
#pragma unroll
    for (int group = 0; group < SCALE_GROUPS; ++group) of_group[group] = scale_from(v, group);
  }

  KS_INLINE float of_atom(int atom) const { return of_group[atom * SCALE_GROUPS / CODE_ATOMS]; }

  // A weight of at most 2^-lift times any of these is under 2^15.
  KS_INLINE float lift() const {
    float largest = 0x1p-64f;
#pragma unroll
    for (float scale : of_group) largest = fmaxf(largest, fabsf(scale));
    return exponent_of(largest) - 14;
  }
};

// Of a warp's 16 keys, a thread has key g and key `partner(g)`, whose weights it writes side by side. With this
// partner, no eight records that `ldmatrix` reads together share a bank.
KS_INLINE int partner(int g) { return 8 + (g ^ 4); }

// 64 dims of this warp's keys, as the four steps of an MMA. `address` is this lane's row for `ldmatrix`.
KS_INLINE void load_keys(u32 address, int atom, uint4 (&steps)[4]) {
#pragma unroll
  for (int step = 0; step < 4; step += atom < CODE_ATOMS ? 2 : 1) {
    if (atom == CODE_ATOMS) {
      steps[step] = ptx::ldmatrix<false>(address + TAIL_AT + 32 * step);
    } else {
      const uint4 codes = ptx::ldmatrix<false>(address + 64 * atom + 16 * step);
      const uint2 a = ptx::e4m3_to_fp16(codes.x), b = ptx::e4m3_to_fp16(codes.y);
      const uint2 c = ptx::e4m3_to_fp16(codes.z), d = ptx::e4m3_to_fp16(codes.w);
      steps[step] = {a.x, b.x, a.y, b.y}, steps[step + 1] = {c.x, d.x, c.y, d.y};
    }
  }
}

// This warp's 16 of an atom's dims for all keys, transposed. A thread gets dims 2 g and 2 g + 1 of the codes.
KS_INLINE void load_values(u32 tile, int atom, int warp, uint4 (&steps)[4]) {
  const int lane = warp::lane(), place = atom < CODE_ATOMS ? lane % 16 : lane / 16 * 8 + lane % 8;
  const u32 record = tile + (place % 2 ? partner(place / 2) : place / 2) * RECORD;
#pragma unroll
  for (int step = 0; step < 4; step += atom < CODE_ATOMS ? 2 : 1) {
    if (atom == CODE_ATOMS) {
      steps[step] = ptx::ldmatrix<true>(record + 16 * step * RECORD + TAIL_AT + 32 * warp + lane / 8 % 2 * 16);
    } else {
      const uint4 codes = ptx::ldmatrix<true>(record + (16 * step + lane / 16 * 16) * RECORD + 64 * atom + 16 * warp);
      const auto by_dim = [](u32 two_keys) { return ptx::e4m3_to_fp16(__byte_perm(two_keys, 0, 0x3120)); };
      const uint2 a = by_dim(codes.x), b = by_dim(codes.y), c = by_dim(codes.z), d = by_dim(codes.w);
      steps[step] = {a.x, a.y, b.x, b.y}, steps[step + 1] = {c.x, c.y, d.x, d.y};
    }
  }
}

// Starts one atom's MMAs, and waits for the atom before it. The tail is bf16.
template <int COUNT>
KS_INLINE void multiply(float (&acc)[COUNT], int atom, uint4 (&steps)[4], SmemDescriptor other, bool add) {
#pragma unroll
  for (uint4& step : steps) ptx::pin(step);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    atom < CODE_ATOMS ? ptx::wgmma<ptx::Input::fp16>(acc, steps[step], other + 32 * step, add || step)
                      : ptx::wgmma<ptx::Input::bf16>(acc, steps[step], other + 32 * step, add || step);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int THREAD_HEADS = NarrowSoftmax::THREAD_HEADS;
  SharedStorage& s = smem();
  NarrowSoftmax softmax;
  const Fragment& at = softmax.at;
  const int g = at.row % 8, lane = warp::lane();
  queries_to_fp16();
  float unscale[THREAD_HEADS];
#pragma unroll
  for (int n = 0; n < THREAD_HEADS; ++n) unscale[n] = s.exchange[softmax.head(n)][0];
  consumer_sync();

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = s.pipeline.stage(tile);
    const auto records = s.tiles[stage].records + 16 * at.warp;
    s.pipeline.consumer_wait(tile);
    const Scales scales[2] = {records[g], records[partner(g)]};
    const u32 live = s.live[stage][at.warp];
    const u32 row_address = ptx::shared_address(records[lane & 8 ? partner(lane % 8) : lane % 8]) + lane / 16 * 16;
    NarrowSoftmax::Pairs logits = {}, products[2];
    uint4 steps[2][4];
#pragma unroll
    for (int atom = 0; atom < KEY_ATOMS; ++atom) {
      load_keys(row_address, atom, steps[atom % 2]);
      multiply(products[atom % 2], atom, steps[atom % 2], s.queries[atom], false);
      if (atom == 0) continue;
      auto& earlier = products[(atom - 1) % 2];
      ptx::pin(earlier);
#pragma unroll
      for (int i = 0; i < 2 * THREAD_HEADS; ++i)
        logits[i] = fmaf(earlier[i], scales[i / 2 % 2].of_atom(atom - 1), logits[i]);
      ptx::pin(logits);
    }
    ptx::wgmma_wait<0>();
    auto& last = products[(KEY_ATOMS - 1) % 2];
    ptx::pin(last);

#pragma unroll
    for (int i = 0; i < 2 * THREAD_HEADS; ++i) {
      if (!TAIL_BYTES) logits[i] = fmaf(last[i], scales[i / 2 % 2].of_atom(CODE_ATOMS - 1), logits[i]);
      const float logit = fmaf(logits[i], unscale[i / 4 * 2 + i % 2], TAIL_BYTES ? last[i] : 0.0f) * scale;
      logits[i] = live >> (i / 2 % 2 ? partner(g) : g) & 1 ? logit : minus_infinity();
    }
    softmax.update(logits, {scales[0].lift(), scales[1].lift()});
#pragma unroll
    for (int n = 0; n < THREAD_HEADS; ++n) {
      const u32 offset = SwizzleAtom<TILE_M>::offset(softmax.head(n), 2 * at.warp + g / 4) + g % 4 * 4;
      const float a = logits[softmax.entry(n, 0)], b = logits[softmax.entry(n, 1)];
#pragma unroll
      for (int group = 0; group < SCALE_GROUPS; ++group)
        s.probs[group].at<u32>(offset) =
            ptx::pack<ptx::Input::fp16>(a * scales[0].of_group[group], b * scales[1].of_group[group]);
      if (VALUE_ATOMS > CODE_ATOMS) s.probs[P_ATOMS - 1].at<u32>(offset) = ptx::pack<ptx::Input::bf16>(a, b);
    }
    ptx::fence_proxy_async();
    const u32 tile_address = ptx::shared_address(s.tiles + stage);
    load_values(tile_address, 0, at.warp, steps[0]);
    consumer_sync();

    softmax.pin_acc();
#pragma unroll
    for (int atom = 0; atom < VALUE_ATOMS; ++atom) {
      if (atom > 0) load_values(tile_address, atom, at.warp, steps[atom % 2]);
      const int group = atom < CODE_ATOMS ? atom * SCALE_GROUPS / CODE_ATOMS : P_ATOMS - 1;
      multiply(softmax.acc[atom], atom, steps[atom % 2], s.probs[group], true);
    }
    s.pipeline.consumer_release(tile);
    ptx::wgmma_wait<0>();
    softmax.pin_acc();
  }
  softmax.write_partial(
      [&](int atom, int half) { return atom < CODE_ATOMS ? 16 * at.warp + 2 * g + half : at.row + 8 * half; });
}
