// A CTA's shared memory. Each of its rows takes one pipeline stage for its queries, and one for each tile of keys.
#pragma once
#include "kernels/sm90/attention_fwd/config.cuh"

static_assert(WIDE && KS_LATENT && !QUANTIZED && VALUE_ATOMS == 8, "a warpgroup has four atoms of values");

constexpr int WARPGROUPS = 2, WG_ATOMS = VALUE_ATOMS / WARPGROUPS;
constexpr bool HAS_ROPE = KEY_ATOMS > VALUE_ATOMS;  // an atom that is no part of the value
constexpr int LAST = VALUE_ATOMS;                   // that atom, which P replaces once it has been read
constexpr int ATOM_BYTES = sizeof(SwizzleAtom<KEYS>);
// The steps of 16 dims of the queries that fit in the scorer's registers. ptxas keeps MMAs out of the first 24.
constexpr int STEPS = 4 * KEY_ATOMS, HELD_STEPS = 31;
constexpr int QK_BARRIER = 1, FIRST_WG_BARRIER = 2;
constexpr bool GROUPED = Q_GROUP > 1;
constexpr u16 NO_GROUP = 0xffff;

struct SharedStorage {
  SwizzleAtom<KEYS> tiles[STAGES][LAST + 1];
  UnswizzledSlice queries[STEPS - HELD_STEPS];
  // For pairs of heads, what multiplies O: `alpha` before a tile is added, and the normaliser after a row's last.
  alignas(16) float2 factors[STAGES][TILE_M / 2];
  alignas(8) u16 live[STAGES][KEYS / 16];  // a bit for each key of a tile
  Pipeline<STAGES, Route::copies_to_mma> pipeline;
  Signal<STAGES> s_ready;                          // the keys have been multiplied
  Signal<STAGES, Fence::before_arriving> p_ready;  // P has been written, for the other warpgroups' WGMMA
  u32 unused;
  u16 tiles_of[KS_ROWS_PER_CTA];
  u16 group_of[GROUPED * KS_ROWS_PER_CTA + 1];  // and then NO_GROUP
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }
KS_INLINE int pair_of(const Fragment& at) { return 8 * at.warp + at.row % 8; }

// Which keys of a query group's tile are live for each half of a warp's heads. Shared memory is full, so these wait
// where the warp will put its factors.
KS_INLINE const u64* masks_of(u32 stage, int warp) {
  return reinterpret_cast<const u64*>(smem().factors[stage] + 8 * warp);
}

using State = PipelineState<STAGES>;

// The query in one of a tile's rows.
struct Head {
  int row, head;
  bool exists;
};

// One of a CTA's rows, or query groups.
struct Row : WorkTile {
  int index = 0;

  KS_INLINE Row(const Params& p) : WorkTile(p) {
    row = uniform(GROUPED ? smem().group_of[0] : row), first_head = uniform(first_head), heads = uniform(heads);
  }

  KS_INLINE bool exists(const Params& p) const { return row < p.offset + p.rows; }
  KS_INLINE int tiles() const { return smem().tiles_of[index]; }

  KS_INLINE void advance(const Params& p, int steps = 1) {
    index += steps, row = GROUPED ? uniform(smem().group_of[index]) : row + steps * p.row_step;
  }

  KS_INLINE Head head_at(u32 m) const {
    constexpr int EACH = TILE_M / Q_GROUP;
    if (GROUPED) return {row * Q_GROUP + int(m / EACH), int(m % EACH), int(m % EACH) < heads};
    return {row, first_head + int(m), int(m) < heads};
  }
};
