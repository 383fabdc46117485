// The backward pass for one tile of 128 keys of a grouped-query cache, and the queries that attend to it:
//   Pᵀ = exp(scale · K Qᵀ - lse)    dSᵀ = Pᵀ ∘ (V dOᵀ - delta)
//   dV += Pᵀ dO                     dK += scale · dSᵀ Q         partial dQ = scale · dS K, only BY_PICK of a block
// A tile row is one head of one entry. Work tiles are those of portable/attention_bwd/block_kernels.py.
//   Consumer warpgroups 0, 1: each holds dK and dV of 64 keys in registers, and finds half the dims of dQ.
//   Producer warpgroup 2: a warp for each pipeline stage gathers Q, dO and their row statistics.
#include "kernels/sm90/attention_bwd/grouped.cuh"

constexpr bool BY_PICK = KS_BY_PICK;
constexpr int TILE_KEYS = WARPGROUPS * KEYS, TILE_M = 64, CONSUMER_BARRIER = 1;

// `splits` CTAs share a work tile, and take its steps in turn.
struct WorkTile {
  int begin, end, request, kv_head, first, limit;

  KS_INLINE int steps(u32 splits) const {
    return uniform((u32(end - begin + TILE_M - 1) / TILE_M + splits - 1 - blockIdx.x % splits) / splits);
  }
};

KS_HOST_STRUCT(Params, PARAMS);

struct alignas(8) RowStats {
  float lse[TILE_M], delta[TILE_M], seen[TILE_M], oldest[TILE_M];
  int partial[TILE_M];  // the row of `dq_partials`, or -1
  int masked;           // whether any tile row misses a key
};

struct SharedStorage {
  SwizzleAtom<TILE_KEYS> keys[ATOMS], values[ATOMS];
#if KS_BY_PICK
  SwizzleAtom<TILE_KEYS> ds[2];  // the steps take them in turn
#endif
  SwizzleAtom<TILE_M> q[STAGES][ATOMS], d_out[STAGES][ATOMS];
  RowStats stats[STAGES];
  Pipeline<STAGES, Route::stores_to_mma> pipeline;
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// Each stage has a warp of its own, which has no other copy in flight when it fences them for the tensor cores.
//
// A prompt's tiles of keys have its rows from their own position to the end. So a wave of CTAs that goes backward reads
// the same queries at the same time, which L2 then holds. Those finish one by one, just as the next wave needs to start
// if it goes forward.
KS_INLINE void produce(const Params& p, const WorkTile& work, int stage) {
  SharedStorage& s = smem();
  RowStats& own = s.stats[stage];
  const int steps = work.steps(p.splits);
  const bool backward = !BY_PICK && blockIdx.x / p.wave % 2 == 0;
#pragma unroll 1
  for (int step = stage; step < steps; step += STAGES) {
    const u32 first = work.begin + ((backward ? steps - 1 - step : step) * p.splits + blockIdx.x % p.splits) * TILE_M;
    int at[2], partial[2];
    float4 stats[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 m = first + 32 * half + warp::lane();
      at[half] = partial[half] = -1, stats[half] = {};
      if (m >= work.end) continue;
      const u32 pick = p.order[m / GROUP];
      at[half] = head_index(BY_PICK ? pick / p.picks : pick, work.kv_head, m);
      stats[half] = p.stats[at[half]], partial[half] = pick * GROUP + m % GROUP;
    }
    s.pipeline.producer_acquire(step);
    bool masked = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int m = 32 * half + warp::lane();
      const auto [lse, delta, seen, oldest] = stats[half];
      own.lse[m] = lse, own.delta[m] = delta, own.seen[m] = seen;
      masked |= seen < work.limit;
      if constexpr (BY_PICK)
        own.partial[m] = partial[half];
      else
        own.oldest[m] = oldest, masked |= oldest > work.first;
    }
    masked = warp::ballot(masked);
    if (warp::lane() == 0) own.masked = masked;
#pragma unroll 1
    for (int round = 0; round < TILE_M / 4; ++round) {
      const int m = 4 * round + warp::lane() / 8, chunk = warp::lane() % 8;
      const int place = warp::shfl(round < 8 ? at[0] : at[1], m % 32);
      const i64 from = i64(max(place, 0)) * DIM + 8 * chunk;
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom) {
        const int offset = SwizzleAtom<TILE_M>::offset(m, chunk);
        ptx::cp_async_16(s.q[stage][atom].address() + offset, p.q + from + 64 * atom, place >= 0);
        ptx::cp_async_16(s.d_out[stage][atom].address() + offset, p.d_out + from + 64 * atom, place >= 0);
      }
    }
    ptx::cp_async_wait_all();
    s.pipeline.producer_commit(step);
  }
}

