// Block scores, by persistent CTAs with the token scorer's tile scheduler:
//   out[row, head, block] = scale · max over the block's 128 keys that the row sees of q[row, head] · key
//   Consumer warpgroups 0, 1: Q stays in registers on WGMMA's M side, so a thread finds a maximum in its own products.
//   Producer, warp 8: one TMA load for each block. The last three warps write what top-k needs, or -inf where unseen.
#include "kernels/sm90/token_scores/scheduler.cuh"

constexpr int SLABS =
    SHARED_TILES ? 2 : 1;            // of 64 tile rows, for each warpgroup. A tile row is one head of one query.
constexpr int OWN_ROWS = 2 * SLABS;  // of each thread

KS_HOST_STRUCT(BlockParams, BLOCKS);

struct SharedStorage {
  SwizzleAtom<TILE_KEYS> keys[STAGES][ATOMS];
  SwizzleAtom<64> queries[WARPGROUPS][SLABS][ATOMS];  // on their way to registers
  Pipeline<STAGES, Route::tma_to_mma> pipeline;
  u32 present[STAGES];  // whether the block's page is in the cache
  SchedulerStorage scheduling;
  u32 unused;
};

static_assert(sizeof(SharedStorage) == KS_SCORER_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }
KS_INLINE int blocks_of(int keys) { return (u32(keys) + TILE_KEYS - 1) / TILE_KEYS; }
KS_INLINE int blocks_seen(const Params& p, int row) {
  return blocks_of(p.batch.keys_seen(p.offset + row, p.batch.request_of(p.offset + row)));
}

KS_INLINE void request_blocks(const Params& p, const TileScheduler& scheduler) {
  SharedStorage& s = smem();
  each_page(p, scheduler, [&](u32 iter, int page, int token) {
    const u32 stage = s.pipeline.stage(iter);
    s.pipeline.producer_acquire(iter);
    if (warp::lane() == 0) s.present[stage] = page >= 0;
    s.pipeline.producer_commit(iter, sizeof s.keys[0],
                               [&](const auto& tma) { request_atoms(p, tma, s.keys[stage], page, token); });
  });
}

