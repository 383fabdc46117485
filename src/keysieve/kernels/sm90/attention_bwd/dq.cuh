// The dQ warpgroup of bwd_dq.cu. While its WGMMAs run, it stores dS and P, and raises each key's `Bound`.
#pragma once
#include "kernels/sm90/attention_bwd/producer.cuh"

// The sums are [dims, heads]. Lanes with neighbouring dims trade values, so that every store fills whole sectors.
KS_INLINE void store_dq(const Params& p, const WorkTile& work, const float (&acc)[KEY_ATOMS][GROUP / 2]) {
  const Fragment at(ptx::recompute(threadIdx.x));
  const bool odd = at.row % 2;
#pragma unroll
  for (int n = 0; n < GROUP / 4; ++n) {
    const int head = GROUP * work.group + n / 2 * 8 + 2 * at.quad_lane + n % 2;
    u32* to = reinterpret_cast<u32*>(p.d_q.at(work.row, head)) + (at.row + 7 * odd) / 2;
#pragma unroll
    for (int atom = 0; atom < KEY_ATOMS; ++atom) {
      const float upper = acc[atom][n / 2 * 4 + n % 2], lower = acc[atom][n / 2 * 4 + n % 2 + 2];
      const float theirs = shfl_xor(odd ? upper : lower, 4);
      const u32 pair = ptx::pack<INPUT>(odd ? theirs : upper, odd ? lower : theirs);
      if (HEADS % GROUP == 0 || head < HEADS) to[32 * atom] = pair;
    }
  }
}

KS_INLINE void run_dq(const Params& p) {
  SharedStorage& s = smem();
  const Fragment at;
  const float2* max_abs = reinterpret_cast<const float2*>(s.max_abs) + at.quad_lane;
  u32 iter = 0, ds_iter = 0;
  each_work_tile(p, [&](const WorkTile& work) {
    s.pipeline.consumer_wait(iter);
#pragma unroll 1
    for (int atom = 0; work.summary.in_smem && atom < KEY_ATOMS; ++atom)
      store_fragments<false>(p, work.row, work.group, atom, at.warp, s.stages[s.pipeline.stage(iter)][atom]);
    s.pipeline.consumer_release(iter++);

    float acc[KEY_ATOMS][GROUP / 2] = {};
#pragma unroll 1
    for (int tile = 0, tiles = work.tiles(); tile < tiles; ++tile) {
      const int slot = ptx::load_once(p.sorted_of(work.row) + KEYS * tile + at.row + at.quad_lane % 2 * 8);
      const SmemDescriptor keys(s.stages[s.pipeline.stage(iter)][0]), ds(s.ds_p);
      s.pipeline.consumer_wait(iter);
      s.ds_ready.consumer_wait(ds_iter);
#pragma unroll
      for (auto& of_atom : acc) ptx::pin(of_atom);
      ptx::wgmma_fence();
#pragma unroll
      for (int n = 0; n < KEYS / 16 * KEY_ATOMS; ++n) {
        const int atom = n % KEY_ATOMS, step = n / KEY_ATOMS;
        ptx::wgmma<INPUT, true>(acc[atom], keys + (atom * KEYS + 16 * step) * 128, ds + 32 * step, true);
      }
      ptx::wgmma_commit();
      const float most = FOR_KEYS ? store_ds_p<4>(p, work.row, work.group, tile, at, s.ds_p, max_abs) : 0.0f;
      ptx::wgmma_wait<0>();
#pragma unroll
      for (auto& of_atom : acc) ptx::pin(of_atom);
      s.pipeline.consumer_release(iter++);
      s.ds_ready.consumer_release(ds_iter++);
      if (FOR_KEYS) raise_bound(p, slot, most);
    }
    store_dq(p, work, acc);
  });
}
