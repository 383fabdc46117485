// Takes the items of `by_key_kernel` in by_block/kernels.py, whose entries here name picks, and gives its results. It
// also gives what each pick adds to its queries. Each of two warpgroups keeps half of a block's gradients while tiles
// of lines pass by, and finds half the dims of the queries'.
#include "runtime/params.cuh"
#include "runtime/pipeline.cuh"

constexpr ptx::Input INPUT = ptx::Input::bf16;
constexpr int KV_HEADS = KS_KV_HEADS, GROUP = KS_GROUP, PAGE_SIZE = KS_PAGE_SIZE;
constexpr int TEAMS = 2, TILE_KEYS = TEAMS * KEYS, LINES = 64, DIM = 128, PANELS = DIM / 64, STAGES = KS_STAGES;
constexpr int MATH_THREADS = TEAMS * WARPGROUP, MATH_BARRIER = 1, MATH_REGISTERS = 232, LOADER_REGISTERS = 40;

using Integer = i64;

struct Item {
  int begin, end, request, kv_head, first, limit;
};

struct Params {
  KS_PARAMS_FIELDS
};

static_assert(sizeof(Params) == KS_PARAMS_BYTES);

struct alignas(8) Facts {
  float lse[LINES], delta[LINES], seen[LINES];
  int partial[LINES];  // the line of `d_queries`, or -1
  int masked;          // whether any line misses a key
};

struct Shared {
  Panel<TILE_KEYS> keys[PANELS], values[PANELS];
  Panel<TILE_KEYS> d_logits[2];  // the steps take them in turn
  Panel<LINES> q[STAGES][PANELS], d_out[STAGES][PANELS];
  Facts facts[STAGES];
  Pipeline<STAGES, Route::stores_to_mma> pipeline;
};

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "launch.py and by_key.cu disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }

// Each stage has a warp of its own, which has no other copy in flight when it fences them for the tensor cores.
KS_INLINE void load_stage(const Params& p, const Item& item, int stage) {
  Shared& s = shared();
  Facts& own = s.facts[stage];
#pragma unroll 1
  for (int step = stage; item.begin + step * LINES < item.end; step += STAGES) {
    int at[2], partial[2];
    float4 facts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 line = item.begin + step * LINES + 32 * half + warp::lane();
      at[half] = partial[half] = -1, facts[half] = {};
      if (line >= item.end) continue;
      const u32 pick = p.order[line / GROUP];
      at[half] = (pick / p.picks * KV_HEADS + item.kv_head) * GROUP + line % GROUP;
      facts[half] = p.facts[at[half]], partial[half] = pick * GROUP + line % GROUP;
    }
    s.pipeline.producer_acquire(step);
    bool masked = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = 32 * half + warp::lane();
      const auto [lse, delta, seen, unused] = facts[half];
      own.lse[line] = lse, own.delta[line] = delta, own.seen[line] = seen;
      own.partial[line] = partial[half], masked |= seen < item.limit;
    }
    masked = warp::vote(masked);
    if (warp::lane() == 0) own.masked = masked;
#pragma unroll 1
    for (int round = 0; round < LINES / 4; ++round) {
      const int line = 4 * round + warp::lane() / 8, chunk = warp::lane() % 8;
      const int place = warp::from_lane(round < 8 ? at[0] : at[1], line % 32), from = max(place, 0) * DIM + 8 * chunk;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const int offset = Panel<LINES>::offset(line, chunk);
        ptx::cp_async_16(s.q[stage][panel].address() + offset, p.q + from + 64 * panel, place >= 0);
        ptx::cp_async_16(s.d_out[stage][panel].address() + offset, p.d_out + from + 64 * panel, place >= 0);
      }
    }
    ptx::cp_async_wait_all();
    s.pipeline.producer_commit(step);
  }
}

// Zeroes the values that are not finite, and says whether there were any.
KS_INLINE bool clear_if_not_finite(u32& pair) {
  constexpr u32 EXPONENT = 0x7f80;
  const u32 cleared = (~pair & EXPONENT ? 0 : 0xffff) | (~pair & EXPONENT << 16 ? 0 : 0xffff0000);
  pair &= ~cleared;
  return cleared;
}

// A quad brings in a key and its value, as zeros if it is dead. Returns what to add to the key's logits: -inf if so. A
// key that is not finite gets NaN there and zeros in its dims, or it would spoil the queries that do not see it.
KS_INLINE float load_key(const Params& p, const Item& item, int key) {
  Shared& s = shared();
  const int quad_lane = threadIdx.x % 4, position = item.first + key, token = position % PAGE_SIZE;
  const Integer page = position < item.limit ? p.table(item.request, position / PAGE_SIZE) : -1;
  const bool live = is_below(page, p.pages);
  if (quad_lane == 0)
    p.places[i64(blockIdx.x) * TILE_KEYS + key] = live ? (page * PAGE_SIZE + token) * KV_HEADS + item.kv_head : -1;
  bool spoiled = false;
#pragma unroll
  for (int n = 0; n < 2 * PANELS; ++n) {
    const int offset = Panel<TILE_KEYS>::offset(key, n % 2 * 4 + quad_lane), from = 64 * n + 16 * quad_lane;
    ptx::cp_async_16(s.values[n / 2].address() + offset, p.values.at(live * page, token, item.kv_head) + from, live);
    uint4 v = live ? *reinterpret_cast<const uint4*>(p.keys.at(page, token, item.kv_head) + from) : uint4{};
    spoiled |=
        clear_if_not_finite(v.x) | clear_if_not_finite(v.y) | clear_if_not_finite(v.z) | clear_if_not_finite(v.w);
    s.keys[n / 2].at<uint4>(offset) = v;
  }
  spoiled = warp::vote(spoiled) >> (warp::lane() & ~3) & 15;
  return !live ? minus_infinity() : spoiled ? __uint_as_float(0x7fffffff) : 0.0f;
}

using Products = float[LINES / 2];  // [keys, lines]
using Held = uint4[LINES / 16];

KS_INLINE void pack(Held& held, const Products& values) {
#pragma unroll
  for (int step = 0; step < LINES / 16; ++step) {
    const auto pair = [&](int n) { return ptx::pack<INPUT>(values[8 * step + 2 * n], values[8 * step + 2 * n + 1]); };
    held[step] = {pair(0), pair(1), pair(2), pair(3)}, ptx::pin(held[step]);
  }
}

struct Team {
  const Params& p;
  const int index = uniform(threadIdx.x / WARPGROUP);
  float d_keys[DIM / 2] = {}, d_values[DIM / 2] = {};
  float position, biases[2];  // of this thread's first key, and of both
  bool biased;

  KS_INLINE Team(const Params& p_, const Item& item) : p(p_) {
    const int key = KEYS * index + Fragment().row;
    position = item.first + key, biases[0] = load_key(p, item, key), biases[1] = load_key(p, item, key + 8);
    biased = warp::vote(biases[0] != 0.0f || biases[1] != 0.0f);
    ptx::cp_async_wait_all();
    ptx::fence_proxy_async();
    ptx::named_barrier(MATH_BARRIER, MATH_THREADS);
  }

  KS_INLINE void multiply(Products& products, Operand keys, Operand lines) const {
#pragma unroll
    for (int step = 0; step < 4 * PANELS; ++step) {
      const int panel = step / 4, along = step % 4 * 32;
      ptx::wgmma<INPUT>(products, keys + ((panel * TILE_KEYS + KEYS * index) * 128 + along),
                        lines + (panel * LINES * 128 + along), step);
    }
    ptx::wgmma_commit();
  }

