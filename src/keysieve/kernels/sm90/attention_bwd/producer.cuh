// The shared memory of bwd_dq.cu, and its producer warps. A work tile takes a stage for its Q and dO, and then
// one for each tile of keys.
#pragma once
#include "kernels/sm90/attention_bwd/ds_p.cuh"

using Stage = SwizzleAtom<KEYS>[KEY_ATOMS];

struct SharedStorage {
  Stage stages[STAGES];
  DsPTile ds_p;
  alignas(8) float max_abs[2 * GROUP];  // of each row of [Q; dO]; it is handed over with `ds_p`
  Pipeline<STAGES, Route::stores_to_mma> pipeline;
  Pipeline<1, Route::stores_to_mma> ds_ready;
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// `out` does not go through the pipeline, so it is only brought to L2.
KS_INLINE void load_qdo(const Params& p, const WorkTile& work, Stage& stage) {
#pragma unroll 1
  for (int r = warp::lane() / 8; r < 2 * GROUP; r += 4) {
    p.load_qdo_row(work.row, 2 * GROUP * work.group + r, 0, stage, r);
    const int head = GROUP * work.group + r;
    if (r < GROUP && head < HEADS) ptx::prefetch_l2(p.out.at(work.row, head) + warp::lane() % 8 * 128);
  }
}

// A lane has the slots of entries `lane` and `lane + 32`. Eight lanes copy a key, and a dead one is zeros.
KS_INLINE void gather(const Params& p, const int (&slots)[2], Stage& stage) {
  const int chunk = warp::lane() % 8;
#pragma unroll 2
  for (int round = 0; round < KEYS / 4; ++round) {
    const int entry = 4 * round + warp::lane() / 8, slot = warp::shfl(round < 8 ? slots[0] : slots[1], entry % 32);
    const u16* from = p.keys.row_ptr(max(slot, 0)) + 8 * chunk;
    const u32 to = stage[0].address() + SwizzleAtom<KEYS>::offset(entry, chunk);
#pragma unroll
    for (int atom = 0; atom < KEY_ATOMS; ++atom)
      ptx::cp_async_16(to + atom * sizeof stage[0], from + 64 * atom, slot >= 0);
  }
}

// Each stage has a warp of its own. That has no other copy in flight, so it can fence its keys for the tensor cores at
// no cost to the warps that compute.
KS_INLINE void produce(const Params& p, int stage) {
  SharedStorage& s = smem();
  u32 iter = stage, first_iter = 0;
  each_work_tile(p, [&](const WorkTile& work) {
    const int tiles = work.tiles();
#pragma unroll 1
    for (; iter - first_iter <= tiles; iter += STAGES) {
      const int tile = iter - first_iter - 1;
      const int* entries = p.sorted_of(work.row) + max(tile, 0) * KEYS + warp::lane();
      const int slots[] = {entries[0], entries[32]};
      s.pipeline.producer_acquire(iter);
      tile < 0 ? load_qdo(p, work, s.stages[stage]) : gather(p, slots, s.stages[stage]);
      ptx::cp_async_wait_all();
      s.pipeline.producer_commit(iter);
    }
    first_iter += 1 + tiles;
  });
}
