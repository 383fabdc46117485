// The best product of each block of 128 keys, by persistent blocks that divide the work as the token scorer's do. The
// queries stay in registers and take the MMA's 64-wide side, so a thread finds a maximum among its own products.
#include "ops/token_scores/sm90/work.cuh"

constexpr int SLABS = SHARED_TILES ? 2 : 1;  // of 64 lines, for each team. A line is one head of one row.
constexpr int OWN_LINES = 2 * SLABS;         // of each thread

struct BlockParams {
  KS_BLOCKS_FIELDS
};

static_assert(sizeof(BlockParams) == KS_BLOCKS_BYTES, "a field's type has another size than launch.py packs");

struct Shared {
  Panel<TILE_KEYS> keys[STAGES][PANELS];
  Panel<64> queries[TEAMS][SLABS][PANELS];  // on their way to registers
  Pipeline<STAGES, Route::tma_to_mma> pipeline;
  u32 present[STAGES];  // whether the block's page is in the cache
  Tally tally;
  u32 unused;
};

static_assert(sizeof(Shared) == KS_SCORER_BYTES, "plan.py and kernel.cu disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }
KS_INLINE int blocks_of(int keys) { return (u32(keys) + TILE_KEYS - 1) / TILE_KEYS; }
KS_INLINE int blocks_seen(const Params& p, int row) {
  return blocks_of(p.batch.keys_seen(p.offset + row, p.batch.request_of(p.offset + row)));
}

KS_INLINE void request_blocks(const Params& p, const Work& work) {
  Shared& s = shared();
  each_page(p, work, [&](u32 turn, int page, int token) {
    const u32 stage = s.pipeline.stage(turn);
    s.pipeline.producer_acquire(turn);
    if (warp::lane() == 0) s.present[stage] = page >= 0;
    s.pipeline.producer_commit(turn, sizeof s.keys[0],
                               [&](const auto& tma) { request_panels(p, tma, s.keys[stage], page, token); });
  });
}

template <class To, class From>
KS_INLINE To bits_as(From value) {
  To bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

struct Team {
  const BlockParams& b;
  const Params& p;
  const Fragment at;
  const int index;
  uint4 queries[SLABS][4 * PANELS];
  int seen[OWN_LINES], least, first_line;  // `least` is of the warp's lines
  float kept[OWN_LINES];                   // a quad's lanes keep four blocks' scores, to store them together
  int kept_block = -1;

  KS_INLINE Team(const BlockParams& b_) : b(b_), p(b_.score), index(uniform(threadIdx.x / WARPGROUP)) {}

  KS_INLINE int line(int n) const { return SHARED_TILES * index * 64 * SLABS + n / 2 * 64 + at.row + n % 2 * 8; }

  // Each warp asks for its own lines. Those past the group's last repeat it.
  KS_INLINE void request_queries(const Group& group) const {
    const int chunk = warp::lane() % 8;
#pragma unroll
    for (int n = 0; n < 4 * SLABS; ++n) {
      const int own = 16 * at.warp + n % 4 * 4 + warp::lane() / 8;
      const u32 line = min(SHARED_TILES * index * 64 * SLABS + n / 4 * 64 + own, group.rows * HEADS - 1);
      const char* query = p.q.at(group.first_row - p.offset + line / HEADS, line % HEADS) + 16 * chunk;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        ptx::cp_async_16(shared().queries[index][n / 4][panel].address() + Panel<64>::offset(own, chunk),
                         query + 128 * panel);
    }
  }

  // Loads this team's lines of a group. Returns false if it has none.
  KS_INLINE bool open(const Group& group) {
    if (SHARED_TILES && index * 64 * SLABS >= group.rows * HEADS) return false;
    request_queries(group);
    u32 unseen = 0;
    first_line = (group.first_row - p.offset) * HEADS;
#pragma unroll
    for (int n = 0; n < OWN_LINES; ++n) {
      const int row = group.first_row + line(n) / HEADS;
      // With `query_starts` out of order, several groups may claim a row. Only its own request's may have it.
      const bool owned = line(n) / HEADS < group.rows && (DECODE || p.batch.request_of(row) == group.request);
      seen[n] = owned ? p.batch.keys_seen(row, group.request) : 0;
      if (seen[n]) unseen = max(unseen, ~u32(seen[n]));
    }
    least = ~warp::largest(unseen) & 0x7fffffff;
    ptx::cp_async_wait_all();
    __syncwarp();
    const int offset = Panel<64>::offset(16 * at.warp + warp::lane() % 16, warp::lane() / 16);
#pragma unroll
    for (int n = 0; n < SLABS * 4 * PANELS; ++n) {
      const int slab = n / (4 * PANELS), step = n % (4 * PANELS);
      queries[slab][step] =
          ptx::ldmatrix<false>(shared().queries[index][slab][step / 4].address() + (offset ^ step % 4 * 32));
    }
    __syncwarp();
    return true;
  }

  // The largest of a line's products, where `larger` takes two values of type T.
  template <class T, class Larger>
  static KS_INLINE float largest(const float (&products)[TILE_KEYS / 2], int half, Larger larger) {
    const auto product = [&](int n) { return bits_as<T>(products[n / 2 * 4 + 2 * half + n % 2]); };
    T tops[2] = {product(0), product(1)};
#pragma unroll
    for (int n = 2; n < TILE_KEYS / 4; n += 2)
      tops[n / 2 % 2] = larger(larger(tops[n / 2 % 2], product(n)), product(n + 1));
    T top = larger(tops[0], tops[1]);
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) top = larger(top, bits_as<T>(across_lanes(bits_as<float>(top), mask)));
    return bits_as<float>(top);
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
    float tops[2];
    bool wrong = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tops[half] = largest<int>(products, half, [](int a, int b) { return max(a, b); });
      wrong |= seen[2 * SLAB + half] > block * TILE_KEYS && !(tops[half] > 0.0f);
    }
    if (warp::vote(wrong)) {
      const auto skipping_nan = [](float a, float b) { return fmaxf(a, b); };
#pragma unroll
      for (int half = 0; half < 2; ++half)
        tops[half] = fmaxf(largest<float>(products, half, skipping_nan), minus_infinity());
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (mine) kept[2 * SLAB + half] = present ? tops[half] : minus_infinity();
    }
  }

  KS_INLINE void store() {
#pragma unroll
    for (int n = 0; n < OWN_LINES; ++n) {
      if (u32(kept_block) < u32(blocks_of(seen[n]))) {
        reinterpret_cast<float*>(p.out.at(first_line + line(n)))[kept_block] =
            kept_block < b.forced ? -minus_infinity() : kept[n] * float(p.scale);
      }
    }
    kept_block = -1;
  }

  KS_INLINE void score(u32 turn, int block, bool mine) {
    Shared& s = shared();
    const u32 stage = s.pipeline.stage(turn);
    const Operand keys(s.keys[stage][0]);
    float products[SLABS][TILE_KEYS / 2];
    s.pipeline.consumer_wait(turn);
    ptx::wgmma_fence();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
      for (int step = 0; step < 4 * PANELS; ++step)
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
    s.pipeline.consumer_release(turn);
    reduce<SLABS - 1>(products[SLABS - 1], block, mine, present);
  }

  KS_INLINE void run(const Work& work) {
    each_share(p, work, index, shared().pipeline, [&](const Item& item, int first, u32 to_turn) {
      if (!open(item.group)) return false;
#pragma unroll 1
      for (int block = first, lane = 0; block < item.end; block += TILE_STEP, lane = (lane + 1) % 4) {
        score(block + to_turn, block, lane == at.quad_lane);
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
  for (int line = thread; line < b.score.count * HEADS; line += threads) {
    const int blocks = blocks_seen(b.score, line / HEADS);
    b.lengths[line] = blocks > b.k ? blocks - b.local : min(blocks, b.k - b.local);
#pragma unroll 1
    for (int column = b.k - b.local; column < b.k; ++column) {
      const int block = max(blocks - b.k, 0) + column;
      b.chosen.line(line)[column] = block < blocks ? block : -1;
    }
  }
}

// A warp takes a line at a time.
KS_INLINE void fill_unseen(const Params& p, int thread, int threads) {
#pragma unroll 1
  for (int line = thread / 32; line < p.count * HEADS; line += threads / 32) {
#pragma unroll 1
    for (int block = blocks_seen(p, line / HEADS) + warp::lane(); block < blocks_of(p.batch.capacity); block += 32)
      reinterpret_cast<float*>(p.out.at(line))[block] = minus_infinity();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) keysieve_block_score(const __grid_constant__ BlockParams b) {
  constexpr int HELPERS = THREADS - MATH_THREADS - 32;
  const Params& p = b.score;
  shared().pipeline.init(1, (SHARED_TILES ? MATH_THREADS : WARPGROUP) / 32);
  if (threadIdx.x == MATH_THREADS) ptx::tma_prefetch_map(p.map);
  touch(b, shared().unused);
  const Fractions fractions;
  __syncthreads();
  ptx::pdl_wait();
  if (p.release_early) ptx::pdl_launch_dependents();

  const Work work(p, fractions, shared().tally);
  const int role = uniform(warp::index()) - MATH_THREADS / 32;
  if (role < 0) {
    if constexpr (SHARED_TILES) ptx::setmaxnreg_inc<MATH_REGISTERS>();
    Team(b).run(work);
  } else {
    if constexpr (SHARED_TILES) ptx::setmaxnreg_dec<LOADER_REGISTERS>();
    const int helper = blockIdx.x * HELPERS + threadIdx.x - (THREADS - HELPERS), helpers = gridDim.x * HELPERS;
    if (role == 0) request_blocks(p, work);
    if (role > 0) b.lengths ? prepare_selection(b, helper, helpers) : fill_unseen(p, helper, helpers);
  }
}