template <class To, class From>
KS_INLINE To bits_as(From value) {
  To bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

struct Consumer {
  const BlockParams& b;
  const Params& p;
  const Fragment at;
  const int index;
  uint4 queries[SLABS][4 * ATOMS];
  int seen[OWN_ROWS], least, first_m;  // `least` is of the warp's tile rows
  float kept[OWN_ROWS];                // a quad's lanes keep four blocks' scores, to store them together
  int kept_block = -1;

  KS_INLINE Consumer(const BlockParams& b_) : b(b_), p(b_.score), index(uniform(threadIdx.x / WARPGROUP)) {}

  KS_INLINE int own_m(int n) const { return SHARED_TILES * index * 64 * SLABS + n / 2 * 64 + at.row + n % 2 * 8; }

  // Each warp starts copying its own tile rows of Q. Those past the group's last repeat it.
  KS_INLINE void request_queries(const Group& group) const {
    const int chunk = warp::lane() % 8;
#pragma unroll
    for (int n = 0; n < 4 * SLABS; ++n) {
      const int own = 16 * at.warp + n % 4 * 4 + warp::lane() / 8;
      const u32 m = min(SHARED_TILES * index * 64 * SLABS + n / 4 * 64 + own, group.rows * HEADS - 1);
      const char* query = p.q.at(group.first_row - p.offset + m / HEADS, m % HEADS) + 16 * chunk;
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom)
        ptx::cp_async_16(smem().queries[index][n / 4][atom].address() + SwizzleAtom<64>::offset(own, chunk),
                         query + 128 * atom);
    }
  }

  // Loads this warpgroup's part of a group's Q. Returns false if it has none.
  KS_INLINE bool open(const Group& group) {
    if (SHARED_TILES && index * 64 * SLABS >= group.rows * HEADS) return false;
    request_queries(group);
    u32 unseen = 0;
    first_m = (group.first_row - p.offset) * HEADS;
#pragma unroll
    for (int n = 0; n < OWN_ROWS; ++n) {
      const int row = group.first_row + own_m(n) / HEADS;
      // With `query_starts` out of order, several groups may claim a row. Only its own request's may have it.
      const bool owned = own_m(n) / HEADS < group.rows && (DECODE || p.batch.request_of(row) == group.request);
      seen[n] = owned ? p.batch.keys_seen(row, group.request) : 0;
      if (seen[n]) unseen = max(unseen, ~u32(seen[n]));
    }
    least = ~warp::reduce_max(unseen) & 0x7fffffff;
    ptx::cp_async_wait_all();
    __syncwarp();
    const int offset = SwizzleAtom<64>::offset(16 * at.warp + warp::lane() % 16, warp::lane() / 16);
#pragma unroll
    for (int n = 0; n < SLABS * 4 * ATOMS; ++n) {
      const int slab = n / (4 * ATOMS), step = n % (4 * ATOMS);
      queries[slab][step] =
          ptx::ldmatrix<false>(smem().queries[index][slab][step / 4].address() + (offset ^ step % 4 * 32));
    }
    __syncwarp();
    return true;
  }

  // The largest of a tile row's products, where `larger` takes two values of type T.
  template <class T, class Larger>
  static KS_INLINE float max_of(const float (&products)[TILE_KEYS / 2], int half, Larger larger) {
    const auto product = [&](int n) { return bits_as<T>(products[n / 2 * 4 + 2 * half + n % 2]); };
    T maxes[2] = {product(0), product(1)};
#pragma unroll
    for (int n = 2; n < TILE_KEYS / 4; n += 2)
      maxes[n / 2 % 2] = larger(larger(maxes[n / 2 % 2], product(n)), product(n + 1));
    T row_max = larger(maxes[0], maxes[1]);
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2)
      row_max = larger(row_max, bits_as<T>(shfl_xor(bits_as<float>(row_max), mask)));
    return bits_as<float>(row_max);
  }

  // As integers, three values take one instruction. That order is right if it gives a positive number, and not NaN.
  template <int SLAB>
  KS_INLINE void reduce(float (&products)[TILE_KEYS / 2], int block, bool mine, bool present) {
    ptx::pin(products);
    if ((block + 1) * TILE_KEYS > least) {
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) {
        const int limit = seen[2 * SLAB + i / 2 % 2] - block * TILE_KEYS - 2 * at.quad_lane;
        products[i] = i / 4 * 8 + i % 2 < limit ? products[i] : minus_infinity();
      }
    }
    float maxes[2];
    bool wrong = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      maxes[half] = max_of<int>(products, half, [](int a, int b) { return max(a, b); });
      wrong |= seen[2 * SLAB + half] > block * TILE_KEYS && !(maxes[half] > 0.0f);
    }
    if (warp::ballot(wrong)) {
      const auto skipping_nan = [](float a, float b) { return fmaxf(a, b); };
#pragma unroll
      for (int half = 0; half < 2; ++half)
        maxes[half] = fmaxf(max_of<float>(products, half, skipping_nan), minus_infinity());
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (mine) kept[2 * SLAB + half] = present ? maxes[half] : minus_infinity();
    }
  }

  KS_INLINE void store() {
#pragma unroll
    for (int n = 0; n < OWN_ROWS; ++n) {
      if (u32(kept_block) < u32(blocks_of(seen[n]))) {
        reinterpret_cast<float*>(p.out.at(first_m + own_m(n)))[kept_block] =
            kept_block < b.forced ? -minus_infinity() : kept[n] * float(p.scale);
      }
    }
    kept_block = -1;
  }

  KS_INLINE void score(u32 iter, int block, bool mine) {
    SharedStorage& s = smem();
    const u32 stage = s.pipeline.stage(iter);
    const SmemDescriptor keys(s.keys[stage][0]);
    float products[SLABS][TILE_KEYS / 2];
    s.pipeline.consumer_wait(iter);
    ptx::wgmma_fence();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
      for (int step = 0; step < 4 * ATOMS; ++step)
        ptx::wgmma<INPUT>(products[slab], queries[slab][step], keys + (step / 4 * TILE_KEYS * 128 + step % 4 * 32),
                          step);
      ptx::wgmma_commit();
    }
    const bool present = s.present[stage];
    if (mine) kept_block = block;
    if constexpr (SLABS == 2) {
      ptx::wgmma_wait<1>();
      reduce<0>(products[0], block, mine, present);
    }
    ptx::wgmma_wait<0>();
    s.pipeline.consumer_release(iter);
    reduce<SLABS - 1>(products[SLABS - 1], block, mine, present);
  }

  KS_INLINE void run(const TileScheduler& scheduler) {
    each_consumer_tile(p, scheduler, index, smem().pipeline, [&](const WorkTile& work, int first, u32 to_iter) {
      if (!open(work.group)) return false;
#pragma unroll 1
      for (int block = first, lane = 0; block < work.end; block += TILE_STEP, lane = (lane + 1) % 4) {
        score(block + to_iter, block, lane == at.quad_lane);
        if (lane == 3) store();
      }
      store();
      return true;
    });
  }
};

