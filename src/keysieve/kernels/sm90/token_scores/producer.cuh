// The producer and relay warps, which keep the pipeline of key tiles full.
#pragma once
#include "kernels/sm90/token_scores/storage.cuh"

#define KS_FOUR(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__
__device__ const uint4 no_keys[KEYS / 4] = {KS_FOUR(KS_FOUR({KS_FOUR(NO_KEY)}))};  // the scales of a missing page

KS_INLINE const void* scale_address(const Params& p, int page, u32 token) {
  return page < 0 ? static_cast<const void*>(no_keys) : p.cache.row_ptr(page) + SCALES_AT + 4 * token;
}

// The scales already mark a missing page.
template <class Pipeline>
KS_INLINE void request_mxfp4(const Params& p, Pipeline& pipeline, u32 iter, int page, int token) {
  Mxfp4Tile& to = smem().mxfp4(pipeline.stage(iter));
  pipeline.producer_commit(iter, page < 0 ? 0 : sizeof to, [&](const auto& tma) {
    if (page < 0) return;
    const char* codes = p.cache.row_ptr(page) + token * KEY_BYTES;
    tma.template load<READ_ONCE>(ptx::shared_address(to.codes), codes, sizeof to.codes);
    tma.template load<READ_ONCE>(ptx::shared_address(to.exponents), scale_address(p, page, token), sizeof to.exponents);
  });
}

template <class Pipeline>
KS_INLINE void request_tile(const Params& p, Pipeline& pipeline, u32 iter, int page, int token) {
  SharedStorage& s = smem();
  const u32 stage = pipeline.stage(iter), scales = ptx::shared_address(s.scales[stage]);
  pipeline.producer_commit(iter, sizeof s.keys[0] + PACKED * sizeof s.scales[0], [&](const auto& tma) {
    request_atoms(p, tma, s.keys[stage], page, token);
    if (PACKED) tma.template load<READ_ONCE>(scales, scale_address(p, page, token), sizeof s.scales[0]);
  });
}

template <class Pipeline, class Scheduler>
KS_INLINE void request_tiles(const Params& p, Pipeline& pipeline, const Scheduler& scheduler) {
  each_page(p, scheduler, [&](u32 iter, int page, int token) {
    float* scales = smem().scales[pipeline.stage(iter)];
    pipeline.producer_acquire(iter);
    if (!PACKED) scales[warp::lane()] = scales[warp::lane() + 32] = plain_scale(p, page >= 0);
    MXFP4 ? request_mxfp4(p, pipeline, iter, page, token) : request_tile(p, pipeline, iter, page, token);
  });
}

// Unpaged keys are one page of the map. Their scales may end within a tile, so the lanes copy those.
template <class Pipeline, class Scheduler>
KS_INLINE void request_spans(const Params& p, Pipeline& pipeline, Scheduler scheduler) {
  SharedStorage& s = smem();
  u32 iter = scheduler.first_iter;
#pragma unroll 1
  for (WorkTile work; scheduler.next(p, work);) {
#pragma unroll 1
    for (int tile = work.begin; tile < work.end; ++tile, ++iter) {
      const u32 stage = pipeline.stage(iter);
      pipeline.producer_acquire(iter);
#pragma unroll
      for (int key = warp::lane(); key < KEYS; key += 32) {
        const float* scale = p.span_scales + min(tile * KEYS + key, p.batch.capacity - 1);
        ptx::cp_async_4(ptx::shared_address(s.scales[stage] + key), scale);
      }
      pipeline.producer_expect_copies(iter);
      pipeline.producer_commit(iter, sizeof s.keys[0],
                               [&](const auto& tma) { request_atoms(p, tma, s.keys[stage], 0, tile * KEYS); });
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
      keys[half] = page < 0 ? nullptr : p.cache.row_ptr(page) + token * KEY_BYTES;
      scales[half] = scale_address(p, page, token);
    }
  }

  KS_INLINE void copy_mxfp4(u32 stage) const {
    Mxfp4Tile& to = smem().mxfp4(stage);
#pragma unroll
    for (int first = 0; first < KEYS; first += 8) {
      const int row = first + warp::lane() / 4, chunk = warp::lane() % 4;
      const char* key = shfl_pointer(keys[first / 32], row % 32);
      ptx::cp_async_16(ptx::shared_address(to.codes[row] + chunk), key + 16 * chunk, key);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::cp_async_4(ptx::shared_address(to.exponents + 32 * half + warp::lane()), scales[half]);
      smem().scales[stage][32 * half + warp::lane()] = __uint_as_float(keys[half] ? 0 : NO_KEY);
    }
  }

  KS_INLINE void copy_to(const Params& p, u32 stage) const {
    if (MXFP4) return copy_mxfp4(stage);
    const int chunk = warp::lane() % 8;
#pragma unroll
    for (int first = 0; first < KEYS; first += 4) {
      const int row = first + warp::lane() / 8;
      const char* key = shfl_pointer(keys[first / 32], row % 32);
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom) {
        const u32 to = smem().keys[stage][atom].address() + SwizzleAtom<KEYS>::offset(row, chunk);
        ptx::cp_async_16(to, key + 128 * atom + 16 * chunk, key);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* to = smem().scales[stage] + 32 * half + warp::lane();
      if constexpr (PACKED) {
        ptx::cp_async_4(ptx::shared_address(to), scales[half]);
      } else {
        *to = plain_scale(p, keys[half]);
      }
    }
  }
};

template <class Scheduler>
KS_INLINE void gather_tiles(const Params& p, Scheduler scheduler, int producer_warp) {
  SharedStorage& s = smem();
  u32 iter = scheduler.first_iter;
#pragma unroll 1
  for (WorkTile work; scheduler.next(p, work); iter += work.end - work.begin) {
    const int first = work.begin + (producer_warp - iter) % PRODUCER_WARPS;
    TableEntries entries(p, work.group, first);  // read a tile ahead
#pragma unroll 1
    for (int tile = first; tile < work.end; tile += PRODUCER_WARPS) {
      const u32 mine = iter + tile - work.begin, stage = s.pipeline.stage(mine);
      const ScatteredTile source(p, entries, tile);
      entries = TableEntries(p, work.group, tile + PRODUCER_WARPS);
      s.pipeline.producer_acquire(mine);
      source.copy_to(p, stage);
      s.pipeline.producer_expect_copies(mine), s.pipeline.producer_commit(mine);
    }
  }
  ptx::cp_async_wait_all();
}

// The fence that the tensor cores need would stall a producer on its copies, or a warpgroup on its stores.
template <class Pipeline, class Scheduler, class Prepare>
KS_INLINE void relay_tiles(const Params& p, Pipeline& pipeline, Scheduler scheduler, u32 relay_warp, Prepare prepare) {
  u32 end = scheduler.first_iter, iter = end + (relay_warp + RELAY_WARPS - end % RELAY_WARPS) % RELAY_WARPS;
#pragma unroll 1
  for (WorkTile work; scheduler.next(p, work);) {
#pragma unroll 1
    for (end += work.end - work.begin; iter < end; iter += RELAY_WARPS) pipeline.relay(iter, prepare);
  }
}
