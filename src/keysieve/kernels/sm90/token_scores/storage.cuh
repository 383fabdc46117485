// What plan.py fixes at compile time for the token scorer alone, and its shared memory.
#pragma once
#include "kernels/sm90/token_scores/format.cuh"
#include "kernels/sm90/token_scores/scheduler.cuh"

constexpr int ENTRY_KEYS = KS_ENTRY_KEYS ? KS_ENTRY_KEYS : PAGE_SIZE;  // as `PagedBatch` in batch/parameter.py has it

constexpr int ROWS = KS_ROWS, COLUMNS = ROWS * HEADS;  // of each warpgroup
constexpr bool MOVES_REGISTERS = COLUMNS > 128;
constexpr int LANE_ROWS = ROWS > 4 ? ROWS / 4 : 1, LANES_PER_ROW = ROWS < 4 ? 4 / ROWS : 1;
constexpr int STAGED =
    KS_STAGED;  // the candidates that a thread can hold for a row; odd, to spread them over the banks

// If a tile is a run of one page, one producer warp has TMA load it. Otherwise two gather it, and a relay warp passes
// on what has landed. MXFP4 has three or six relay warps, which upcast the keys first, and a bound has two.
constexpr bool WHOLE_TILES =
    ENTRY_KEYS == PAGE_SIZE && PAGE_SIZE % KEYS == 0 && MODE != Mode::sample && MODE != Mode::listed;
constexpr int RELAY_WARPS = MODE == Mode::bound                      ? 2
                            : !MXFP4                                 ? 1
                            : THREADS - CONSUMER_THREADS > WARPGROUP ? 6
                                                                     : 3,
              PRODUCER_WARPS = RELAY_WARPS == 3 ? 1 : 2;
static_assert(STAGES % PRODUCER_WARPS + STAGES % RELAY_WARPS + STAGES % WARPGROUPS == 0,
              "a stage must always have the same warps");

using KeyPipeline = Pipeline<STAGES, !WHOLE_TILES                   ? Route::copies_relayed
                                     : MXFP4 || MODE == Mode::bound ? Route::tma_relayed
                                     : PACKED && !SPANS             ? Route::tma_to_loads  // the scales
                                                                    : Route::tma_to_mma>;

// A tile of MXFP4 keys as it arrives.
struct Mxfp4Tile {
  uint4 codes[KEYS][4];
  u32 exponents[KEYS];
};

struct SharedStorage {
  SwizzleAtom<COLUMNS> queries[WARPGROUPS][ATOMS];
  SwizzleAtom<KEYS> keys[STAGES][ATOMS];
  float scales[STAGES][KEYS];
  KeyPipeline pipeline;
  SchedulerStorage scheduling;
  u32 unused;

  // Behind the fixed part, a filtered launch has its staging buffers, and one for MXFP4 its tiles as they arrive.
  KS_INLINE Mxfp4Tile& mxfp4(u32 stage) { return reinterpret_cast<Mxfp4Tile*>(this + 1)[stage]; }
  KS_INLINE Candidate* staging_buffers() { return reinterpret_cast<Candidate*>(this + 1); }
};

static_assert(sizeof(SharedStorage) == KS_SCORER_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }
