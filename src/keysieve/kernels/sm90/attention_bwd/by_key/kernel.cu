// The backward pass for one tile of 128 keys of a grouped-query cache, and the queries that attend to it:
//   Pᵀ = exp(scale · K Qᵀ - lse)    dSᵀ = Pᵀ ∘ (V dOᵀ - delta)
//   dV += Pᵀ dO                     dK += scale · dSᵀ Q         partial dQ = scale · dS K
// A tile row is one head of one entry, as in portable/attention_bwd/block_kernels.py.
//   Consumer warpgroups 0, 1: each holds dK and dV of 64 keys in registers. They take the steps' dQ in turn, which also
//     keeps them apart, so that one multiplies while the other finds P.
//   Warpgroup 2: gathers Q, dO and their row statistics, and stores dQ (producer.cuh).
#include "kernels/sm90/attention_bwd/by_key/producer.cuh"

constexpr int CONSUMER_BARRIER = 1, CONSUMER_REGISTERS = 232, PRODUCER_REGISTERS = 40;

// Zeroes the values that are not finite, and says whether there were any.
KS_INLINE bool clear_if_not_finite(u32& pair) {
  constexpr u32 EXPONENT = 0x7f80;
  const u32 cleared = (~pair & EXPONENT ? 0 : 0xffff) | (~pair & EXPONENT << 16 ? 0 : 0xffff0000);
  pair &= ~cleared;
  return cleared;
}

