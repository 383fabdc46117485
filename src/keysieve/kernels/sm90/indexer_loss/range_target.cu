// The target of the indexer's loss over a latent cache, for 128 keys of a pass' list and a chunk of its rows:
//   T[row, key] = log Σ over heads of exp(scale · q · key - lse)
// A tile row is one head of one row. Keys take WGMMA's M side, so a quad of threads holds all of a row's heads.
//   Consumer warpgroups 0, 1: each keeps 64 keys in registers. They run half a tile apart, so that one multiplies
//     while the other sums.
//   Producer, a warp of warpgroup 2: streams Q by TMA, a swizzle atom of 128 tile rows for each pipeline stage.
#include "kernels/include/pipeline.cuh"
#include "kernels/sm90/indexer_loss/heads.cuh"

constexpr int HEADS = KS_HEADS, ATOMS = KS_ATOMS, PAGE_SIZE = KS_PAGE_SIZE, STAGES = KS_STAGES;
constexpr int WARPGROUPS = 2, TILE_KEYS = WARPGROUPS * KEYS, TILE_N = KS_TILE_N, TILE_ROWS = TILE_N / HEADS;
constexpr int CHUNK_ROWS = KS_CHUNK_N / HEADS;
constexpr int CONSUMER_THREADS = WARPGROUPS * WARPGROUP, STAGGER_BARRIER = 1;
constexpr int CONSUMER_REGISTERS = 240, PRODUCER_REGISTERS = 24;

KS_HOST_STRUCT(Params, PARAMS);

struct SharedStorage {
  SwizzleAtom<TILE_N> q[STAGES];
  alignas(8) float lse[CHUNK_ROWS * HEADS];  // in base 2
  Pipeline<STAGES, Route::tma_to_mma> pipeline;
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// CTAs that run at the same time have the same rows, which L2 then holds. Every warp finds the same.
struct WorkTile {
  int first_key, first_row, begin, end;  // the chunk's tiles [begin, end) have the rows that see one of these keys

  KS_INLINE WorkTile(const Params& p)
      : first_key(blockIdx.x % p.key_tiles * TILE_KEYS), first_row(blockIdx.x / p.key_tiles * CHUNK_ROWS) {
    u32 from_first = 0, to_last = 0;
    for (int row = warp::lane(); row < min(CHUNK_ROWS, p.rows - first_row); row += 32) {
      const int* range = p.ranges + 2 * (first_row + row);
      if (range[0] < first_key + TILE_KEYS && range[1] > first_key)
        from_first = max(from_first, u32(CHUNK_ROWS - row)), to_last = row + 1;
    }
    begin = (CHUNK_ROWS - warp::reduce_max(from_first)) / TILE_ROWS;
    end = (warp::reduce_max(to_last) + TILE_ROWS - 1) / TILE_ROWS;
  }
};

KS_INLINE void produce(const Params& p, const WorkTile& work) {
  SharedStorage& s = smem();
  PipelineState<STAGES> at;
#pragma unroll 1
  for (int step = work.begin * ATOMS; step < work.end * ATOMS; ++step, at = at.next()) {
    s.pipeline.producer_acquire(at);
    s.pipeline.producer_commit(at, sizeof s.q[0], [&](auto tma) {
      const int tile_row = work.first_row * HEADS + step / ATOMS * TILE_N;
      tma.template load_box<false>(s.q[at.stage].address(), p.q, 0, tile_row, step % ATOMS * 128);
    });
  }
}

using Products = float[TILE_N / 2];  // [keys, tile rows]

struct Consumer {
  const Params& p;
  const WorkTile& work;
  const int index = uniform(threadIdx.x / WARPGROUP);
  uint4 keys[4 * ATOMS];
  PipelineState<STAGES> at;

  KS_INLINE int own_key() const { return work.first_key + KEYS * index + Fragment(ptx::recompute(threadIdx.x)).row; }

  // A dead key is zeros.
  KS_INLINE Consumer(const Params& p_, const WorkTile& work_) : p(p_), work(work_) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = p.slots[own_key() + 8 * half];
      const u32* from = reinterpret_cast<const u32*>(p.keys.at(slot / PAGE_SIZE, slot % PAGE_SIZE)) + threadIdx.x % 4;
#pragma unroll
      for (int step = 0; step < 4 * ATOMS; ++step) {
        (half ? keys[step].y : keys[step].x) = slot >= 0 ? from[8 * step] : 0;
        (half ? keys[step].w : keys[step].z) = slot >= 0 ? from[8 * step + 4] : 0;
      }
    }
#pragma unroll
    for (uint4& one : keys) ptx::pin(one);
  }

  // With `lets_other_start`, the other warpgroup is waiting for this one to get ahead.
  KS_INLINE void multiply(Products& products, bool lets_other_start) {
    SharedStorage& s = smem();
    PipelineState<STAGES> earlier;
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      s.pipeline.consumer_wait(at);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        ptx::wgmma<ptx::Input::bf16>(products, keys[4 * atom + step], SmemDescriptor(s.q[at.stage]) + 32 * step,
                                     atom + step);
      ptx::wgmma_commit();
      if (atom > 0) ptx::wgmma_wait<1>(), s.pipeline.consumer_release(earlier);
      if (atom == ATOMS / 2 && lets_other_start) ptx::named_barrier(STAGGER_BARRIER, CONSUMER_THREADS);
      earlier = at, at = at.next();
    }
    ptx::wgmma_wait<0>();
    s.pipeline.consumer_release(earlier);
    ptx::pin(products);
  }

  KS_INLINE void sum_heads(Products& products, int tile) const {
    const int quad_lane = ptx::recompute(threadIdx.x) % 4;
    const float2* lse = reinterpret_cast<const float2*>(smem().lse + tile * TILE_N) + quad_lane;
    const float scale = float(p.scale) * LOG2_E;
#pragma unroll
    for (int n = 0; n < TILE_N / 2; ++n)
      products[n] = fmaf(products[n], scale, n % 2 ? -lse[n / 4 * 4].y : -lse[n / 4 * 4].x);
#pragma unroll
    for (int n = 0; n < 2 * TILE_ROWS; ++n) {
      const int row = n / 2, half = n % 2;
      const float target = log_sum_of_heads<HEADS>(products + row * HEADS / 2, half);
      if (quad_lane == n % 4) p.out.row_ptr(work.first_row + tile * TILE_ROWS + row)[own_key() + 8 * half] = target;
    }
  }
};

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + WARPGROUP, 1)
    keysieve_loss_target(const __grid_constant__ Params p) {
  const WorkTile work(p);
  if (work.begin >= work.end) return;
  smem().pipeline.init(1, CONSUMER_THREADS / 32);
#pragma unroll 8
  for (int n = work.begin * TILE_N + threadIdx.x; n < work.end * TILE_N; n += CONSUMER_THREADS + WARPGROUP) {
    const int row = work.first_row + n / HEADS;
    smem().lse[n] = row < p.rows ? *reinterpret_cast<const float*>(p.lse.at(row, n % HEADS)) * LOG2_E : 0.0f;
  }
  __syncthreads();
  if (uniform(threadIdx.x < CONSUMER_THREADS)) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer wg(p, work);
    if (wg.index == 1) ptx::named_barrier(STAGGER_BARRIER, CONSUMER_THREADS);
#pragma unroll 1
    for (int tile = work.begin; tile < work.end; ++tile) {
      Products products;
      wg.multiply(products, wg.index == 0 && tile == work.begin), wg.sum_heads(products, tile);
    }
  } else {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (uniform(warp::index() % 4) == 0) produce(p, work);
  }
}
