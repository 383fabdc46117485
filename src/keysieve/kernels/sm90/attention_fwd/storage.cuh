// The shared memory of a CTA of kernel.cu, and how its warps agree on the number of tiles.
#pragma once
#include "kernels/sm90/attention_fwd/config.cuh"

constexpr int CONSUMER_BARRIER = 1, COUNT_BARRIER = 2, WORK_BARRIER = 3;
constexpr int PRODUCER_WARPS = WARPGROUP / 32, CONSUMER_WARPS = CONSUMER_THREADS / 32;
constexpr u32 NO_WORK = ~0u;

// For few heads, FP8 keys stay as records, which are an odd number of 16-byte chunks apart. Each of their scales gets
// its own scaled copy of P, and so does a bf16 tail that is part of the value.
constexpr bool RECORDS = QUANTIZED > 0 && !WIDE;
constexpr int RECORD = STORED_BYTES | 16, SCALES_IN_RECORD = EXPONENT_SCALES ? RECORD - 16 : QUANTIZED;
constexpr int P_ATOMS = RECORDS ? SCALE_GROUPS + (VALUE_DIM > QUANTIZED) : 1;

union Tile {
  SwizzleAtom<KEYS> atoms[RECORDS ? 1 : ATOMS];
  unsigned char records[KEYS][RECORDS ? RECORD : 16];
};

// A CTA's softmax over its own keys, before normalising.
struct Partial {
  float acc[TILE_M][VALUE_DIM + (WIDE ? 8 : 4)];  // padded against bank conflicts
  float2 states[TILE_M];                          // `row_max`, and the sum of P = `exp2(S - row_max)`
};

struct SharedStorage {
  union {
    Tile tiles[STAGES];
    Partial partial;
  };
  SwizzleAtom<TILE_M> queries[KEY_ATOMS];
  SwizzleAtom<TILE_M> probs[P_ATOMS];
  alignas(16) float exchange[TILE_M][4];
  alignas(8) u16 live[STAGES][KEYS / 16];  // a bit for each key of a tile
  Pipeline<STAGES, RECORDS ? Route::tma_to_loads : Route::copies_to_mma> pipeline;
  u32 list_ends[CONSUMER_THREADS / 32];
  u32 unused;
  u32 left[KS_ROWS_PER_CTA + 1];  // with REMAINDER: the CTA's work tiles, and then NO_WORK
};

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }
KS_INLINE void consumer_sync() { ptx::named_barrier(CONSUMER_BARRIER, CONSUMER_THREADS); }

struct TileFinder : KeyFinder {
  using KeyFinder::KeyFinder;

  // Finds where the row's trailing padding starts. The consumer threads call it, before `count_tiles`.
  KS_INLINE void measure_lists() const {
    if constexpr (REACH == Reach::window) return;
    constexpr int AT_ONCE = REACH == Reach::slots ? 2048 / LISTS / CONSUMER_THREADS : 1;
    const u32 longest = LISTS == 1 ? p.sources[0].k : max(p.sources[0].k, p.sources[1].k);
    u32 end = 0;
#pragma unroll 1
    for (u32 base = threadIdx.x; base < longest; base += AT_ONCE * CONSUMER_THREADS) {
      const auto column = [&](int n) { return base + n % AT_ONCE * CONSUMER_THREADS; };
      Integer entries[LISTS * AT_ONCE];  // all loads go out before the first is used
#pragma unroll
      for (int n = 0; n < LISTS * AT_ONCE; ++n) entries[n] = entry(n / AT_ONCE, column(n));
#pragma unroll
      for (int n = 0; n < LISTS * AT_ONCE; ++n) {
        if (is_below(entries[n], limit(n / AT_ONCE))) end = max(end, (n < AT_ONCE ? 0 : extra_start()) + column(n) + 1);
      }
    }
    end = warp::reduce_max(end);
    if (warp::lane() == 0) smem().list_ends[warp::index()] = end;
  }

  // This CTA's tiles, of which there is at least one. Every thread of the CTA must call it once.
  KS_INLINE int count_tiles() const {
    u32 keys = min(seen, int(p.window));
    if constexpr (REACH != Reach::window) {
      ptx::named_barrier(COUNT_BARRIER, THREADS);
      keys = warp::reduce_max(smem().list_ends[warp::lane() % (CONSUMER_THREADS / 32)]) * BLOCK_SIZE;
    }
    return uniform(max(1u, ((keys + KEYS - 1) / KEYS + p.splits - 1 - work.split) / p.splits));
  }
};
