// The shared memory of a block of kernel.cu, and how its warps agree on the number of tiles.
#pragma once
#include "ops/attention/sm90/keys.cuh"

constexpr int MATH_BARRIER = 1, COUNT_BARRIER = 2, UNIT_BARRIER = 3;
constexpr int PRODUCER_WARPS = WARPGROUP / 32, CONSUMER_WARPS = MATH_THREADS / 32;
constexpr u32 NO_UNIT = ~0u;

// A narrow block keeps packed keys as records, which are an odd number of 16-byte chunks apart. Their scales get a
// panel of weights each, and so does a tail that is part of the value.
constexpr bool RECORDS = QUANTIZED > 0 && !WIDE;
constexpr int RECORD = STORED_BYTES | 16, SCALES_IN_RECORD = EXPONENT_SCALES ? RECORD - 16 : QUANTIZED;
constexpr int WEIGHT_PANELS = RECORDS ? SCALE_GROUPS + (VALUE_DIM > QUANTIZED) : 1;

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
  Pipeline<STAGES, RECORDS ? Route::tma_to_loads : Route::copies_to_mma> pipeline;
  u32 list_ends[MATH_THREADS / 32];
  u32 unused;
  u32 left[KS_ROWS_PER_BLOCK + 1];  // with LEFTOVERS: the block's units, and then NO_UNIT
};

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }
KS_INLINE void math_barrier() { ptx::named_barrier(MATH_BARRIER, MATH_THREADS); }

struct TileFinder : KeyFinder {
  using KeyFinder::KeyFinder;

  // Finds where the row's trailing padding starts. The math threads call it, before `count_tiles`.
  KS_INLINE void measure_lists() const {
    if constexpr (REACH == Reach::window) return;
    constexpr int AT_ONCE = REACH == Reach::slots ? 2048 / LISTS / MATH_THREADS : 1;
    const u32 longest = LISTS == 1 ? p.sources[0].k : max(p.sources[0].k, p.sources[1].k);
    u32 end = 0;
#pragma unroll 1
    for (u32 base = threadIdx.x; base < longest; base += AT_ONCE * MATH_THREADS) {
      const auto column = [&](int n) { return base + n % AT_ONCE * MATH_THREADS; };
      Integer entries[LISTS * AT_ONCE];  // all loads go out before the first is used
#pragma unroll
      for (int n = 0; n < LISTS * AT_ONCE; ++n) entries[n] = entry(n / AT_ONCE, column(n));
#pragma unroll
      for (int n = 0; n < LISTS * AT_ONCE; ++n) {
        if (is_below(entries[n], limit(n / AT_ONCE))) end = max(end, (n < AT_ONCE ? 0 : extra_start()) + column(n) + 1);
      }
    }
    end = warp::largest(end);
    if (warp::lane() == 0) shared().list_ends[warp::index()] = end;
  }

  // This block's tiles, of which there is at least one. Every thread of the block must call it once.
  KS_INLINE int count_tiles() const {
    u32 keys = min(seen, int(p.window));
    if constexpr (REACH != Reach::window) {
      ptx::named_barrier(COUNT_BARRIER, THREADS);
      keys = warp::largest(shared().list_ends[warp::lane() % (MATH_THREADS / 32)]) * BLOCK_SIZE;
    }
    return uniform(max(1u, ((keys + KEYS - 1) / KEYS + p.splits - 1 - unit.split) / p.splits));
  }
};