  // Calls `visit(n, value)` for each of a thread's products, with its line's one of `values`.
  template <class Visit>
  static KS_INLINE void each(const float (&values)[LINES], Visit visit) {
    const float2* own = reinterpret_cast<const float2*>(values) + threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < LINES / 2; n += 4) {
      const float2 two = own[n];
      visit(n, two.x), visit(n + 1, two.y), visit(n + 2, two.x), visit(n + 3, two.y);
    }
  }

  KS_INLINE void weigh(u32 stage, Held& held_weights, Held& held_d_logits) const {
    Shared& s = shared();
    const Facts& facts = s.facts[stage];
    Products weights, d_logits;
    ptx::wgmma_fence();
    multiply(weights, s.keys[0], s.q[stage][0]), multiply(d_logits, s.values[0], s.d_out[stage][0]);
    const bool masked = biased | uniform(facts.masked);
    const float scale = float(p.scale) * 1.44269504f;
    u32 hidden = 0;
    if (masked) {
      each(facts.seen, [&](int n, float seen) { hidden |= u32(position + n / 2 % 2 * 8 >= seen) << n; });
      hidden |= (biases[0] < 0.0f ? 0x33333333 : 0) | (biases[1] < 0.0f ? 0xcccccccc : 0);
    }
    ptx::wgmma_wait<1>();
    ptx::pin(weights);
    each(facts.lse, [&](int n, float lse) { weights[n] = ptx::exp2(fmaf(weights[n], scale, -lse)); });
    ptx::pin(weights);
    ptx::wgmma_wait<0>();
    ptx::pin(d_logits);
    each(facts.delta, [&](int n, float delta) { d_logits[n] = weights[n] * (d_logits[n] - delta); });
    if (masked) {
#pragma unroll
      for (int n = 0; n < LINES / 2; ++n) {
        weights[n] = hidden >> n & 1 ? 0.0f : weights[n] + biases[n / 2 % 2];
        d_logits[n] = hidden >> n & 1 ? 0.0f : d_logits[n] + biases[n / 2 % 2];
      }
    }
    pack(held_weights, weights), pack(held_d_logits, d_logits);
  }

  // Neighbouring lanes trade pairs of dims, so that every store fills whole sectors.
  KS_INLINE void store_d_queries(const float (&sums)[32], const int (&partials)[2]) const {
    const int quad_lane = threadIdx.x % 4;
    const bool odd = quad_lane % 2;
    const float scale = p.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint2* to =
          reinterpret_cast<uint2*>(p.d_queries + i64(partials[half]) * DIM + 64 * index) + 2 * odd + quad_lane / 2;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float* own = sums + 8 * n + 2 * half;
        const u32 first = ptx::pack<INPUT>(own[0] * scale, own[1] * scale);
        const u32 second = ptx::pack<INPUT>(own[4] * scale, own[5] * scale);
        const u32 theirs = warp::from_lane(odd ? first : second, warp::lane() ^ 1);
        if (partials[half] >= 0) to[4 * n] = {odd ? theirs : first, odd ? second : theirs};
      }
    }
  }

  KS_INLINE void add(int step) {
    Shared& s = shared();
    const u32 stage = s.pipeline.stage(step);
    const Fragment at(ptx::afresh(threadIdx.x));
    Panel<TILE_KEYS>& all_d_logits = s.d_logits[step % 2];
    Held weights, d_logits;
    s.pipeline.consumer_wait(step);
    weigh(stage, weights, d_logits);
    const int key = KEYS * index + 16 * at.warp + warp::lane() % 16;
#pragma unroll
    for (int n = 0; n < LINES / 16; ++n)
      ptx::stmatrix(all_d_logits.address() + all_d_logits.offset(key, 2 * n + warp::lane() / 16), d_logits[n]);
    ptx::fence_proxy_async();
    ptx::pin(d_keys), ptx::pin(d_values);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < LINES / 16; ++n) {
      ptx::wgmma<INPUT, true>(d_values, weights[n], Operand(s.d_out[stage][0]) + n * 16 * 128, true);
      ptx::wgmma<INPUT, true>(d_keys, d_logits[n], Operand(s.q[stage][0]) + n * 16 * 128, true);
    }
    ptx::wgmma_commit();

    float d_queries[32];
    const int partials[] = {s.facts[stage].partial[at.row], s.facts[stage].partial[at.row + 8]};
    ptx::named_barrier(MATH_BARRIER, MATH_THREADS);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 16; ++n) {
      const int down = n * 16 * 128;
      ptx::wgmma<INPUT, true, true>(d_queries, Operand(all_d_logits) + down, Operand(s.keys[index]) + down, n);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(d_keys), ptx::pin(d_values);
    s.pipeline.consumer_release(step);
    ptx::pin(d_queries), store_d_queries(d_queries, partials);
  }

  KS_INLINE void store(float* out, const float (&sums)[DIM / 2], float scale) const {
    const Fragment at(ptx::afresh(threadIdx.x));
    float2* to =
        reinterpret_cast<float2*>(out + (i64(blockIdx.x) * TILE_KEYS + KEYS * index + at.row) * DIM) + at.quad_lane;
#pragma unroll
    for (int n = 0; n < DIM / 4; ++n)
      to[n % 2 * 8 * DIM / 2 + n / 2 * 4] = {sums[2 * n] * scale, sums[2 * n + 1] * scale};
  }
};

extern "C" __global__ void __launch_bounds__(MATH_THREADS + WARPGROUP, 1)
    keysieve_by_key(const __grid_constant__ Params p) {
  const Item item = p.items[blockIdx.x];
  shared().pipeline.init(1, MATH_THREADS / 32);
  __syncthreads();
  if (uniform(threadIdx.x < MATH_THREADS)) {
    ptx::setmaxnreg_inc<MATH_REGISTERS>();
    Team team(p, item);
#pragma unroll 1
    for (int step = 0, steps = uniform((item.end - item.begin + LINES - 1) / LINES); step < steps; ++step)
      team.add(step);
    team.store(p.d_keys, team.d_keys, p.scale), team.store(p.d_values, team.d_values, 1.0f);
  } else {
    ptx::setmaxnreg_dec<LOADER_REGISTERS>();
    if (const int stage = uniform(warp::index() % 4); stage < STAGES) load_stage(p, item, stage);
  }
}
