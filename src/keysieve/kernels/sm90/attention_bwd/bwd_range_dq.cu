// dQ over ranges of a grouped-query cache, by persistent CTAs. A work tile has up to 128 tile rows of one request:
//   P = exp(scale · Q Kᵀ - lse)    dS = P ∘ (dO Vᵀ - delta)    dQ = scale · dS K
// A tile row is one head of one entry. Work tiles are those of portable/attention_bwd/block_kernels.py.
//   Consumer warpgroups 0, 1: each holds Q, dO and dQ of 64 tile rows in registers.
//   Producer warpgroup 2: a warp for each two pipeline stages gathers K and V.
#include "kernels/sm90/attention_bwd/grouped.cuh"

constexpr int PRODUCER_WARPS = STAGES / 2;
constexpr u32 BF16_NAN = 0x7fff;

struct Item {
  int begin, end, request, kv_head;
};

KS_HOST_STRUCT(Params, PARAMS);

struct Stage {
  SwizzleAtom<KEYS> keys[ATOMS], values[ATOMS];
};

struct Mask {
  u32 live[2];  // a bit for each key
  int masked;   // whether any tile row misses a key
};

struct SharedStorage {
  Stage stages[STAGES];
  Mask masks[STAGES];
  Pipeline<STAGES, Route::stores_to_mma> pipeline;
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// Its entries are in the order of how many keys they see. So some see [first, last), and all see [every, until).
struct WorkTile : Item {
  int first, last, every, until;

  KS_INLINE int place(const Params& p, u32 m) const { return head_index(p.order[m / GROUP], kv_head, m); }

  KS_INLINE WorkTile(const Params& p, const Item& item) : Item(item) {
    const float4 least = p.stats[place(p, begin)], most = p.stats[place(p, end - 1)];
    first = uniform(least.w), until = least.z, every = most.w, last = uniform(most.z);
  }
};

// From the last, which in a prompt has the most keys, and each round in the opposite order.
template <class Visit>
KS_INLINE void each_work_tile(const Params& p, Visit visit) {
#pragma unroll 1
  for (int round = 0; round * gridDim.x < p.count; ++round) {
    const int index = p.count - 1 - round * gridDim.x - (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const Item item = index >= 0 ? p.items[index] : Item{};
    if (uniform(item.begin < item.end)) visit(WorkTile(p, item));
  }
}

// 0 × NaN in dS K would spoil the queries that do not see a key. So its value takes the NaN, and passes it on to dS.
KS_INLINE void move_not_finite_to_values(Stage& stage) {
#pragma unroll 1
  for (int key = warp::lane(); key < KEYS; key += 32) {
#pragma unroll 1
    for (int chunk = 0; chunk < 8 * ATOMS; ++chunk) {
      const int offset = SwizzleAtom<KEYS>::offset(key, chunk % 8);
      if (uint4 v = stage.keys[chunk / 8].at<uint4>(offset); clear_if_not_finite(v))
        stage.keys[chunk / 8].at<uint4>(offset) = v, stage.values[0].at<u32>(offset) = BF16_NAN;
    }
  }
}

// A dead key is zeros. The warp has no other copy in flight when it fences these for the tensor cores.
KS_INLINE void gather(const Params& p, const WorkTile& work, int start, u32 iter) {
  SharedStorage& s = smem();
  int pages[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 position = start + 32 * half + warp::lane();
    const Integer page = position < work.last ? p.table(work.request, position / PAGE_SIZE) : -1;
    pages[half] = is_below(page, p.pages) ? page : -1;
  }
  const u32 live[] = {warp::ballot(pages[0] >= 0), warp::ballot(pages[1] >= 0)};
  const bool masked = start < work.every || start + KEYS > work.until || ~(live[0] & live[1]);
  Stage& stage = s.stages[s.pipeline.stage(iter)];
  s.pipeline.producer_acquire(iter);
  if (warp::lane() == 0) s.masks[s.pipeline.stage(iter)] = {{live[0], live[1]}, masked};
#pragma unroll 1
  for (int round = 0; round < KEYS / 4; ++round) {
    const int key = 4 * round + warp::lane() / 8, chunk = warp::lane() % 8, token = u32(start + key) % PAGE_SIZE;
    const int page = warp::shfl(round < 8 ? pages[0] : pages[1], key % 32);
    const int offset = SwizzleAtom<KEYS>::offset(key, chunk);
    const char* k = p.keys.at(max(page, 0), token, work.kv_head) + 16 * chunk;
    const char* v = p.values.at(max(page, 0), token, work.kv_head) + 16 * chunk;
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      ptx::cp_async_16(stage.keys[atom].address() + offset, k + 128 * atom, page >= 0);
      ptx::cp_async_16(stage.values[atom].address() + offset, v + 128 * atom, page >= 0);
    }
  }
  ptx::cp_async_wait_all();
  if (masked) __syncwarp(), move_not_finite_to_values(stage);
  s.pipeline.producer_commit(iter);
}

KS_INLINE void produce(const Params& p) {
  const u32 own = uniform(warp::index() % 4);
  u32 iter = 0;
  each_work_tile(p, [&](const WorkTile& work) {
#pragma unroll 1
    for (int start = work.first; start < work.last; start += KEYS, ++iter)
      if (iter % PRODUCER_WARPS == own) gather(p, work, start, iter);
  });
}

using Products = float[KEYS / 2];  // S or dP, [tile rows, keys]
using Held = uint4[DIM / 16];

// A thread has a quarter of two tile rows. Those past the work tile's end repeat its last, and are not stored.
struct Consumer {
  Held q, d_out;
  float4 stats[2];
  float d_q[DIM / 2] = {};

