// What plan.py fixes at compile time for the token scorer alone, and its shared memory.
#pragma once
#include "ops/token_scores/sm90/work.cuh"

// Keys are e4m3 with a scale each; or an ordinary tensor's, with one scale for all; or MXFP4, which gets widened.
enum class Stored { scaled, plain, mxfp4 };

constexpr bool FP8 = INPUT == ptx::Input::e4m3;
constexpr bool PACKED = Stored::KS_STORED == Stored::scaled, MXFP4 = Stored::KS_STORED == Stored::mxfp4;
constexpr int KEY_BYTES = MXFP4 ? 64 : KS_KEY_BYTES;                   // as stored
constexpr int GIVEN_HEADS = KS_GIVEN_HEADS ? KS_GIVEN_HEADS : HEADS;   // the others are zeros
constexpr int ENTRY_KEYS = KS_ENTRY_KEYS ? KS_ENTRY_KEYS : PAGE_SIZE;  // as `PagedBatch` in batch/parameter.py has it

constexpr int ROWS = KS_ROWS, COLUMNS = ROWS * HEADS;  // of each team
constexpr bool MOVES_REGISTERS = COLUMNS > 128;
constexpr int LANE_ROWS = ROWS > 4 ? ROWS / 4 : 1, LANES_PER_ROW = ROWS < 4 ? 4 / ROWS : 1;
constexpr int TRAY = KS_TRAY;  // the candidates that a thread can hold for a row; odd, to spread them over the banks

// The other warps load the keys. If a tile is a run of one page, one warp has TMA do that. Otherwise two warps gather
// them, and another publishes what has landed. MXFP4 has three or six warps publish, which widen the keys first.
constexpr bool WHOLE_TILES = ENTRY_KEYS == PAGE_SIZE && PAGE_SIZE % KEYS == 0 && MODE != Mode::sample;
constexpr int PUBLISHERS = !MXFP4 ? 1 : THREADS - MATH_THREADS > WARPGROUP ? 6 : 3, LOADERS = PUBLISHERS == 3 ? 1 : 2;
static_assert(STAGES % LOADERS + STAGES % PUBLISHERS + STAGES % TEAMS == 0, "a stage must always have the same warps");

using KeyPipeline = Pipeline<STAGES, !WHOLE_TILES       ? Route::copies_relayed
                                     : MXFP4            ? Route::tma_relayed
                                     : PACKED && !SPANS ? Route::tma_to_loads  // the scales
                                                        : Route::tma_to_mma>;

constexpr u32 NO_KEY = 0xffffffffu;  // in place of a key's scale, where its page is not in the cache

// A tile of MXFP4 keys as it arrives.
struct Narrow {
  uint4 codes[KEYS][4];
  u32 exponents[KEYS];
};

struct Shared {
  Panel<COLUMNS> queries[TEAMS][PANELS];
  Panel<KEYS> keys[STAGES][PANELS];
  float scales[STAGES][KEYS];
  KeyPipeline pipeline;
  Tally tally;
  u32 unused;

  // A gated launch has trays behind the fixed part, and one for MXFP4 has narrow tiles.
  KS_INLINE Narrow& narrow(u32 stage) { return reinterpret_cast<Narrow*>(this + 1)[stage]; }
  KS_INLINE Candidate* trays() { return reinterpret_cast<Candidate*>(this + 1); }
};

static_assert(sizeof(Shared) == KS_SCORER_BYTES, "plan.py and setup.cuh disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }
