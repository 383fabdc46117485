// What plan.py fixes at compile time, the parameters that launch.py declares, and the block's shared memory.
#pragma once
#include "batch/batch.cuh"
#include "runtime/pipeline.cuh"

// How a row names its keys.
enum class Reach { slots, blocks, window };

constexpr Reach REACH = Reach::KS_REACH;
constexpr ptx::Input INPUT = ptx::Input::KS_INPUT;  // of the queries, and of the keys once they are in a tile
constexpr int LINES = KS_LINES;                     // the heads of one row that a block takes
constexpr int STAGES = KS_STAGES;
constexpr bool READ_ONCE = KS_READ_ONCE;  // whether keys should be the first to leave L2
constexpr int CLUSTER = KS_CLUSTER;       // the splits of a row that are reduced inside the kernel
constexpr int TOGETHER = KS_TOGETHER;     // adjacent KV heads that a block takes, to read longer runs of memory

// A tile has a panel for each 64 dims. A latent's values are its first panels; other values follow the keys.
constexpr int KEY_PANELS = KS_KEY_PANELS, VALUE_PANELS = KS_VALUE_PANELS;
constexpr int FIRST_VALUE_PANEL = KS_LATENT ? 0 : TOGETHER * KEY_PANELS;
constexpr int PANELS = KS_LATENT ? KEY_PANELS : TOGETHER * (KEY_PANELS + VALUE_PANELS);
constexpr int VALUE_DIM = 64 * VALUE_PANELS;

// A packed latent's `Layout`, from formats/base.py. QUANTIZED is 0 for a 16-bit cache.
constexpr int QUANTIZED = KS_QUANTIZED, SCALE_GROUPS = KS_SCALE_GROUPS, TAIL_AT = KS_TAIL_AT;
constexpr bool EXPONENT_SCALES = KS_EXPONENT_SCALES;

constexpr u32 PAGE_SIZE = KS_PAGE_SIZE, EXTRA_PAGE_SIZE = KS_EXTRA_PAGE_SIZE;  // the latter is 0 with one source
constexpr u32 BLOCK_SIZE = KS_BLOCK_SIZE;
constexpr bool FLASH_MLA = KS_FLASH_MLA;  // the conventions of `FlashMla`, in sources.py

constexpr bool WIDE = LINES == 64;
constexpr int MATH_THREADS = WIDE ? 2 * WARPGROUP : WARPGROUP;
constexpr int THREADS = MATH_THREADS + WARPGROUP;
constexpr int MATH_BARRIER = 1, COUNT_BARRIER = 2;

// A narrow block keeps packed keys as records, which are an odd number of 16-byte chunks apart. Their scales get a
// panel of weights each, and so does a tail that is part of the value.
constexpr bool RECORDS = QUANTIZED > 0 && !WIDE;
constexpr int RECORD = TAIL_AT + 128 + (EXPONENT_SCALES ? 16 : 0),
              SCALES_IN_RECORD = EXPONENT_SCALES ? RECORD - 16 : QUANTIZED;
constexpr int WEIGHT_PANELS = RECORDS ? SCALE_GROUPS + (VALUE_DIM > QUANTIZED) : 1;

// A cache, and a row's list of what to read from it.
struct Source {
  KS_SOURCE_FIELDS
};

struct Params {
  KS_ATTENTION_FIELDS
};

// What one block works on.
struct Unit {
  int row, kv_head, first_head, lines, split;

  KS_INLINE Unit(const Params& p) {
    const u32 unit = blockIdx.x / p.splits, first_member = unit % p.head_blocks * LINES, pair = unit / p.head_blocks;
    split = blockIdx.x % p.splits;
    row = p.offset + pair / p.kv_heads, kv_head = pair % p.kv_heads;
    first_head = kv_head * p.group + first_member, lines = min(LINES, int(p.group - first_member));
  }
};

union Tile {
  Panel<KEYS> panels[RECORDS ? 1 : PANELS];
  unsigned char records[KEYS][RECORDS ? RECORD : 16];
};

// A block's softmax over its own keys, before normalising.
struct Partial {
  float sums[LINES][VALUE_DIM + (WIDE ? 8 : 4)];  // padded against bank conflicts
  float2 states[LINES];                           // `top`, and the sum of the weights `exp2(logit - top)`
};

struct Shared {
  union {
    Tile tiles[STAGES];
    Partial partial;
  };
  Panel<LINES> queries[KEY_PANELS];
  Panel<LINES> weights[WEIGHT_PANELS];
  alignas(16) float exchange[LINES][4];
  alignas(8) u16 live[STAGES][KEYS / 16];  // a bit for each key of a tile
  Ring<STAGES> ring;
  u32 list_ends[MATH_THREADS / 32];
  u32 unused;
};

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }
KS_INLINE void math_barrier() { ptx::named_barrier(MATH_BARRIER, MATH_THREADS); }

KS_INLINE int exponent_of(float value) { return int(__float_as_uint(value) >> 23 & 255) - 127; }
KS_INLINE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// A packed key's scale, from the 16 bytes that start with its first.
KS_INLINE float scale_from(uint4 bytes, int group) {
  if (!EXPONENT_SCALES)
    return __uint_as_float(group == 0 ? bytes.x : group == 1 ? bytes.y : group == 2 ? bytes.z : bytes.w);
  const u32 exponent = (group < 4 ? bytes.x : bytes.y) >> group % 4 * 8 & 255;
  return __uint_as_float(max(exponent << 23, 1u << 22));  // 2^-127 is subnormal
}

// One line's running maximum takes in a tile's. Weights are then `exp2(logit - anchor)`.
struct Rescale {
  float anchor, decay;

  KS_INLINE Rescale(float& top, float tile_top) {
    const float new_top = fmaxf(top, tile_top);
    anchor = new_top == minus_infinity() ? 0.0f : new_top;
    decay = ptx::exp2(top - anchor), top = new_top;
  }
};