// As `_prepare_selection` in the Triton kernel. `thread` counts those of the grid that take part.
KS_INLINE void prepare_selection(const BlockParams& b, int thread, int threads) {
#pragma unroll 1
  for (int m = thread; m < b.score.count * HEADS; m += threads) {
    const int blocks = blocks_seen(b.score, m / HEADS);
    b.lengths[m] = blocks > b.k ? blocks - b.local : min(blocks, b.k - b.local);
#pragma unroll 1
    for (int column = b.k - b.local; column < b.k; ++column) {
      const int block = max(blocks - b.k, 0) + column;
      b.chosen.row_ptr(m)[column] = block < blocks ? block : -1;
    }
  }
}

// A warp takes one head of one query at a time.
KS_INLINE void fill_unseen(const Params& p, int thread, int threads) {
#pragma unroll 1
  for (int m = thread / 32; m < p.count * HEADS; m += threads / 32) {
#pragma unroll 1
    for (int block = blocks_seen(p, m / HEADS) + warp::lane(); block < blocks_of(p.batch.capacity); block += 32)
      reinterpret_cast<float*>(p.out.at(m))[block] = minus_infinity();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) keysieve_block_score(const __grid_constant__ BlockParams b) {
  constexpr int HELPERS = THREADS - CONSUMER_THREADS - 32;
  const Params& p = b.score;
  smem().pipeline.init(1, (SHARED_TILES ? CONSUMER_THREADS : WARPGROUP) / 32);
  if (threadIdx.x == CONSUMER_THREADS) ptx::tma_prefetch_map(p.map);
  prefetch_params(b, smem().unused);
  const Fractions fractions;
  __syncthreads();
  ptx::pdl_wait();
  if (p.release_early) ptx::pdl_launch_dependents();

  const TileScheduler scheduler(p, fractions, smem().scheduling);
  const int role = uniform(warp::index()) - CONSUMER_THREADS / 32;
  if (role < 0) {
    if constexpr (SHARED_TILES) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer(b).run(scheduler);
  } else {
    if constexpr (SHARED_TILES) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    const int helper = blockIdx.x * HELPERS + threadIdx.x - (THREADS - HELPERS), helpers = gridDim.x * HELPERS;
    if (role == 0) request_blocks(p, scheduler);
    if (role > 0) b.lengths ? prepare_selection(b, helper, helpers) : fill_unseen(p, helper, helpers);
  }
}