  static KS_INLINE int tile_row(const WorkTile& work, int half) {
    const u32 thread = ptx::recompute(threadIdx.x);
    return work.begin + thread / WARPGROUP * 64 + Fragment(thread).row + 8 * half;
  }

  static KS_INLINE void load(Held& held, const u16* rows, int place, int half) {
    const u32* from = reinterpret_cast<const u32*>(rows + i64(place) * DIM) + threadIdx.x % 4;
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step)
      (half ? held[step].y : held[step].x) = from[8 * step], (half ? held[step].w : held[step].z) = from[8 * step + 4];
  }

  KS_INLINE Consumer(const Params& p, const WorkTile& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = work.place(p, min(tile_row(work, half), work.end - 1));
      stats[half] = p.stats[place], load(q, p.q, place, half), load(d_out, p.d_out, place, half);
    }
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) ptx::pin(q[step]), ptx::pin(d_out[step]);
  }

  static KS_INLINE void multiply(Products& products, const Held& rows, SmemDescriptor keys) {
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step)
      ptx::wgmma<INPUT>(products, rows[step], keys + (step / 4 * sizeof(SwizzleAtom<KEYS>) + step % 4 * 32), step);
    ptx::wgmma_commit();
  }

  KS_INLINE void hide(Products& ds, const Mask& mask, int start) const {
    const int first = 2 * (threadIdx.x % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = int(stats[half].z) - start - first, oldest = int(stats[half].w) - start - first;
#pragma unroll
      for (int n = 0; n < KEYS / 4; ++n) {
        const int key = n / 2 * 8 + n % 2;
        const bool attends = key >= oldest && key < seen && mask.live[key / 32] >> first >> key % 32 & 1;
        float& own = ds[n / 2 * 4 + 2 * half + n % 2];
        own = attends ? own : 0.0f;
      }
    }
  }

  KS_INLINE void add(float scale, int start, PipelineState<STAGES> at) {
    SharedStorage& s = smem();
    const SmemDescriptor keys(s.stages[at.stage].keys[0]);
    Products probs, ds;
    s.pipeline.consumer_wait(at);
    ptx::wgmma_fence();
    multiply(probs, q, keys), multiply(ds, d_out, s.stages[at.stage].values[0]);
    const bool masked = uniform(s.masks[at.stage].masked);
    ptx::wgmma_wait<1>();
    ptx::pin(probs);
#pragma unroll
    for (int n = 0; n < KEYS / 2; ++n) probs[n] = ptx::exp2(fmaf(probs[n], scale, -stats[n / 2 % 2].x));
    ptx::pin(probs);
    ptx::wgmma_wait<0>();
    ptx::pin(ds);
#pragma unroll
    for (int n = 0; n < KEYS / 2; ++n) ds[n] = probs[n] * (ds[n] - stats[n / 2 % 2].y);
    if (masked) hide(ds, s.masks[at.stage], start);

    uint4 held[KEYS / 16];
    pack_operand<INPUT>(held, ds);
    ptx::pin(d_q);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) ptx::wgmma<INPUT, true>(d_q, held[step], keys + step * 16 * 128, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(d_q);
    s.pipeline.consumer_release(at);
  }

  KS_INLINE void store(const Params& p, const WorkTile& work) const {
    const float scale = p.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int m = tile_row(work, half);
      if (m >= work.end) continue;
      u32* to = reinterpret_cast<u32*>(p.d_q + i64(work.place(p, m)) * DIM) + threadIdx.x % 4;
#pragma unroll
      for (int n = 0; n < DIM / 8; ++n)
        to[4 * n] = ptx::pack<INPUT>(d_q[4 * n + 2 * half] * scale, d_q[4 * n + 2 * half + 1] * scale);
    }
  }
};

KS_INLINE void consume(const Params& p) {
  const float scale = float(p.scale) * LOG2_E;
  PipelineState<STAGES> at;
  each_work_tile(p, [&](const WorkTile& work) {
    Consumer wg(p, work);
#pragma unroll 1
    for (int start = work.first; start < work.last; start += KEYS, at = at.next()) wg.add(scale, start, at);
    wg.store(p, work);
  });
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + WARPGROUP, 1)
    keysieve_bwd_range_dq(const __grid_constant__ Params p) {
  smem().pipeline.init(1, CONSUMER_THREADS / 32);
  __syncthreads();
  if (uniform(threadIdx.x < CONSUMER_THREADS)) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(p);
  } else {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (uniform(warp::index() % 4) < PRODUCER_WARPS) produce(p);
  }
}
