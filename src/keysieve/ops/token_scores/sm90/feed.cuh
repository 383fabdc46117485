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

// The scales already mark a missing page.
template <class Pipeline>
KS_INLINE void request_narrow(const Params& p, Pipeline& pipeline, u32 turn, int page, int token) {
  Narrow& to = shared().narrow(pipeline.stage(turn));
  pipeline.producer_commit(turn, page < 0 ? 0 : sizeof to, [&](const auto& tma) {
    if (page < 0) return;
    const char* codes = p.cache.line(page) + token * KEY_BYTES;
    tma.template load<READ_ONCE>(ptx::shared_address(to.codes), codes, sizeof to.codes);
    tma.template load<READ_ONCE>(ptx::shared_address(to.exponents), scale_address(p, page, token), sizeof to.exponents);
  });
}

template <class Pipeline>
KS_INLINE void request_tile(const Params& p, Pipeline& pipeline, u32 turn, int page, int token) {
  Shared& s = shared();
  const u32 stage = pipeline.stage(turn), scales = ptx::shared_address(s.scales[stage]);
  pipeline.producer_commit(turn, sizeof s.keys[0] + PACKED * sizeof s.scales[0], [&](const auto& tma) {
    request_panels(p, tma, s.keys[stage], page, token);
    if (PACKED) tma.template load<READ_ONCE>(scales, scale_address(p, page, token), sizeof s.scales[0]);
  });
}

template <class Pipeline, class Items>
KS_INLINE void request_tiles(const Params& p, Pipeline& pipeline, const Items& work) {
  each_page(p, work, [&](u32 turn, int page, int token) {
    float* scales = shared().scales[pipeline.stage(turn)];
    pipeline.producer_acquire(turn);
    if (!PACKED) scales[warp::lane()] = scales[warp::lane() + 32] = plain_scale(p, page >= 0);
    MXFP4 ? request_narrow(p, pipeline, turn, page, token) : request_tile(p, pipeline, turn, page, token);
  });
}

// Unpaged keys are one page of the map. Their scales may end within a tile, so the lanes copy those.
template <class Pipeline, class Items>
KS_INLINE void request_spans(const Params& p, Pipeline& pipeline, Items work) {
  Shared& s = shared();
  u32 turn = work.first_turn;
#pragma unroll 1
  for (Item item; work.next(p, item);) {
#pragma unroll 1
    for (int tile = item.begin; tile < item.end; ++tile, ++turn) {
      const u32 stage = pipeline.stage(turn);
      pipeline.producer_acquire(turn);
#pragma unroll
      for (int key = warp::lane(); key < KEYS; key += 32) {
        const float* scale = p.span_scales + min(tile * KEYS + key, p.batch.capacity - 1);
        ptx::cp_async_4(ptx::shared_address(s.scales[stage] + key), scale);
      }
      pipeline.producer_expect_copies(turn);
      pipeline.producer_commit(turn, sizeof s.keys[0],
                               [&](const auto& tma) { request_panels(p, tma, s.keys[stage], 0, tile * KEYS); });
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
      const u32 mine = turn + tile - item.begin, stage = s.pipeline.stage(mine);
      const ScatteredTile source(p, entries, tile);
      entries = TableEntries(p, item.group, tile + LOADERS);
      s.pipeline.producer_acquire(mine);
      source.copy_to(p, stage);
      s.pipeline.producer_expect_copies(mine), s.pipeline.producer_commit(mine);
    }
  }
  ptx::cp_async_wait_all();
}

// The fence that the tensor cores need would stall a loader on its copies, or a team on its stores.
template <class Pipeline, class Items, class Prepare>
KS_INLINE void publish_tiles(const Params& p, Pipeline& pipeline, Items work, u32 publisher, Prepare prepare) {
  u32 end = work.first_turn, turn = end + (publisher + PUBLISHERS - end % PUBLISHERS) % PUBLISHERS;
#pragma unroll 1
  for (Item item; work.next(p, item);) {
#pragma unroll 1
    for (end += item.end - item.begin; turn < end; turn += PUBLISHERS) pipeline.relay(turn, prepare);
  }
}
