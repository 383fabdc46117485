// The producer warps. Each has its own 16 of every tile's keys, and takes them four at a time with eight lanes to a
// key, so that every access covers whole 128-byte runs.
#pragma once
#include "kernels/sm90/attention_fwd/storage.cuh"

constexpr int WARP_KEYS = 16, ROUNDS = WARP_KEYS / 4;

struct Producer {
  const TileFinder& finder;
  int first_key, chunk, key_in_round;

  KS_INLINE Producer(const TileFinder& finder_)
      : finder(finder_),
        first_key((warp::index() - CONSUMER_THREADS / 32) * WARP_KEYS),
        chunk(warp::lane() % 8),
        key_in_round(warp::lane() / 8) {}

  // Lanes i and i + WARP_KEYS both find the warp's key i.
  KS_INLINE Key find(int tile) const { return finder.find(tile, first_key + warp::lane() % WARP_KEYS); }
  KS_INLINE int row(int round) const { return first_key + 4 * round + key_in_round; }

  KS_INLINE const char* of_round(const char* found, int round) const {
    return shfl_pointer(found, 4 * round + key_in_round);
  }

  KS_INLINE void commit(int tile, Key found) const {
    const u32 live = warp::ballot(found.first);
    if (warp::lane() == 0) smem().live[smem().pipeline.stage(tile)][first_key / WARP_KEYS] = live;
    smem().pipeline.producer_commit(tile);
  }
};

// Keys that need no conversion go straight to shared memory.
KS_INLINE void copy_atoms(const Producer& g, Tile& tile, Key found) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const char* key = g.of_round(found.first, round);
    const char* value = KS_LATENT ? key : g.of_round(found.second, round);
    const u32 to = per_lane(tile.atoms[0].address() + SwizzleAtom<KEYS>::offset(g.row(round), g.chunk));
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      const bool of_key = KS_LATENT || atom < FIRST_VALUE_ATOM;
      const char* from = of_key ? key + 128 * atom : value + 128 * (atom - FIRST_VALUE_ATOM);
      ptx::cp_async_16<READ_ONCE>(to + atom * sizeof(SwizzleAtom<KEYS>), from + 16 * g.chunk, key);
    }
  }
}

// TMA takes whole records, which at 656 bytes would straddle the lanes' 128-byte runs. The warp zeroes the
// dead ones: copying them from one record of zeros would queue the whole GPU on a few lines of L2.
template <class Pipeline>
KS_INLINE void copy_records(const Producer& g, Pipeline& pipeline, u32 iter, Key found) {
  Tile& tile = smem().tiles[pipeline.stage(iter)];
  const u32 own = ptx::shared_address(tile.records[g.first_key + warp::lane() % WARP_KEYS]);
  const u32 dead = warp::ballot(!found.first) >> WARP_KEYS;
  const auto tma = pipeline.producer_expect_tma(iter, (WARP_KEYS - __popc(dead)) * STORED_BYTES);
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

KS_INLINE void copy_tiles(const Producer& g) {
  SharedStorage& s = smem();
#pragma unroll 1
  for (int tile = 0, tiles = 1; tile < tiles; ++tile) {
    const Key found = g.find(tile);
    s.pipeline.producer_acquire(tile);
    if constexpr (RECORDS) {
      copy_records(g, s.pipeline, tile, found);
    } else {
      copy_atoms(g, s.tiles[s.pipeline.stage(tile)], found);
    }
    s.pipeline.producer_expect_copies(tile);
    g.commit(tile, found);
    if (tile == 0) tiles = g.finder.count_tiles();
  }
  ptx::cp_async_wait_all();
}
