// What plan.py fixes at compile time, the parameters that launch.py declares, and the block's shared memory.
#pragma once
#include "batch/batch.cuh"
#include "runtime/pipeline.cuh"

// What a launch scores and keeps: every key; one key in each SAMPLE_STRIDE; of long rows, the keys that pass a gate; or
// every key of one row at a time, in a line that belongs to the cluster; or each row's own span of unpaged keys.
enum class Mode { all, sample, gated, redo, spans };

constexpr Mode MODE = Mode::KS_MODE;
constexpr bool SPANS = MODE == Mode::spans;  // all rows are then one request's, and `visible` holds their ends
constexpr bool DECODE = KS_EVEN_ROWS;        // also, each request is one group
constexpr bool READ_ONCE = KS_READ_ONCE;     // whether keys should be the first to leave L2
constexpr ptx::Input INPUT = ptx::Input::KS_INPUT;

// Keys are e4m3 with a scale each; or an ordinary tensor's, with one scale for all; or MXFP4, which gets widened.
enum class Stored { scaled, plain, mxfp4 };

constexpr bool FP8 = INPUT == ptx::Input::e4m3;
constexpr bool PACKED = Stored::KS_STORED == Stored::scaled, MXFP4 = Stored::KS_STORED == Stored::mxfp4;
constexpr int PANELS = KS_KEY_BYTES / 128, KEY_BYTES = MXFP4 ? 64 : KS_KEY_BYTES;       // the latter as stored
constexpr int HEADS = KS_HEADS, GIVEN_HEADS = KS_GIVEN_HEADS ? KS_GIVEN_HEADS : HEADS;  // the others are zeros
constexpr int PAGE_SIZE = KS_PAGE_SIZE;
constexpr int ENTRY_KEYS = KS_ENTRY_KEYS ? KS_ENTRY_KEYS : PAGE_SIZE;  // as `PagedBatch` in batch/parameter.py has it
constexpr int STAGES = KS_STAGES;
constexpr int SAMPLE_STRIDE = KS_SAMPLE_STRIDE;

// Two warpgroups, the teams, score ROWS rows each. They share each tile and have rows of their own, or share the rows
// and take the tiles in turn. A group is the rows of one request that a block scores together.
constexpr int TEAMS = 2;
constexpr int ROWS = KS_ROWS;
constexpr bool SHARED_TILES = KS_SHARED_TILES;
constexpr int GROUP = SHARED_TILES ? TEAMS * ROWS : ROWS;
constexpr int COLUMNS = ROWS * HEADS;
constexpr int LANE_ROWS = ROWS > 4 ? ROWS / 4 : 1, LANES_PER_ROW = ROWS < 4 ? 4 / ROWS : 1;
constexpr int TRAY = KS_TRAY;  // the candidates that a thread can hold for a row; odd, to spread them over the banks

// The third warpgroup loads the keys. If a tile is a run of one page, one warp has TMA do that. Otherwise
// two warps gather them, and another publishes what has landed. MXFP4 has one warp load, and three widen.
constexpr bool WHOLE_TILES = ENTRY_KEYS == PAGE_SIZE && PAGE_SIZE % KEYS == 0 && MODE != Mode::sample;
constexpr int LOADERS = MXFP4 ? 1 : 2, WIDENERS = MXFP4 ? 3 : 1;
constexpr int MATH_THREADS = TEAMS * WARPGROUP;
constexpr int THREADS = MATH_THREADS + WARPGROUP;
static_assert(STAGES % LOADERS + STAGES % WIDENERS + STAGES % TEAMS == 0, "a stage must always have the same warps");

constexpr u32 NO_KEY = 0xffffffffu;  // in place of a key's scale, where its page is not in the cache

struct alignas(8) Candidate {
  float score;
  int position;
};

// A launch takes rows [offset, offset + count) of the batch. All tensors but the batch's hold only those.
struct Params {
  KS_SCORE_FIELDS
};

static_assert(sizeof(Params) == KS_SCORE_BYTES, "a field's type has another size than launch.py packs");

// A tile of MXFP4 keys as it arrives.
struct Narrow {
  uint4 codes[KEYS][4];
  u32 exponents[KEYS];
};

struct Shared {
  Panel<COLUMNS> queries[TEAMS][PANELS];
  Panel<KEYS> keys[STAGES][PANELS];
  float scales[STAGES][KEYS];
  Ring<STAGES> ring;
  ptx::Mbarrier landed[STAGES];
  u32 per_warp[THREADS / 32];
  u32 first_place, cost_before, unused;

  // A gated launch has trays behind the fixed part, and one for MXFP4 has narrow tiles.
  KS_INLINE Narrow& narrow(u32 stage) { return reinterpret_cast<Narrow*>(this + 1)[stage]; }
  KS_INLINE Candidate* trays() { return reinterpret_cast<Candidate*>(this + 1); }
};

static_assert(sizeof(Shared) == KS_SCORER_BYTES, "plan.py and setup.cuh disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }
