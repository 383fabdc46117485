// Block attention for a prompt, by block of keys. For each pick, a (row, KV head, block), it leaves a partial result:
//   S = scale · Q Kᵀ    m = rowmax(S)    P = exp2(S - m)    l = rowsum(P)    acc = P V
// A CTA takes an equal share of the sorted picks, and holds each block's K and V while the queries that picked it pass
// by. Its two warpgroups load and compute on alternate tiles. Two CTAs share an SM: one computes while the other loads.
#include "kernels/sm90/attention_fwd/by_block/upcast.cuh"

constexpr int PICK_ROWS = KS_PICK_ROWS, TILE_PICKS = 64 / PICK_ROWS;
constexpr int AT_ONCE = KS_PICKS_AT_ONCE;

struct SharedStorage {
  SwizzleAtom<BLOCK_KEYS> keys[KEY_ATOMS], values[VALUE_ATOMS];
  SwizzleAtom<64 * WARPGROUPS> queries[KEY_ATOMS];
  Pick picks[AT_ONCE];
};

static_assert(sizeof(SharedStorage) == KS_PASS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// Picks [begin, end) of those in shared memory, which have one bin and see from `least` to `most` of its keys.
struct Run {
  int bin, begin, end, least, most;

  KS_INLINE Run(int first, int count) : bin(smem().picks[first].bin), begin(first) {
    u32 length = 0, unseen = 0, seen = 0;
    for (int at = first + warp::lane(); at < count; at += 32) {
      const Pick pick = smem().picks[at];
      if (pick.bin == bin)
        ++length, unseen = max(unseen, u32(BLOCK_KEYS - pick.seen)), seen = max(seen, u32(pick.seen));
    }
    end = first + warp::reduce_add(length), least = BLOCK_KEYS - warp::reduce_max(unseen),
    most = warp::reduce_max(seen);
  }

  KS_INLINE int kv_head() const { return bin % KV_HEADS; }

  // Whether the calling warpgroup has one of the tiles that start with pick `first`.
  KS_INLINE bool has_tile(int first) const {
    return first + uniform(ptx::recompute(threadIdx.x) / WARPGROUP) * TILE_PICKS < end;
  }

  KS_INLINE const char* start_of(const Strided& from, int key) const {
    const int block = bin / KV_HEADS;
    return from.at(block / PER_PAGE, block % PER_PAGE * BLOCK_KEYS + key, kv_head());
  }

  // The keys from `most` on are zeros.
  template <int COUNT>
  KS_INLINE void request(SwizzleAtom<BLOCK_KEYS> (&atoms)[COUNT], const Strided& from) const {
    const int thread = ptx::recompute(threadIdx.x), chunk = thread % 8;
#pragma unroll 4
    for (int key = thread / 8; key < BLOCK_KEYS; key += CTA_THREADS / 8) {
      const char* start = start_of(from, key) + 16 * chunk;
#pragma unroll
      for (int atom = 0; atom < COUNT; ++atom) {
        const u32 to = atoms[atom].address() + SwizzleAtom<BLOCK_KEYS>::offset(key, chunk);
        ptx::cp_async_16(to, start + 128 * atom, key < most);
      }
    }
  }

  // Each warp starts copying its own 16 rows of Q, of the tiles that start with pick `first`.
  KS_INLINE void request_queries(const Params& p, int first) const {
    const u32 thread = ptx::recompute(threadIdx.x), chunk = thread % 8;
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const int m = thread / 32 * 16 + 4 * round + thread % 32 / 8, at = first + m / PICK_ROWS;
      const int row = p.offset + smem().picks[min(at, end - 1)].number / (PICKS_PER_HEAD * KV_HEADS);
      const char* query = p.q.at(row, kv_head() * GROUP + m % PICK_ROWS) + 16 * chunk;
#pragma unroll
      for (int atom = 0; atom < KEY_ATOMS; ++atom) {
        const u32 to = smem().queries[atom].address() + SwizzleAtom<64 * WARPGROUPS>::offset(m, chunk);
        ptx::cp_async_16(to, query + 128 * atom, at < end && m % PICK_ROWS < GROUP);
      }
    }
  }

  KS_INLINE void load(const Params& p) const {
    __syncthreads();  // no warp still reads the last block
    if constexpr (KS_FP8_CACHE) {
      const Upcast<KEY_ATOMS> keys(most, [&](int key) { return start_of(p.sources[0].keys, key); });
      const Upcast<VALUE_ATOMS> values(most, [&](int key) { return start_of(p.sources[0].second, key); });
      request_queries(p, begin), keys.store(smem().keys), values.store(smem().values);
    } else {
      request(smem().keys, p.sources[0].keys), request(smem().values, p.sources[0].second), request_queries(p, begin);
    }
    ptx::cp_async_wait_all();
    ptx::fence_proxy_async();
    __syncthreads();
  }

  // Whether a value that only some of the picks see is NaN or infinite, which a weight of 0 would not hide.
  KS_INLINE bool has_hidden_nan() const {
    constexpr u32 EXPONENT = INPUT == ptx::Input::bf16 ? 0x7f80 : 0x7c00;
    bool found = false;
    for (int key = least; key < most; ++key) {
#pragma unroll
      for (auto& atom : smem().values) {
        const u32 clear = ~atom.at<u32>(128 * key + 4 * warp::lane());
        found |= !(clear & EXPONENT) || !(clear & EXPONENT << 16);
      }
    }
    return warp::ballot(found);
  }
};

using Logits = float[BLOCK_KEYS / 2];

KS_INLINE void multiply_qk(const Params& p, const Run& run, int first, Logits& logits) {
  SharedStorage& s = smem();
  uint4 queries[4 * KEY_ATOMS];
  ptx::cp_async_wait_all();
  __syncwarp();
  const u32 thread = ptx::recompute(threadIdx.x);
  const int offset = SwizzleAtom<64 * WARPGROUPS>::offset(thread / 32 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
  for (int step = 0; step < 4 * KEY_ATOMS; ++step)
    queries[step] = ptx::ldmatrix<false>(s.queries[step / 4].address() + (offset ^ step % 4 * 32));
  __syncwarp();
  // Only for a tile that this warpgroup will wait for. Otherwise the copies could land after the next run's.
  if (const int next = first + WARPGROUPS * TILE_PICKS; run.has_tile(next)) run.request_queries(p, next);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * KEY_ATOMS; ++step)
    ptx::wgmma<INPUT>(logits, queries[step], SmemDescriptor(s.keys[step / 4]) + step % 4 * 32, step);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(logits);
}

// Turns one row of S into P. Returns its maximum and its sum.
KS_INLINE float2 softmax_row(Logits& logits, int half, int seen, bool whole, float scale) {
  const auto each = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < BLOCK_KEYS / 4; ++n) visit(logits[n / 2 * 4 + 2 * half + n % 2], n / 2 * 8 + n % 2);
  };
  float row_max = minus_infinity(), row_sum = 0.0f;
  each([&](float& logit, int) { logit *= scale; });
  if (!whole) each([&](float& logit, int key) { logit = key < seen ? logit : minus_infinity(); });
  each([&](float& logit, int) { row_max = fmaxf(row_max, logit); });
  row_max = fmaxf(row_max, shfl_xor(row_max, 1)), row_max = fmaxf(row_max, shfl_xor(row_max, 2));
  const float safe_max = row_max == minus_infinity() ? 0.0f : row_max;
  each([&](float& logit, int) { logit = ptx::exp2(logit - safe_max), row_sum += logit; });
  row_sum += shfl_xor(row_sum, 1);
  return {row_max, row_sum + shfl_xor(row_sum, 2)};
}

// One of a thread's two rows of a tile: one head of one pick.
struct TileRow {
  Pick pick;
  int member, quad_lane;
  bool exists;

  KS_INLINE TileRow(const Run& run, int first, int half) {
    const u32 thread = ptx::recompute(threadIdx.x), m = thread / 32 * 16 + thread % 32 / 4 + 8 * half;
    const int place = first + m / PICK_ROWS;
    pick = smem().picks[min(place, run.end - 1)], member = m % PICK_ROWS, quad_lane = thread % 4;
    exists = place < run.end && member < GROUP;
  }
};

using Sums = float[VALUE_DIM / 2];

