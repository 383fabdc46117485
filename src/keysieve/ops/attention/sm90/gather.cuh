// The warps that bring keys into tiles. Each has its own run of every tile's keys, and takes them four at a time
// with eight lanes to a key, so that every access covers whole 128-byte runs.
#pragma once
#include "ops/attention/sm90/block.cuh"

constexpr int WARP_KEYS = 16, ROUNDS = WARP_KEYS / 4;

struct Gatherer {
  const TileFinder& finder;
  int first_key, chunk, key_in_round;

  KS_INLINE Gatherer(const TileFinder& finder_)
      : finder(finder_),
        first_key((warp::index() - MATH_THREADS / 32) * WARP_KEYS),
        chunk(warp::lane() % 8),
        key_in_round(warp::lane() / 8) {}

  // Lanes i and i + WARP_KEYS both find the warp's key i.
  KS_INLINE Key find(int tile) const { return finder.find(tile, first_key + warp::lane() % WARP_KEYS); }
  KS_INLINE int row(int round) const { return first_key + 4 * round + key_in_round; }

  KS_INLINE const char* of_round(const char* found, int round) const {
    return pointer_from_lane(found, 4 * round + key_in_round);
  }

  KS_INLINE void hand_over(int tile, Key found) const {
    const u32 live = warp::vote(found.first);
    if (warp::lane() == 0) shared().live[shared().pipeline.stage(tile)][first_key / WARP_KEYS] = live;
    shared().pipeline.producer_commit(tile);
  }
};

// Keys that need no conversion go straight to shared memory.
KS_INLINE void copy_panels(const Gatherer& g, Tile& tile, Key found) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const char* key = g.of_round(found.first, round);
    const char* value = KS_LATENT ? key : g.of_round(found.second, round);
    const u32 to = per_lane(tile.panels[0].address() + Panel<KEYS>::offset(g.row(round), g.chunk));
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const bool of_key = KS_LATENT || panel < FIRST_VALUE_PANEL;
      const char* from = of_key ? key + 128 * panel : value + 128 * (panel - FIRST_VALUE_PANEL);
      ptx::cp_async_16<READ_ONCE>(to + panel * sizeof(Panel<KEYS>), from + 16 * g.chunk, key);
    }
  }
}

// TMA takes whole records, which at 656 bytes would straddle the lanes' 128-byte runs. The warp zeroes the
// dead ones: copying them from one record of zeros would queue the whole GPU on a few lines of L2.
template <class Pipeline>
KS_INLINE void copy_records(const Gatherer& g, Pipeline& pipeline, u32 turn, Key found) {
  Tile& tile = shared().tiles[pipeline.stage(turn)];
  const u32 own = ptx::shared_address(tile.records[g.first_key + warp::lane() % WARP_KEYS]);
  const u32 dead = warp::vote(!found.first) >> WARP_KEYS;
  const auto tma = pipeline.producer_expect_tma(turn, (WARP_KEYS - __popc(dead)) * STORED_BYTES);
  if (found.first && warp::lane() < WARP_KEYS) tma.template load<READ_ONCE>(own, found.first, STORED_BYTES);
  const int word = warp::lane() / WARP_KEYS * 4;
  if (found.first && EXPONENT_SCALES) ptx::cp_async_4(own + SCALES_IN_RECORD + word, found.second + word);
  if constexpr (ONE_SCALE) {
    unsigned char* record = tile.records[g.first_key + warp::lane() % WARP_KEYS];
    if (found.first && warp::lane() < WARP_KEYS)
      *reinterpret_cast<u32*>(record + (RECORDS ? SCALES_IN_RECORD : 0)) = u64(found.second);
  }
#pragma unroll 1
  for (u32 left = dead; left; left &= left - 1) {
    uint4* record = reinterpret_cast<uint4*>(tile.records[g.first_key + __ffs(left) - 1]);
#pragma unroll
    for (int chunk = 0; chunk < RECORD / 16; chunk += 32) {
      if (chunk + warp::lane() < RECORD / 16) record[chunk + warp::lane()] = {};
    }
  }
}

KS_INLINE void copy_tiles(const Gatherer& g) {
  Shared& s = shared();
#pragma unroll 1
  for (int tile = 0, tiles = 1; tile < tiles; ++tile) {
    const Key found = g.find(tile);
    s.pipeline.producer_acquire(tile);
    if constexpr (RECORDS) {
      copy_records(g, s.pipeline, tile, found);
    } else {
      copy_panels(g, s.tiles[s.pipeline.stage(tile)], found);
    }
    s.pipeline.producer_expect_copies(tile);
    g.hand_over(tile, found);
    if (tile == 0) tiles = g.finder.count_tiles();
  }
  ptx::cp_async_wait_all();
}