// A quad brings in a key and its value, as zeros if it is dead. Returns what to add to the key's logits: -inf if so. A
// key that is not finite gets NaN there and zeros in its dims, or it would spoil the queries that do not see it.
KS_INLINE float load_key(const Params& p, const WorkTile& work, int key) {
  SharedStorage& s = smem();
  const int quad_lane = threadIdx.x % 4, position = work.first + key, token = position % PAGE_SIZE;
  const Integer page = position < work.limit ? p.table(work.request, position / PAGE_SIZE) : -1;
  const bool live = is_below(page, p.pages);
  if (quad_lane == 0)
    p.places[i64(blockIdx.x) * TILE_KEYS + key] = live ? (page * PAGE_SIZE + token) * KV_HEADS + work.kv_head : -1;
  bool not_finite = false;
#pragma unroll
  for (int n = 0; n < 2 * ATOMS; ++n) {
    const int offset = SwizzleAtom<TILE_KEYS>::offset(key, n % 2 * 4 + quad_lane), from = 64 * n + 16 * quad_lane;
    ptx::cp_async_16(s.values[n / 2].address() + offset, p.values.at(live * page, token, work.kv_head) + from, live);
    uint4 v = live ? *reinterpret_cast<const uint4*>(p.keys.at(page, token, work.kv_head) + from) : uint4{};
    not_finite |= clear_if_not_finite(v);
    s.keys[n / 2].at<uint4>(offset) = v;
  }
  not_finite = warp::ballot(not_finite) >> (warp::lane() & ~3) & 15;
  return !live ? minus_infinity() : not_finite ? __uint_as_float(0x7fffffff) : 0.0f;
}

using Products = float[TILE_M / 2];  // Sᵀ or dPᵀ, [keys, tile rows]
using Held = uint4[TILE_M / 16];

struct Consumer {
  const Params& p;
  const int index = uniform(threadIdx.x / WARPGROUP);
  float d_keys[DIM / 2] = {}, d_values[DIM / 2] = {};
  float position, biases[2];  // of this thread's first key, and of both
  bool biased;

  KS_INLINE Consumer(const Params& p_, const WorkTile& work) : p(p_) {
    const int key = KEYS * index + Fragment().row;
    position = work.first + key, biases[0] = load_key(p, work, key), biases[1] = load_key(p, work, key + 8);
    biased = warp::ballot(biases[0] != 0.0f || biases[1] != 0.0f);
    ptx::cp_async_wait_all();
    ptx::fence_proxy_async();
    ptx::named_barrier(CONSUMER_BARRIER, CONSUMER_THREADS);
  }

  KS_INLINE void multiply(Products& products, SmemDescriptor keys, SmemDescriptor rows) const {
#pragma unroll
    for (int step = 0; step < 4 * ATOMS; ++step) {
      const int atom = step / 4, along = step % 4 * 32;
      ptx::wgmma<INPUT>(products, keys + ((atom * TILE_KEYS + KEYS * index) * 128 + along),
                        rows + (atom * TILE_M * 128 + along), step);
    }
    ptx::wgmma_commit();
  }