// The biased exponent of a tile row's largest finite sum, but no less than 15, so that its unit is a normal number.
template <int HALF>
KS_INLINE u32 largest_exponent(const Sums& acc) {
  const auto largest = [&](auto size_of) {
    float most = 0x1p-112f;
#pragma unroll
    for (int n = 0; n < VALUE_DIM / 4; ++n) most = fmaxf(most, size_of(acc[n / 2 * 4 + 2 * HALF + n % 2]));
    return most;
  };
  float most = largest([](float sum) { return fabsf(sum); });
  // An infinity times 0 is a NaN, which a maximum skips.
  if (most == -minus_infinity()) most = largest([](float sum) { return fabsf(fmaf(sum, 0.0f, sum)); });
  most = fmaxf(most, shfl_xor(most, 1));
  return __float_as_uint(fmaxf(most, shfl_xor(most, 2))) >> 23;
}

template <int HALF>
KS_INLINE void store_sums(const Pass& pass, const TileRow& m, const Sums& acc) {
  const int exponent = HALF_SUMS ? int(largest_exponent<HALF>(acc)) - 127 - 14 : 0;
  if (HALF_SUMS && m.exists && m.quad_lane == 0) pass.units[m.pick.number * GROUP + m.member] = power_of_two(exponent);
  uint4* out = pass.acc + (m.pick.number * PICK_VECTORS + 4 * m.member + m.quad_lane);
#pragma unroll
  for (int n = 0; n < VALUE_DIM / (8 * PAIRS); ++n) {
    const float* v = acc + 4 * PAIRS * n + 2 * HALF;
    const auto word = [&, factor = power_of_two(-exponent)](int i) {
      return HALF_SUMS ? ptx::pack<ptx::Input::fp16>(v[4 * i] * factor, v[4 * i + 1] * factor)
                       : __float_as_uint(v[i / 2 * 4 + i % 2]);
    };
    if (m.exists) ptx::store_evicting_first(out + 4 * GROUP * n, {word(0), word(1), word(2), word(3)});
  }
}

KS_INLINE void attend_tile(const Pass& pass, const Run& run, int first) {
  Logits logits;
  multiply_qk(pass.attention, run, first, logits);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow m(run, first, half);
    const int seen = m.pick.seen - 2 * m.quad_lane;
    const float2 state = softmax_row(logits, half, seen, run.least == BLOCK_KEYS, pass.attention.scale);
    if (m.exists && m.quad_lane == 0) pass.states[m.pick.number * GROUP + m.member] = state;
  }

  uint4 probs[BLOCK_KEYS / 16];
  Sums acc;
  pack_operand<INPUT>(probs, logits);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < BLOCK_KEYS / 16; ++step)
    ptx::wgmma<INPUT, true>(acc, probs[step], SmemDescriptor(smem().values[0]) + step * 16 * 128, step);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(acc);
  store_sums<0>(pass, TileRow(run, first, 0), acc), store_sums<1>(pass, TileRow(run, first, 1), acc);
}

// Brings the next of this CTA's picks into shared memory, and after them ones without a bin. False if none is left.
KS_INLINE bool take_picks(const Pass& pass, int done) {
  static_assert(AT_ONCE == CTA_THREADS);
  const u64 picks = ptx::load_once(pass.live_picks);
  const int begin = picks * blockIdx.x / gridDim.x + done, end = picks * (blockIdx.x + 1) / gridDim.x;
  __syncthreads();
  smem().picks[threadIdx.x] = begin + int(threadIdx.x) < end ? pass.ordered[begin + threadIdx.x] : Pick{-1};
  __syncthreads();
  return begin < end;
}

extern "C" __global__ void __launch_bounds__(CTA_THREADS, 2)
    keysieve_attention_by_block(const __grid_constant__ Pass pass) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
#pragma unroll 1
  for (int done = 0; take_picks(pass, done); done += AT_ONCE) {
#pragma unroll 1
    for (int first = 0; first < AT_ONCE && smem().picks[first].bin >= 0;) {
      Run run(first, AT_ONCE);
      run.load(pass.attention);
      if (run.has_hidden_nan()) run = Run(first, first + 1), run.load(pass.attention);
#pragma unroll 1
      for (; run.has_tile(first); first += WARPGROUPS * TILE_PICKS) attend_tile(pass, run, first);
      first = run.end;
    }
  }
}
