// The warpgroup of weigh.cu that sums the queries' gradients. While its MMAs run, it stores the weights and notes each
// key's `Bound`.
#pragma once
#include "ops/attention/backward/sm90/ring.cuh"

constexpr int GROUP_PLANES = 2 * GROUP / PLANE_LINES;

KS_INLINE void store_fragments(const Params& p, const Item& item, const Stage& lines) {
  const int thread = ptx::afresh(threadIdx.x) % WARPGROUP, matrix = thread % 32 / 8;
  const u32 from = lines[0].address() + Panel<KEYS>::offset(matrix / 2 * 8 + thread % 8, thread / 32 * 2 + matrix % 2);
#pragma unroll 1
  for (int panel = 0; panel < KEY_PANELS; ++panel) {
    uint4* to = p.fragments_of(item.row, panel) + 2 * GROUP * 8 * item.group + thread;
#pragma unroll
    for (int step = 0; step < 2 * GROUP / 16; ++step)
      ptx::store_evicting_first(to + step * WARPGROUP, ptx::ldmatrix<true>(from + (panel * KEYS + 16 * step) * 128));
  }
}

// A warp takes 16 entries, and a quad two of those: `at.row` and `at.row + 8`. Gives the most that this group adds to
// the first one's key in a quad's even lanes, and to the second one's in its odd lanes.
KS_INLINE float store_weights(const Params& p, const Item& item, int tile, const Fragment& at) {
  Shared& s = shared();
  float most[2] = {};
#pragma unroll
  for (int plane = 0; plane < GROUP_PLANES; ++plane) {
    uint4* to = p.weights_of(item.row, GROUP_PLANES * item.group + plane) + 4 * (KEYS * tile + at.row) + at.quad_lane;
    const float2* largest = reinterpret_cast<const float2*>(s.largest + PLANE_LINES * plane) + at.quad_lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = Weights::offset(PLANE_LINES * plane + warp::lane(), 2 * at.warp + half);
      const uint4 vector = ptx::ldmatrix<true>(s.weights.address() + offset);
      ptx::store_evicting_first(to + 32 * half, vector);
      const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        most[half] = fmaf(fabsf(low_of(pairs[n])), largest[4 * n].x, most[half]);
        most[half] = fmaf(fabsf(high_of(pairs[n])), largest[4 * n].y, most[half]);
      }
    }
  }
  const bool odd = at.quad_lane % 2;
  const float of_pair = (odd ? most[1] : most[0]) + across_lanes(odd ? most[0] : most[1], 1);
  return of_pair + across_lanes(of_pair, 2);
}

// The sums are [dims, heads]. Lanes with neighbouring dims trade values, so that every store fills whole sectors.
KS_INLINE void store_d_q(const Params& p, const Item& item, const float (&sums)[KEY_PANELS][GROUP / 2]) {
  const Fragment at(ptx::afresh(threadIdx.x));
  const bool odd = at.row % 2;
#pragma unroll
  for (int n = 0; n < GROUP / 4; ++n) {
    const int head = GROUP * item.group + n / 2 * 8 + 2 * at.quad_lane + n % 2;
    u32* to = reinterpret_cast<u32*>(p.d_q.at(item.row, head)) + (at.row + 7 * odd) / 2;
#pragma unroll
    for (int panel = 0; panel < KEY_PANELS; ++panel) {
      const float upper = sums[panel][n / 2 * 4 + n % 2], lower = sums[panel][n / 2 * 4 + n % 2 + 2];
      const float theirs = across_lanes(odd ? upper : lower, 4);
      const u32 pair = ptx::pack<INPUT>(odd ? theirs : upper, odd ? lower : theirs);
      if (HEADS % GROUP == 0 || head < HEADS) to[32 * panel] = pair;
    }
  }
}

KS_INLINE void sum_for_queries(const Params& p) {
  Shared& s = shared();
  const Fragment at;
  u32 turn = 0, handed = 0;
  for_own_items(p, [&](const Item& item) {
    s.pipeline.consumer_wait(turn);
    if (item.summary.tallied) store_fragments(p, item, s.stages[s.pipeline.stage(turn)]);
    s.pipeline.consumer_release(turn++);

    float sums[KEY_PANELS][GROUP / 2] = {};
#pragma unroll 1
    for (int tile = 0, tiles = item.tiles(); tile < tiles; ++tile) {
      const int slot = ptx::load_once(p.sorted_of(item.row) + KEYS * tile + at.row + at.quad_lane % 2 * 8);
      const Operand keys(s.stages[s.pipeline.stage(turn)][0]), d_products(s.weights);
      s.pipeline.consumer_wait(turn);
      s.weighed.consumer_wait(handed);
#pragma unroll
      for (auto& of_panel : sums) ptx::pin(of_panel);
      ptx::wgmma_fence();
#pragma unroll
      for (int n = 0; n < KEYS / 16 * KEY_PANELS; ++n) {
        const int panel = n % KEY_PANELS, step = n / KEY_PANELS;
        ptx::wgmma<INPUT, true>(sums[panel], keys + (panel * KEYS + 16 * step) * 128, d_products + 32 * step, true);
      }
      ptx::wgmma_commit();
      const float most = GROUPS * store_weights(p, item, tile, at);
      ptx::wgmma_wait<0>();
#pragma unroll
      for (auto& of_panel : sums) ptx::pin(of_panel);
      s.pipeline.consumer_release(turn++);
      s.weighed.consumer_release(handed++);
      if (slot >= 0 && at.quad_lane < 2) atomicMax(&p.bounds[slot].most, size_bits(__float_as_uint(most)));
    }
    store_d_q(p, item, sums);
  });
}
