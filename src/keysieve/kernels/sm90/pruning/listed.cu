// The filtering scorer, for the keys that bound.cu has listed. A score has the same bits as there.
//   Consumer warpgroups 0, 1: the scorer's, for one list's rows. They take its tiles in turn.
//   Producer warps: two gather the listed keys with `cp.async`, and note their positions.
//   Relay warp: fences what was gathered for WGMMA.
#include "kernels/sm90/pruning/lists.cuh"
#include "kernels/sm90/token_scores/epilogue.cuh"

constexpr u32 NO_POSITION = 1 << 29;  // beyond any row

KS_INLINE u32* positions_in(u32 stage) {
  return reinterpret_cast<u32*>(smem().staging_buffers() + LANE_ROWS * CONSUMER_THREADS * STAGED) + stage * KEYS;
}

// To the consumer, a position is a place in the list.
struct ListFilter : ThresholdFilter {
  int positions[2];

  KS_INLINE void open(const Params& p, int n, int row, int limit) {
    ThresholdFilter::open(p, n, row, limit);
    positions[0] = positions[1] = NO_POSITION;
  }

  // Flushing together was measured to be slower than waiting for a staging buffer to fill.
  KS_INLINE void set_period(const Params&, int) { period_mask = -1; }

  KS_INLINE void note_tile(u32 stage, int row) {
    positions[0] = positions_in(stage)[row], positions[1] = positions_in(stage)[row + 8];
  }

  KS_INLINE void store(const Params&, int n, int, int limit, float first, float second) {
    push(n, positions[0], positions[0], limit, first), push(n, positions[1], positions[1], limit, second);
  }
};

template <>
struct EpilogueOf<Mode::listed> {
  using Type = ListFilter;
};

#include "kernels/sm90/token_scores/consumer.cuh"

// Keys `lane` and `lane + 32` of a tile, in the steps by which they are found. No step uses what it loads.
struct Positions {
  u32 of[2];

  KS_INLINE Positions(const Params& p, const Group& group, int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 index = TableEntries::key(tile, half);
      of[half] = index < u32(group.keys) ? *list_entry(p, group.first_row - p.offset, index) : NO_POSITION;
    }
  }
};

struct Located {
  Positions positions;
  Integer ids[2];

  KS_INLINE Located(const Params& p, const Group& group, Positions positions_) : positions(positions_) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 position = positions.of[half];
      ids[half] = position < u32(p.batch.capacity) ? p.batch.table(group.request, position / PAGE_SIZE) : -1;
    }
  }

  // Notes a key's position, and starts to copy its scale. Returns where the key lies, in units of 16 bytes. One that
  // is not in the cache gets the first key's codes, which its scale then hides.
  KS_INLINE u32 begin(const Params& p, u32 stage, int half) const {
    const int page = is_below(ids[half], p.pages) ? int(ids[half]) : -1, own = 32 * half + warp::lane();
    const u32 token = positions.of[half] % PAGE_SIZE;
    positions_in(stage)[own] = positions.of[half] < u32(p.batch.capacity) ? positions.of[half] : NO_POSITION;
    if constexpr (PACKED) {
      ptx::cp_async_4(ptx::shared_address(smem().scales[stage] + own), scale_address(p, page, token));
    } else {
      smem().scales[stage][own] = plain_scale(p, page >= 0);
    }
    return page < 0 ? 0 : page * u32(p.cache.stride / 16) + token * (KEY_BYTES / 16);
  }
};

// Eight lanes copy each key. The consumers leave few issue slots, so an address takes one shuffle and one multiply.
KS_INLINE void copy_keys(const Params& p, u32 stage, const u32 (&places)[2]) {
  const int lane = ptx::recompute(threadIdx.x) % 32;
  const uint4* cache = reinterpret_cast<const uint4*>(p.cache.data) + lane % 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll(ATOMS == 1 ? 8 : 2)
    for (int first = 0; first < 32; first += 4) {
      const uint4* from = cache + warp::shfl(places[half], first + lane / 8);
      const u32 to = smem().keys[stage][0].address() + SwizzleAtom<KEYS>::offset(first % 8 + lane / 8, lane % 8);
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom)
        ptx::cp_async_16(to + (atom * KEYS + 32 * half + first / 8 * 8) * 128, from + 8 * atom);
    }
  }
}

// The list is read two of this warp's tiles ahead, and the page table one.
KS_INLINE void gather_lists(const Params& p, TileScheduler scheduler) {
  KeyPipeline& pipeline = smem().pipeline;
  u32 iter = scheduler.first_iter;
#pragma unroll 1
  for (WorkTile work; scheduler.next(p, work); iter += work.end) {
    iter -= work.begin;  // of the list's first tile, had it been this CTA's
    const int first = work.begin + (uniform(warp::index()) - iter - work.begin) % PRODUCER_WARPS;
    Positions later(p, work.group, first + PRODUCER_WARPS);
    Located next(p, work.group, Positions(p, work.group, first));
#pragma unroll 1
    for (int tile = first; tile < work.end; tile += PRODUCER_WARPS) {
      const u32 mine = iter + tile, stage = pipeline.stage(mine);
      pipeline.producer_acquire(mine);
      const u32 places[] = {next.begin(p, stage, 0), next.begin(p, stage, 1)};
      next = Located(p, work.group, later), later = Positions(p, work.group, tile + 2 * PRODUCER_WARPS);
      copy_keys(p, stage, places);
      pipeline.producer_expect_copies(mine), pipeline.producer_commit(mine);
    }
  }
  ptx::cp_async_wait_all();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) keysieve_listed_score(const __grid_constant__ Params p) {
  run_warps<Consumer>(p, WARPGROUP / 32, [&](const TileScheduler& scheduler, int role) {
    if (role < PRODUCER_WARPS) gather_lists(p, scheduler);
    if (role == PRODUCER_WARPS) relay_tiles(p, smem().pipeline, scheduler, 0, [](u32) {});
  });
}
