// Up to 16 heads of a packed latent. The tile holds the records as the cache does, and codes
// become fp16 in registers, which is exact and takes one instruction for two. The scales stay in fp32: they multiply
// the logits of each 64 dims, and the weights.
//
// fp16 has little range, so the queries are scaled by a power of two for each head, and the weights are lifted by the
// key's largest scale. Any bf16 query and any fp32 scale then keep their precision.
#pragma once
#include "ops/attention/sm90/softmax.cuh"

constexpr int CODE_PANELS = QUANTIZED / 64;

// Rewrites the queries that meet codes as fp16, and in the order in which `ldmatrix` hands out the codes: dims 4 t + e
// and 4 t + 2 + e of every 16 at places 2 t + e and 8 + 2 t + e. Leaves in `exchange` what undoes a head's scaling.
KS_INLINE void narrow_queries() {
  constexpr int PER_LINE = WARPGROUP / LINES, RUNS = (4 * CODE_PANELS + PER_LINE - 1) / PER_LINE;
  Shared& s = shared();
  const int line = threadIdx.x / PER_LINE;
  const auto run_at = [&](int n) { return int(threadIdx.x % PER_LINE + n * PER_LINE); };
  const auto chunk = [&](int run, int half) -> uint4& {
    return s.queries[run / 4].at<uint4>(Panel<LINES>::offset(line, run % 4 * 2 + half));
  };
  uint4 held[RUNS][2] = {};
  float largest = 0.0f;
#pragma unroll
  for (int n = 0; n < 2 * RUNS; ++n) {
    uint4& v = held[n / 2][n % 2];
    if (run_at(n / 2) < 4 * CODE_PANELS) v = chunk(run_at(n / 2), n % 2);
    const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (u32 word : words)
      largest = fmaxf(largest, fmaxf(fabsf(__uint_as_float(word << 16)), fabsf(__uint_as_float(word & 0xffff0000u))));
  }
#pragma unroll
  for (int mask = 1; mask < PER_LINE; mask *= 2) largest = fmaxf(largest, across_lanes(largest, mask));
  const int shift = min(12 - exponent_of(largest), 126);
  const auto narrow = [gain = power_of_two(shift)](u32 word) {
    return ptx::pack<ptx::Input::fp16>(__uint_as_float(word << 16) * gain, __uint_as_float(word & 0xffff0000u) * gain);
  };
#pragma unroll
  for (int n = 0; n < RUNS; ++n) {
    if (run_at(n) >= 4 * CODE_PANELS) break;
    const uint4 a = held[n][0], b = held[n][1];
    chunk(run_at(n), 0) = {narrow(a.x), narrow(a.z), narrow(b.x), narrow(b.z)};
    chunk(run_at(n), 1) = {narrow(a.y), narrow(a.w), narrow(b.y), narrow(b.w)};
  }
  if (threadIdx.x % PER_LINE == 0) s.exchange[line][0] = power_of_two(-shift);
  ptx::fence_proxy_async();
  math_barrier();
}

// One key's scales.
struct Scales {
  float of_group[SCALE_GROUPS];

  KS_INLINE Scales(const unsigned char* record) {
    const uint4 v = *reinterpret_cast<const uint4*>(record + SCALES_IN_RECORD);
#pragma unroll
    for (int group = 0; group < SCALE_GROUPS; ++group) of_group[group] = scale_from(v, group);
  }

  KS_INLINE float of_panel(int panel) const { return of_group[panel * SCALE_GROUPS / CODE_PANELS]; }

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
KS_INLINE void load_keys(u32 address, int panel, uint4 (&steps)[4]) {
#pragma unroll
  for (int step = 0; step < 4; step += panel < CODE_PANELS ? 2 : 1) {
    if (panel == CODE_PANELS) {
      steps[step] = ptx::ldmatrix<false>(address + TAIL_AT + 32 * step);
    } else {
      const uint4 codes = ptx::ldmatrix<false>(address + 64 * panel + 16 * step);
      const uint2 a = ptx::e4m3_to_fp16(codes.x), b = ptx::e4m3_to_fp16(codes.y);
      const uint2 c = ptx::e4m3_to_fp16(codes.z), d = ptx::e4m3_to_fp16(codes.w);
      steps[step] = {a.x, b.x, a.y, b.y}, steps[step + 1] = {c.x, d.x, c.y, d.y};
    }
  }
}

// This warp's 16 of a panel's dims for all keys, transposed. A thread gets dims 2 g and 2 g + 1 of the codes.
KS_INLINE void load_values(u32 tile, int panel, int warp, uint4 (&steps)[4]) {
  const int lane = warp::lane(), place = panel < CODE_PANELS ? lane % 16 : lane / 16 * 8 + lane % 8;
  const u32 record = tile + (place % 2 ? partner(place / 2) : place / 2) * RECORD;
#pragma unroll
  for (int step = 0; step < 4; step += panel < CODE_PANELS ? 2 : 1) {
    if (panel == CODE_PANELS) {
      steps[step] = ptx::ldmatrix<true>(record + 16 * step * RECORD + TAIL_AT + 32 * warp + lane / 8 % 2 * 16);
    } else {
      const uint4 codes = ptx::ldmatrix<true>(record + (16 * step + lane / 16 * 16) * RECORD + 64 * panel + 16 * warp);
      const auto by_dim = [](u32 two_keys) { return ptx::e4m3_to_fp16(__byte_perm(two_keys, 0, 0x3120)); };
      const uint2 a = by_dim(codes.x), b = by_dim(codes.y), c = by_dim(codes.z), d = by_dim(codes.w);
      steps[step] = {a.x, a.y, b.x, b.y}, steps[step + 1] = {c.x, c.y, d.x, d.y};
    }
  }
}

// Starts one panel's MMAs, and waits for the panel before it. The tail is bf16.
template <int COUNT>
KS_INLINE void multiply(float (&sums)[COUNT], int panel, uint4 (&steps)[4], Operand other, bool add) {
#pragma unroll
  for (uint4& step : steps) ptx::pin(step);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    panel < CODE_PANELS ? ptx::wgmma<ptx::Input::fp16>(sums, steps[step], other + 32 * step, add || step)
                        : ptx::wgmma<ptx::Input::bf16>(sums, steps[step], other + 32 * step, add || step);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

KS_INLINE void attend_tiles(int tiles, float scale) {
  constexpr int MINE = NarrowSoftmax::MINE;
  Shared& s = shared();
  NarrowSoftmax softmax;
  const Fragment& at = softmax.at;
  const int g = at.row % 8, lane = warp::lane();
  narrow_queries();
  float unscale[MINE];
#pragma unroll
  for (int n = 0; n < MINE; ++n) unscale[n] = s.exchange[softmax.head(n)][0];
  math_barrier();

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
    for (int panel = 0; panel < KEY_PANELS; ++panel) {
      load_keys(row_address, panel, steps[panel % 2]);
      multiply(products[panel % 2], panel, steps[panel % 2], s.queries[panel], false);
      if (panel == 0) continue;
      auto& earlier = products[(panel - 1) % 2];
      ptx::pin(earlier);
#pragma unroll
      for (int i = 0; i < 2 * MINE; ++i) logits[i] = fmaf(earlier[i], scales[i / 2 % 2].of_panel(panel - 1), logits[i]);
      ptx::pin(logits);
    }
    ptx::wgmma_wait<0>();
    auto& last = products[(KEY_PANELS - 1) % 2];
    ptx::pin(last);

#pragma unroll
    for (int i = 0; i < 2 * MINE; ++i) {
      if (!TAIL_BYTES) logits[i] = fmaf(last[i], scales[i / 2 % 2].of_panel(CODE_PANELS - 1), logits[i]);
      const float logit = fmaf(logits[i], unscale[i / 4 * 2 + i % 2], TAIL_BYTES ? last[i] : 0.0f) * scale;
      logits[i] = live >> (i / 2 % 2 ? partner(g) : g) & 1 ? logit : minus_infinity();
    }
    softmax.weigh(logits, {scales[0].lift(), scales[1].lift()});
#pragma unroll
    for (int n = 0; n < MINE; ++n) {
      const u32 offset = Panel<LINES>::offset(softmax.head(n), 2 * at.warp + g / 4) + g % 4 * 4;
      const float a = logits[softmax.entry(n, 0)], b = logits[softmax.entry(n, 1)];
#pragma unroll
      for (int group = 0; group < SCALE_GROUPS; ++group)
        s.weights[group].at<u32>(offset) =
            ptx::pack<ptx::Input::fp16>(a * scales[0].of_group[group], b * scales[1].of_group[group]);
      if (VALUE_PANELS > CODE_PANELS) s.weights[WEIGHT_PANELS - 1].at<u32>(offset) = ptx::pack<ptx::Input::bf16>(a, b);
    }
    ptx::fence_proxy_async();
    const u32 tile_address = ptx::shared_address(s.tiles + stage);
    load_values(tile_address, 0, at.warp, steps[0]);
    math_barrier();

    softmax.pin_sums();
#pragma unroll
    for (int panel = 0; panel < VALUE_PANELS; ++panel) {
      if (panel > 0) load_values(tile_address, panel, at.warp, steps[panel % 2]);
      const int group = panel < CODE_PANELS ? panel * SCALE_GROUPS / CODE_PANELS : WEIGHT_PANELS - 1;
      multiply(softmax.sums[panel], panel, steps[panel % 2], s.weights[group], true);
    }
    s.pipeline.consumer_release(tile);
    ptx::wgmma_wait<0>();
    softmax.pin_sums();
  }
  softmax.write_partial(
      [&](int panel, int half) { return panel < CODE_PANELS ? 16 * at.warp + 2 * g + half : at.row + 8 * half; });
}
