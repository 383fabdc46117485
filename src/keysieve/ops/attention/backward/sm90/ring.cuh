// The shared memory of weigh.cu, the order of its work, and the warps that load.
#pragma once
#include "ops/attention/backward/sm90/listed.cuh"

constexpr int STAGES = KS_STAGES, TEAM_WARPS = WARPGROUP / 32;

using Stage = Panel<KEYS>[KEY_PANELS];
using Weights = Panel<2 * GROUP>;  // of a tile, for each of a group's lines

struct Shared {
  Stage stages[STAGES];
  Weights weights;
  alignas(8) float largest[2 * GROUP];  // each line's largest magnitude, which is handed over with the weights
  Pipeline<STAGES, Route::stores_to_mma> pipeline;
  Pipeline<1, Route::stores_to_mma> weighed;
};

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and ring.cuh disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }

KS_INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
KS_INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// One group of one row. It has a turn of the ring for its lines, and then one for each tile of keys.
struct Item {
  int row, group;
  Summary summary;

  KS_INLINE Item(const Params& p, u32 index) : row(index / GROUPS), group(index % GROUPS), summary(p.summaries[row]) {}
  KS_INLINE int tiles() const { return uniform((summary.live + KEYS - 1) / KEYS); }
};

template <class Visit>
KS_INLINE void for_own_items(const Params& p, Visit visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < p.rows * GROUPS; index += gridDim.x) visit(Item(p, index));
}

// `out` does not go through the ring, so it is only brought to L2.
KS_INLINE void load_lines(const Params& p, const Item& item, Stage& stage) {
#pragma unroll 1
  for (int line = warp::lane() / 8; line < 2 * GROUP; line += 4) {
    p.load_line(item.row, 2 * GROUP * item.group + line, 0, stage, line);
    const int head = GROUP * item.group + line;
    if (line < GROUP && head < HEADS) ptx::prefetch_line(p.out.at(item.row, head) + warp::lane() % 8 * 128);
  }
}

// A lane has the slots of entries `lane` and `lane + 32`. Eight lanes copy a key, and a dead one is zeros.
KS_INLINE void gather(const Params& p, const int (&slots)[2], Stage& stage) {
  const int chunk = warp::lane() % 8;
#pragma unroll 2
  for (int round = 0; round < KEYS / 4; ++round) {
    const int entry = 4 * round + warp::lane() / 8, slot = warp::from_lane(round < 8 ? slots[0] : slots[1], entry % 32);
    const u16* from = p.keys.line(max(slot, 0)) + 8 * chunk;
    const u32 to = stage[0].address() + Panel<KEYS>::offset(entry, chunk);
#pragma unroll
    for (int panel = 0; panel < KEY_PANELS; ++panel)
      ptx::cp_async_16(to + panel * sizeof stage[0], from + 64 * panel, slot >= 0);
  }
}

// Each stage has a warp of its own. That has no other copy in flight, so it can fence its keys for the tensor cores at
// no cost to the warps that compute.
KS_INLINE void load_stage(const Params& p, int stage) {
  Shared& s = shared();
  u32 turn = stage, first_turn = 0;
  for_own_items(p, [&](const Item& item) {
    const int tiles = item.tiles();
#pragma unroll 1
    for (; turn - first_turn <= tiles; turn += STAGES) {
      const int tile = turn - first_turn - 1;
      const int* entries = p.sorted_of(item.row) + max(tile, 0) * KEYS + warp::lane();
      const int slots[] = {entries[0], entries[32]};
      s.pipeline.producer_acquire(turn);
      tile < 0 ? load_lines(p, item, s.stages[stage]) : gather(p, slots, s.stages[stage]);
      ptx::cp_async_wait_all();
      s.pipeline.producer_commit(turn);
    }
    first_turn += 1 + tiles;
  });
}
