// A block's shared memory. Each of its rows takes one turn of the ring for its queries, and one for each tile of keys.
#pragma once
#include "ops/attention/sm90/keys.cuh"

static_assert(WIDE && KS_LATENT && !QUANTIZED && VALUE_PANELS == 8, "a team has four panels of values");

constexpr int TEAMS = 2, TEAM_PANELS = VALUE_PANELS / TEAMS;
constexpr bool HAS_ROPE = KEY_PANELS > VALUE_PANELS;  // a panel that is no part of the value
constexpr int LAST = VALUE_PANELS;                    // that panel, which the weights replace once it has been read
constexpr int PANEL_BYTES = sizeof(Panel<KEYS>);
// The steps of 16 dims of the queries that fit in the scorer's registers. ptxas keeps MMAs out of the first 24.
constexpr int STEPS = 4 * KEY_PANELS, HELD_STEPS = 31;
constexpr int SCORER_BARRIER = 1, FIRST_TEAM_BARRIER = 2;
constexpr bool BUNDLED = BUNDLE > 1;
constexpr u16 NO_BUNDLE = 0xffff;

struct Shared {
  Panel<KEYS> tiles[STAGES][LAST + 1];
  Strip queries[STEPS - HELD_STEPS];
  // For pairs of heads, what multiplies their sums: before a tile is added, and in the turn after a row's last.
  alignas(16) float2 factors[STAGES][LINES / 2];
  alignas(8) u16 live[STAGES][KEYS / 16];  // a bit for each key of a tile
  Pipeline<STAGES, Route::copies_to_mma> pipeline;
  Signal<STAGES> scored;                           // the keys have been multiplied
  Signal<STAGES, Fence::before_arriving> weighed;  // the weights have been written, for the teams' WGMMA
  u32 unused;
  u16 tiles_of[KS_ROWS_PER_BLOCK];
  u16 bundle_of[BUNDLED * KS_ROWS_PER_BLOCK + 1];  // and then NO_BUNDLE
};

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and ring.cuh disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }
KS_INLINE int pair_of(const Fragment& at) { return 8 * at.warp + at.row % 8; }

// Which keys of a bundle's tile are live for each half of a warp's heads. Shared memory is full, so these wait where
// the warp will put its factors.
KS_INLINE const u64* masks_of(u32 stage, int warp) {
  return reinterpret_cast<const u64*>(shared().factors[stage] + 8 * warp);
}

using Turn = PipelineState<STAGES>;

// The query of one of a tile's lines.
struct Head {
  int row, head;
  bool exists;
};

// One of a block's rows, or bundles.
struct Row : Unit {
  int index = 0;

  KS_INLINE Row(const Params& p) : Unit(p) {
    row = uniform(BUNDLED ? shared().bundle_of[0] : row), first_head = uniform(first_head), lines = uniform(lines);
  }

  KS_INLINE bool exists(const Params& p) const { return row < p.offset + p.rows; }
  KS_INLINE int tiles() const { return shared().tiles_of[index]; }

  KS_INLINE void advance(const Params& p, int steps = 1) {
    index += steps, row = BUNDLED ? uniform(shared().bundle_of[index]) : row + steps * p.row_step;
  }

  KS_INLINE Head head_at(u32 line) const {
    constexpr int EACH = LINES / BUNDLE;
    if (BUNDLED) return {row * BUNDLE + int(line / EACH), int(line % EACH), int(line % EACH) < lines};
    return {row, first_head + int(line), int(line) < lines};
  }
};