// A quad brings in a key and its value, as zeros if it is dead. Returns what to add to the key's logits: -inf if so. A
// key that is not finite gets NaN there and zeros in its dims, or it would spoil the queries that do not see it.
KS_INLINE float load_key(const Params& p, const WorkTile& work, int key) {
  SharedStorage& s = smem();
  const int quad_lane = threadIdx.x % 4, position = work.first + key, token = position % PAGE_SIZE;
  const Integer page = position < work.limit ? p.table(work.request, position / PAGE_SIZE) : -1;
  const bool live = is_below(page, p.pages);
  if (quad_lane == 0)
    p.places[i64(smem().cta) * TILE_KEYS + key] = live ? (page * PAGE_SIZE + token) * KV_HEADS + work.kv_head : -1;
  bool not_finite = false;
#pragma unroll
  for (int n = 0; n < 2 * ATOMS; ++n) {
    const int offset = SwizzleAtom<TILE_KEYS>::offset(key, n % 2 * 4 + quad_lane), from = 64 * n + 16 * quad_lane;
    ptx::cp_async_16(s.values[n / 2].address() + offset, p.values.at(live * page, token, work.kv_head) + from, live);
    uint4 v = live ? *reinterpret_cast<const uint4*>(p.keys.at(page, token, work.kv_head) + from) : uint4{};
    not_finite |=
        clear_if_not_finite(v.x) | clear_if_not_finite(v.y) | clear_if_not_finite(v.z) | clear_if_not_finite(v.w);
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
  float biases[2];  // of this thread's keys
  bool biased;

  KS_INLINE Consumer(const Params& p_, const WorkTile& work) : p(p_) {
    const int key = KEYS * index + Fragment().row;
    biases[0] = load_key(p, work, key), biases[1] = load_key(p, work, key + 8);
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
  template <class T, class Visit>
  static KS_INLINE void each(const T (&values)[TILE_M], Visit visit) {
    struct alignas(8) Two {
      T x, y;
    };
    const Two* own = reinterpret_cast<const Two*>(values) + threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < TILE_M / 2; n += 4) {
      const Two two = own[n];
      visit(n, two.x), visit(n + 1, two.y), visit(n + 2, two.x), visit(n + 3, two.y);
    }
  }

  KS_INLINE void recompute_p_ds(u32 stage, Held& held_p, Held& held_ds) const {
    SharedStorage& s = smem();
    const RowStats& stats = s.stats[stage];
    Products probs, ds;
    ptx::wgmma_fence();
    multiply(probs, s.keys[0], s.q[stage][0]), multiply(ds, s.values[0], s.d_out[stage][0]);
    const bool masked = biased | uniform(stats.masked[0] | stats.masked[1]);
    const float scale = float(p.scale) * LOG2_E;
    u32 hidden = 0;
    if (masked) {
      const u32 first = KEYS * index + Fragment(ptx::recompute(threadIdx.x)).row;
      each(stats.span, [&](int n, u32 span) {
        const u32 key = first + n / 2 % 2 * 8;
        hidden |= u32(key < (span & 0xffff) || key >= span >> 16) << n;
      });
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

  KS_INLINE void stage_dq(float (&dq)[DIM / 2]) const {
    StagedDq& staged = smem().dq;
    const Fragment at(ptx::recompute(threadIdx.x));
    if constexpr (BY_PICK) {
      const float scale = p.scale;
#pragma unroll
      for (int n = 0; n < DIM / 16; ++n) {
        const auto pair = [&](int i) { return ptx::pack<INPUT>(dq[8 * n + i] * scale, dq[8 * n + i + 1] * scale); };
        const int offset = SwizzleAtom<TILE_M>::offset(16 * at.warp + warp::lane() % 16, n % 4 * 2 + warp::lane() / 16);
        ptx::stmatrix(staged.partial[index][n / 4].address() + offset, {pair(0), pair(2), pair(4), pair(6)});
      }
    } else {
#pragma unroll
      for (int n = 0; n < DIM / 4; ++n)
        staged.added[at.row + n % 2 * 8][(n / 8 * 4 + (n / 2 % 4 ^ at.row % 4)) * 4 + at.quad_lane] = {dq[2 * n],
                                                                                                       dq[2 * n + 1]};
    }
  }

  KS_INLINE void find_dq(int step) const {
    SharedStorage& s = smem();
    float dq[DIM / 2];
    s.ds_written.wait(step);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 16; ++n)
      ptx::wgmma<INPUT, true, true>(dq, SmemDescriptor(s.ds[index]) + n * 16 * 128,
                                    SmemDescriptor(s.keys[0]) + n * 16 * 128, n);
    ptx::wgmma_commit();
    if (const int last = step - (BY_PICK ? WARPGROUPS : 1); last >= 0) s.dq_read.wait(last);
    ptx::wgmma_wait<0>();
    ptx::pin(dq), stage_dq(dq);
    s.dq_written.arrive(step);
  }

  // The other warpgroup may overwrite a dS, as it has waited for the next one, to which this one adds after its dQ.
  KS_INLINE void add(int step) {
    SharedStorage& s = smem();
    const u32 stage = s.pipeline.stage(step);
    const bool finds_dq = step % WARPGROUPS == index;
    Held probs, ds;
    s.pipeline.consumer_wait(step);
    recompute_p_ds(stage, probs, ds);
    ptx::pin(d_keys), ptx::pin(d_values);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < TILE_M / 16; ++n) {
      ptx::wgmma<INPUT, true>(d_values, probs[n], SmemDescriptor(s.d_out[stage][0]) + n * 16 * 128, true);
      ptx::wgmma<INPUT, true>(d_keys, ds[n], SmemDescriptor(s.q[stage][0]) + n * 16 * 128, true);
    }
    ptx::wgmma_commit();

    if (finds_dq && step >= WARPGROUPS) s.dq_written.wait(step - WARPGROUPS);
    SwizzleAtom<TILE_KEYS>& all_ds = s.ds[step % WARPGROUPS];
    const int key = KEYS * index + 16 * Fragment(ptx::recompute(threadIdx.x)).warp + warp::lane() % 16;
#pragma unroll
    for (int n = 0; n < TILE_M / 16; ++n)
      ptx::stmatrix(all_ds.address() + all_ds.offset(key, 2 * n + warp::lane() / 16), ds[n]);
    s.ds_written.arrive(step);
    ptx::wgmma_wait<0>();
    ptx::pin(d_keys), ptx::pin(d_values);
    s.pipeline.consumer_release(step);
    if (finds_dq) find_dq(step);
  }

  KS_INLINE void store(float* out, const float (&acc)[DIM / 2], float scale) const {
    const Fragment at(ptx::recompute(threadIdx.x));
    float2* to =
        reinterpret_cast<float2*>(out + (i64(smem().cta) * TILE_KEYS + KEYS * index + at.row) * DIM) + at.quad_lane;
#pragma unroll
    for (int n = 0; n < DIM / 4; ++n)
      to[n % 2 * 8 * DIM / 2 + n / 2 * 4] = {acc[2 * n] * scale, acc[2 * n + 1] * scale};
  }
};

// Over ranges, a CTA takes the next work tile as it starts. It waits only for earlier ones, which are then running or
// done.
extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + WARPGROUP, 1)
    keysieve_bwd_by_key(const __grid_constant__ Params p) {
  SharedStorage& s = smem();
  if (threadIdx.x == 0) s.cta = BY_PICK ? blockIdx.x : atomicAdd(p.started, 1);
  s.ds_written.init(CONSUMER_THREADS / 32), s.dq_written.init(WARPGROUP / 32), s.dq_read.init(1);
  s.pipeline.init(PRODUCER_WARPS, CONSUMER_THREADS / 32);
  __syncthreads();
  const WorkTile work(p, s.cta);
  if (uniform(threadIdx.x < CONSUMER_THREADS)) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer wg(p, work);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) wg.add(step);
    wg.store(p.d_keys, wg.d_keys, p.scale), wg.store(p.d_values, wg.d_values, 1.0f);
  } else {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    const int role = uniform(warp::index() % 4);
    role < PRODUCER_WARPS ? produce(p, work, role) : store_dq(p, work, role - PRODUCER_WARPS);
  }
}
