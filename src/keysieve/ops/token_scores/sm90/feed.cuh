// The warps that keep the ring of key tiles full.
#pragma once
#include "ops/token_scores/sm90/setup.cuh"

constexpr int SCALES_AT = KEY_BYTES * PAGE_SIZE;  // within a page

#define KS_FOUR(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__
__device__ const uint4 no_keys[KEYS / 4] = {KS_FOUR(KS_FOUR({KS_FOUR(NO_KEY)}))};  // the scales of a missing page

KS_INLINE const void* scale_address(const Params& p, int page, u32 token) {
  return page < 0 ? static_cast<const void*>(no_keys) : p.cache.line(page) + SCALES_AT + 4 * token;
}

KS_INLINE float plain_scale(const Params& p, bool present) {
  return !present ? __uint_as_float(NO_KEY) : FP8 ? float(p.scale) : 1.0f;
}

// One lane calls it. The scales already mark a missing page.
KS_INLINE void request_narrow(const Params& p, u32 stage, int page, int token) {
  Narrow& to = shared().narrow(stage);
  ptx::Mbarrier* landed = shared().landed + stage;
  ptx::mbarrier_arrive_expect_tx(landed, page < 0 ? 0 : sizeof to);
  if (page < 0) return;
  const char* codes = p.cache.line(page) + token * KEY_BYTES;
  ptx::tma_load_bulk<READ_ONCE>(ptx::shared_address(to.codes), codes, sizeof to.codes, landed);
  ptx::tma_load_bulk<READ_ONCE>(ptx::shared_address(to.exponents), scale_address(p, page, token), sizeof to.exponents,
                                landed);
}

// One lane calls it.
KS_INLINE void request_tile(const Params& p, u32 stage, int page, int token) {
  Shared& s = shared();
  ptx::Mbarrier* full = s.ring.full + stage;
  ptx::mbarrier_arrive_expect_tx(full, sizeof s.keys[0] + PACKED * sizeof s.scales[0]);
  request_panels(p, s.keys[stage], page, token, full);
  if (!PACKED) return;
  const u32 to = ptx::shared_address(s.scales[stage]);
  ptx::tma_load_bulk<READ_ONCE>(to, scale_address(p, page, token), sizeof s.scales[0], full);
}

template <class Items>
KS_INLINE void request_tiles(const Params& p, const Items& work) {
  Shared& s = shared();
  each_page(p, work, [&](u32 turn, int page, int token) {
    const u32 stage = s.ring.stage(turn);
    s.ring.wait_until_empty(turn);
    if (!PACKED) s.scales[stage][warp::lane()] = s.scales[stage][warp::lane() + 32] = plain_scale(p, page >= 0);
    join_arrival(MXFP4 ? s.landed + stage : s.ring.full + stage);
    if (warp::lane() == 0) MXFP4 ? request_narrow(p, stage, page, token) : request_tile(p, stage, page, token);
  });
}

// Unpaged keys are one page of the map. Their scales may end within a tile, so the lanes copy those.
template <class Items>
KS_INLINE void request_spans(const Params& p, Items work) {
  Shared& s = shared();
  u32 turn = work.first_turn;
#pragma unroll 1
  for (Item item; work.next(p, item);) {
#pragma unroll 1
    for (int tile = item.begin; tile < item.end; ++tile, ++turn) {
      const u32 stage = s.ring.stage(turn);
      s.ring.wait_until_empty(turn);
#pragma unroll
      for (int key = warp::lane(); key < KEYS; key += 32) {
        const float* scale = p.span_scales + min(tile * KEYS + key, p.batch.capacity - 1);
        ptx::cp_async_4(ptx::shared_address(s.scales[stage] + key), scale);
      }
      ptx::cp_async_mbarrier_arrive(s.ring.full + stage);
      join_arrival(s.ring.full + stage);
      if (warp::lane() == 0) {
        ptx::mbarrier_arrive_expect_tx(s.ring.full + stage, sizeof s.keys[0]);
        ptx::tma_load_box<READ_ONCE>(s.keys[stage][0].address(), p.map, 0, tile * KEYS, 0, s.ring.full + stage);
      }
    }
  }
  ptx::cp_async_wait_all();
}

// The position that stands for a stratum of a row. It is a fixed hash, so that periodic rows do not fool it.
KS_INLINE u32 sampled_position(u32 stratum) {
  return stratum * SAMPLE_STRIDE + __umulhi(hash_of(stratum), SAMPLE_STRIDE);
}

// A lane's entries of the page table, for keys `lane` and `lane + 32` of a tile. Nothing here uses what it loads.
struct TableEntries {
  Integer ids[2];

