// The dQ warpgroup of bwd_dq.cu. While its WGMMAs run, it stores dS and P, and raises each key's `Bound`.
#pragma once
#include "kernels/sm90/attention_bwd/producer.cuh"

constexpr int GROUP_PLANES = 2 * GROUP / PLANE_ROWS;

KS_INLINE void store_fragments(const Params& p, const WorkTile& work, const Stage& qdo) {
  const int thread = ptx::recompute(threadIdx.x) % WARPGROUP, matrix = thread % 32 / 8;
  const u32 from =
      qdo[0].address() + SwizzleAtom<KEYS>::offset(matrix / 2 * 8 + thread % 8, thread / 32 * 2 + matrix % 2);
#pragma unroll 1
  for (int atom = 0; atom < KEY_ATOMS; ++atom) {
    uint4* to = p.fragments_of(work.row, atom) + 2 * GROUP * 8 * work.group + thread;
#pragma unroll
    for (int step = 0; step < 2 * GROUP / 16; ++step)
      ptx::store_evicting_first(to + step * WARPGROUP, ptx::ldmatrix<true>(from + (atom * KEYS + 16 * step) * 128));
  }
}

// A warp takes 16 entries, and a quad two of those: `at.row` and `at.row + 8`. Gives the most that this group adds to
// the first one's key in a quad's even lanes, and to the second one's in its odd lanes.
KS_INLINE float store_ds_p(const Params& p, const WorkTile& work, int tile, const Fragment& at) {
  SharedStorage& s = smem();
  float most[2] = {};
#pragma unroll
  for (int plane = 0; plane < GROUP_PLANES; ++plane) {
    uint4* to = p.ds_p_of(work.row, GROUP_PLANES * work.group + plane) + 4 * (KEYS * tile + at.row) + at.quad_lane;
    const float2* max_abs = reinterpret_cast<const float2*>(s.max_abs + PLANE_ROWS * plane) + at.quad_lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = DsPTile::offset(PLANE_ROWS * plane + warp::lane(), 2 * at.warp + half);
      const uint4 vector = ptx::ldmatrix<true>(s.ds_p.address() + offset);
      ptx::store_evicting_first(to + 32 * half, vector);
      const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        most[half] = fmaf(fabsf(low_of(pairs[n])), max_abs[4 * n].x, most[half]);
        most[half] = fmaf(fabsf(high_of(pairs[n])), max_abs[4 * n].y, most[half]);
      }
    }
  }
  const bool odd = at.quad_lane % 2;
  const float of_pair = (odd ? most[1] : most[0]) + shfl_xor(odd ? most[0] : most[1], 1);
  return of_pair + shfl_xor(of_pair, 2);
}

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
  u32 iter = 0, ds_iter = 0;
  each_work_tile(p, [&](const WorkTile& work) {
    s.pipeline.consumer_wait(iter);
    if (work.summary.in_smem) store_fragments(p, work, s.stages[s.pipeline.stage(iter)]);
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
      const float most = FOR_KEYS ? GROUPS * store_ds_p(p, work, tile, at) : 0.0f;
      ptx::wgmma_wait<0>();
#pragma unroll
      for (auto& of_atom : acc) ptx::pin(of_atom);
      s.pipeline.consumer_release(iter++);
      s.ds_ready.consumer_release(ds_iter++);
      if (FOR_KEYS && slot >= 0 && at.quad_lane < 2) atomicMax(&p.bounds[slot].most, abs_bits(__float_as_uint(most)));
    }
    store_dq(p, work, acc);
  });
}