  // Calls `visit(n, value)` for each of a thread's accumulator entries, with its tile row's one of `values`.
  template <class Visit>
  static KS_INLINE void each(const float (&values)[TILE_M], Visit visit) {
    const float2* own = reinterpret_cast<const float2*>(values) + threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < TILE_M / 2; n += 4) {
      const float2 two = own[n];
      visit(n, two.x), visit(n + 1, two.y), visit(n + 2, two.x), visit(n + 3, two.y);
    }
  }

  KS_INLINE void recompute_p_ds(u32 stage, Held& held_p, Held& held_ds) const {
    SharedStorage& s = smem();
    const RowStats& stats = s.stats[stage];
    Products probs, ds;
    ptx::wgmma_fence();
    multiply(probs, s.keys[0], s.q[stage][0]), multiply(ds, s.values[0], s.d_out[stage][0]);
    const bool masked = biased | uniform(stats.masked);
    const float scale = float(p.scale) * LOG2_E;
    u32 hidden = 0;
    if (masked) {
      each(stats.seen, [&](int n, float seen) { hidden |= u32(position + n / 2 % 2 * 8 >= seen) << n; });
      if constexpr (!BY_PICK)
        each(stats.oldest, [&](int n, float oldest) { hidden |= u32(position + n / 2 % 2 * 8 < oldest) << n; });
      hidden |= (biases[0] < 0.0f ? 0x33333333 : 0) | (biases[1] < 0.0f ? 0xcccccccc : 0);
    }
    ptx::wgmma_wait<1>();
    ptx::pin(probs);
    each(stats.lse, [&](int n, float lse) { probs[n] = ptx::exp2(fmaf(probs[n], scale, -lse)); });
    ptx::pin(probs);
    ptx::wgmma_wait<0>();
    ptx::pin(ds);
    each(stats.delta, [&](int n, float delta) { ds[n] = probs[n] * (ds[n] - delta); });
    if (masked) {
#pragma unroll
      for (int n = 0; n < TILE_M / 2; ++n) {
        probs[n] = hidden >> n & 1 ? 0.0f : probs[n] + biases[n / 2 % 2];
        ds[n] = hidden >> n & 1 ? 0.0f : ds[n] + biases[n / 2 % 2];
      }
    }
    pack_operand<INPUT>(held_p, probs), pack_operand<INPUT>(held_ds, ds);
  }

  // Neighbouring lanes trade pairs of dims, so that every store fills whole sectors.
  KS_INLINE void store_dq(const float (&acc)[32], const int (&partials)[2]) const {
    const int quad_lane = threadIdx.x % 4;
    const bool odd = quad_lane % 2;
    const float scale = p.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint2* to =
          reinterpret_cast<uint2*>(p.dq_partials + i64(partials[half]) * DIM + 64 * index) + 2 * odd + quad_lane / 2;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float* own = acc + 8 * n + 2 * half;
        const u32 first = ptx::pack<INPUT>(own[0] * scale, own[1] * scale);
        const u32 second = ptx::pack<INPUT>(own[4] * scale, own[5] * scale);
        const u32 theirs = warp::shfl(odd ? first : second, warp::lane() ^ 1);
        if (partials[half] >= 0) to[4 * n] = {odd ? theirs : first, odd ? second : theirs};
      }
    }
  }

  KS_INLINE void add_dkv(u32 stage, const Held& probs, const Held& ds) {
    ptx::pin(d_keys), ptx::pin(d_values);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < TILE_M / 16; ++n) {
      ptx::wgmma<INPUT, true>(d_values, probs[n], SmemDescriptor(smem().d_out[stage][0]) + n * 16 * 128, true);
      ptx::wgmma<INPUT, true>(d_keys, ds[n], SmemDescriptor(smem().q[stage][0]) + n * 16 * 128, true);
    }
    ptx::wgmma_commit();
  }

  KS_INLINE void release(int step) {
    ptx::wgmma_wait<0>();
    ptx::pin(d_keys), ptx::pin(d_values);
    smem().pipeline.consumer_release(step);
  }

  KS_INLINE void add(int step) {
    SharedStorage& s = smem();
    const u32 stage = s.pipeline.stage(step);
    Held probs, ds;
    s.pipeline.consumer_wait(step);
    recompute_p_ds(stage, probs, ds);
#if KS_BY_PICK
    const Fragment at(ptx::recompute(threadIdx.x));
    SwizzleAtom<TILE_KEYS>& all_ds = s.ds[step % 2];
    const int key = KEYS * index + 16 * at.warp + warp::lane() % 16;
#pragma unroll
    for (int n = 0; n < TILE_M / 16; ++n)
      ptx::stmatrix(all_ds.address() + all_ds.offset(key, 2 * n + warp::lane() / 16), ds[n]);
    ptx::fence_proxy_async();
    add_dkv(stage, probs, ds);

    float dq_partials[32];
    const int partials[] = {s.stats[stage].partial[at.row], s.stats[stage].partial[at.row + 8]};
    ptx::named_barrier(CONSUMER_BARRIER, CONSUMER_THREADS);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 16; ++n) {
      const int down = n * 16 * 128;
      ptx::wgmma<INPUT, true, true>(dq_partials, SmemDescriptor(all_ds) + down, SmemDescriptor(s.keys[index]) + down,
                                    n);
    }
    ptx::wgmma_commit();
    release(step);
    ptx::pin(dq_partials), store_dq(dq_partials, partials);
#else
    add_dkv(stage, probs, ds);
    release(step);
#endif
  }

  KS_INLINE void store(float* out, const float (&acc)[DIM / 2], float scale) const {
    const Fragment at(ptx::recompute(threadIdx.x));
    float2* to =
        reinterpret_cast<float2*>(out + (i64(blockIdx.x) * TILE_KEYS + KEYS * index + at.row) * DIM) + at.quad_lane;
#pragma unroll
    for (int n = 0; n < DIM / 4; ++n)
      to[n % 2 * 8 * DIM / 2 + n / 2 * 4] = {acc[2 * n] * scale, acc[2 * n + 1] * scale};
  }
};

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + WARPGROUP, 1)
    keysieve_bwd_block(const __grid_constant__ Params p) {
  const WorkTile work = p.items[blockIdx.x / p.splits];
  smem().pipeline.init(1, CONSUMER_THREADS / 32);
  __syncthreads();
  if (uniform(threadIdx.x < CONSUMER_THREADS)) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer wg(p, work);
#pragma unroll 1
    for (int step = 0, steps = work.steps(p.splits); step < steps; ++step) wg.add(step);
    wg.store(p.d_keys, wg.d_keys, p.scale), wg.store(p.d_values, wg.d_values, 1.0f);
  } else {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (const int stage = uniform(warp::index() % 4); stage < STAGES) produce(p, work, stage);
  }
}