  static KS_INLINE u32 key(int tile, int half) { return tile * KEYS + 32 * half + warp::lane(); }
  static KS_INLINE u32 position(u32 key) { return MODE == Mode::sample ? sampled_position(key) : key; }

  KS_INLINE TableEntries(const Params& p, const Group& group, int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool wanted = key(tile, half) < u32(group.keys);
      ids[half] = wanted ? p.batch.table(group.request, position(key(tile, half)) / ENTRY_KEYS) : -1;
    }
  }
};

// A tile whose keys may lie anywhere. A lane finds two keys, and eight lanes copy each.
struct ScatteredTile {
  const char* keys[2];  // null if not in the cache
  const void* scales[2];

  KS_INLINE ScatteredTile(const Params& p, const TableEntries& entries, int tile) {
    constexpr u32 PER_PAGE = PAGE_SIZE / ENTRY_KEYS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Integer id = entries.ids[half];
      const int page = is_below(id, p.pages * PER_PAGE) ? int(u32(id) / PER_PAGE) : -1;
      const u32 token = u32(id) % PER_PAGE * ENTRY_KEYS + entries.position(entries.key(tile, half)) % ENTRY_KEYS;
      keys[half] = page < 0 ? nullptr : p.cache.line(page) + token * KEY_BYTES;
      scales[half] = scale_address(p, page, token);
    }
  }

  KS_INLINE void copy_narrow(u32 stage) const {
    Narrow& to = shared().narrow(stage);
#pragma unroll
    for (int first = 0; first < KEYS; first += 8) {
      const int row = first + warp::lane() / 4, chunk = warp::lane() % 4;
      const char* key = pointer_from_lane(keys[first / 32], row % 32);
      ptx::cp_async_16(ptx::shared_address(to.codes[row] + chunk), key + 16 * chunk, key);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::cp_async_4(ptx::shared_address(to.exponents + 32 * half + warp::lane()), scales[half]);
      shared().scales[stage][32 * half + warp::lane()] = __uint_as_float(keys[half] ? 0 : NO_KEY);
    }
  }

  KS_INLINE void copy_to(const Params& p, u32 stage) const {
    if (MXFP4) return copy_narrow(stage);
    const int chunk = warp::lane() % 8;
#pragma unroll
    for (int first = 0; first < KEYS; first += 4) {
      const int row = first + warp::lane() / 8;
      const char* key = pointer_from_lane(keys[first / 32], row % 32);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const u32 to = shared().keys[stage][panel].address() + Panel<KEYS>::offset(row, chunk);
        ptx::cp_async_16(to, key + 128 * panel + 16 * chunk, key);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* to = shared().scales[stage] + 32 * half + warp::lane();
      if constexpr (PACKED) {
        ptx::cp_async_4(ptx::shared_address(to), scales[half]);
      } else {
        *to = plain_scale(p, keys[half]);
      }
    }
  }
};

template <class Items>
KS_INLINE void gather_tiles(const Params& p, Items work, int loader) {
  Shared& s = shared();
  u32 turn = work.first_turn;
#pragma unroll 1
  for (Item item; work.next(p, item); turn += item.end - item.begin) {
    const int first = item.begin + (loader - turn) % LOADERS;
    TableEntries entries(p, item.group, first);  // read a tile ahead
#pragma unroll 1
    for (int tile = first; tile < item.end; tile += LOADERS) {
      const u32 mine = turn + tile - item.begin, stage = s.ring.stage(mine);
      const ScatteredTile source(p, entries, tile);
      entries = TableEntries(p, item.group, tile + LOADERS);
      s.ring.wait_until_empty(mine);
      source.copy_to(p, stage);
      ptx::cp_async_mbarrier_arrive_noinc(s.landed + stage);  // with the other form, synccheck reports a missing wait
      s.ring.arrive_as_warp(s.landed + stage);
    }
  }
  ptx::cp_async_wait_all();
}

// The fence that the tensor cores need would stall a loader on its copies, or a team on its stores.
template <class Items, class Prepare>
KS_INLINE void publish_tiles(const Params& p, Items work, u32 publisher, Prepare prepare) {
  Shared& s = shared();
  u32 end = work.first_turn, turn = end + (publisher + PUBLISHERS - end % PUBLISHERS) % PUBLISHERS;
#pragma unroll 1
  for (Item item; work.next(p, item);) {
#pragma unroll 1
    for (end += item.end - item.begin; turn < end; turn += PUBLISHERS) {
      ptx::mbarrier_wait(s.landed + s.ring.stage(turn), s.ring.parity(turn));
      prepare(s.ring.stage(turn));
      ptx::fence_proxy_async();
      s.ring.mark_full(turn);
    }
  }
}
