// The partial result of each pick. A block of threads takes an equal share of the sorted picks, and holds each block of
// keys and values while the queries that chose it pass by. Two share an SM, so that one computes while the other loads.
#include "ops/attention/sm90/by_block/picks.cuh"

constexpr int BLOCK_KEYS = BLOCK_SIZE, PER_PAGE = PAGE_SIZE / BLOCK_SIZE;
constexpr int PICK_LINES = KS_PICK_LINES, TILE_PICKS = 64 / PICK_LINES;
constexpr int TEAMS = KS_TEAMS, BLOCK = TEAMS * WARPGROUP;  // the warpgroups take the tiles in turn
constexpr int AT_ONCE = KS_PICKS_AT_ONCE;

struct Shared {
  Panel<BLOCK_KEYS> keys[KEY_PANELS], values[VALUE_PANELS];
  Panel<64 * TEAMS> queries[KEY_PANELS];
  Pick picks[AT_ONCE];
};

static_assert(sizeof(Shared) == KS_PASS_SHARED_BYTES, "plan.py and attend.cu disagree on the shared memory layout");

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }

// Picks [begin, end) of those in shared memory, which have one bin and see from `least` to `most` of its keys.
struct Run {
  int bin, begin, end, least, most;

  KS_INLINE Run(int first, int count) : bin(shared().picks[first].bin), begin(first) {
    u32 length = 0, unseen = 0, seen = 0;
    for (int at = first + warp::lane(); at < count; at += 32) {
      const Pick pick = shared().picks[at];
      if (pick.bin == bin)
        ++length, unseen = max(unseen, u32(BLOCK_KEYS - pick.seen)), seen = max(seen, u32(pick.seen));
    }
    end = first + warp::sum(length), least = BLOCK_KEYS - warp::largest(unseen), most = warp::largest(seen);
  }

  KS_INLINE int kv_head() const { return bin % KV_HEADS; }

  // Whether the calling team has one of the tiles that start with pick `first`.
  KS_INLINE bool has_tile(int first) const {
    return first + uniform(ptx::afresh(threadIdx.x) / WARPGROUP) * TILE_PICKS < end;
  }

  // The keys from `most` on are zeros.
  template <int COUNT>
  KS_INLINE void request(Panel<BLOCK_KEYS> (&panels)[COUNT], const Strided& from) const {
    const int block = bin / KV_HEADS, thread = ptx::afresh(threadIdx.x), chunk = thread % 8;
#pragma unroll 4
    for (int key = thread / 8; key < BLOCK_KEYS; key += BLOCK / 8) {
      const char* start = from.at(block / PER_PAGE, block % PER_PAGE * BLOCK_KEYS + key, kv_head()) + 16 * chunk;
#pragma unroll
      for (int panel = 0; panel < COUNT; ++panel) {
        const u32 to = panels[panel].address() + Panel<BLOCK_KEYS>::offset(key, chunk);
        ptx::cp_async_16(to, start + 128 * panel, key < most);
      }
    }
  }

  // Each warp asks for its own 16 lines of the tiles that start with pick `first`.
  KS_INLINE void request_queries(const Params& p, int first) const {
    const u32 thread = ptx::afresh(threadIdx.x), chunk = thread % 8;
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const int line = thread / 32 * 16 + 4 * round + thread % 32 / 8, at = first + line / PICK_LINES;
      const int row = p.offset + shared().picks[min(at, end - 1)].number / (PICKS_PER_HEAD * KV_HEADS);
      const char* query = p.q.at(row, kv_head() * GROUP + line % PICK_LINES) + 16 * chunk;
#pragma unroll
      for (int panel = 0; panel < KEY_PANELS; ++panel) {
        const u32 to = shared().queries[panel].address() + Panel<64 * TEAMS>::offset(line, chunk);
        ptx::cp_async_16(to, query + 128 * panel, at < end && line % PICK_LINES < GROUP);
      }
    }
  }

  KS_INLINE void load(const Params& p) const {
    __syncthreads();  // no warp still reads the last block
    request(shared().keys, p.sources[0].keys), request(shared().values, p.sources[0].second);
    request_queries(p, begin);
    ptx::cp_async_wait_all();
    ptx::fence_proxy_async();
    __syncthreads();
  }

  // Whether a value that only some of the picks see is NaN or infinite, which a weight of 0 would not hide.
  KS_INLINE bool is_spoiled() const {
    constexpr u32 EXPONENT = INPUT == ptx::Input::bf16 ? 0x7f80 : 0x7c00;
    bool found = false;
    for (int key = least; key < most; ++key) {
#pragma unroll
      for (auto& panel : shared().values) {
        const u32 clear = ~panel.at<u32>(128 * key + 4 * warp::lane());
        found |= !(clear & EXPONENT) || !(clear & EXPONENT << 16);
      }
    }
    return warp::vote(found);
  }
};

using Logits = float[BLOCK_KEYS / 2];

KS_INLINE void multiply(const Params& p, const Run& run, int first, Logits& logits) {
  Shared& s = shared();
  uint4 queries[4 * KEY_PANELS];
  ptx::cp_async_wait_all();
  __syncwarp();
  const u32 thread = ptx::afresh(threadIdx.x);
  const int offset = Panel<64 * TEAMS>::offset(thread / 32 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
  for (int step = 0; step < 4 * KEY_PANELS; ++step)
    queries[step] = ptx::ldmatrix<false>(s.queries[step / 4].address() + (offset ^ step % 4 * 32));
  __syncwarp();
  // Only for a tile that this team will wait for. Otherwise the copies could land after the next run's.
  if (const int next = first + TEAMS * TILE_PICKS; run.has_tile(next)) run.request_queries(p, next);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * KEY_PANELS; ++step)
    ptx::wgmma<INPUT>(logits, queries[step], Operand(s.keys[step / 4]) + step % 4 * 32, step);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(logits);
}

// Turns one line's products into weights. Returns their `top` and their total.
KS_INLINE float2 weigh(Logits& logits, int half, int seen, bool whole, float scale) {
  const auto each = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < BLOCK_KEYS / 4; ++n) visit(logits[n / 2 * 4 + 2 * half + n % 2], n / 2 * 8 + n % 2);
  };
  float top = minus_infinity(), total = 0.0f;
  each([&](float& logit, int) { logit *= scale; });
  if (!whole) each([&](float& logit, int key) { logit = key < seen ? logit : minus_infinity(); });
  each([&](float& logit, int) { top = fmaxf(top, logit); });
  top = fmaxf(top, across_lanes(top, 1)), top = fmaxf(top, across_lanes(top, 2));
  const float anchor = top == minus_infinity() ? 0.0f : top;
  each([&](float& logit, int) { logit = ptx::exp2(logit - anchor), total += logit; });
  total += across_lanes(total, 1);
  return {top, total + across_lanes(total, 2)};
}

// One of a thread's two lines of a tile.
struct Line {
  Pick pick;
  int member, quad_lane;
  bool exists;

  KS_INLINE Line(const Run& run, int first, int half) {
    const u32 thread = ptx::afresh(threadIdx.x), line = thread / 32 * 16 + thread % 32 / 4 + 8 * half;
    const int place = first + line / PICK_LINES;
    pick = shared().picks[min(place, run.end - 1)], member = line % PICK_LINES, quad_lane = thread % 4;
    exists = place < run.end && member < GROUP;
  }
};

KS_INLINE void attend_tile(const Pass& pass, const Run& run, int first) {
  Logits logits;
  multiply(pass.attention, run, first, logits);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Line line(run, first, half);
    const int seen = line.pick.seen - 2 * line.quad_lane;
    const float2 state = weigh(logits, half, seen, run.least == BLOCK_KEYS, pass.attention.scale);
    if (line.exists && line.quad_lane == 0) pass.states[line.pick.number * GROUP + line.member] = state;
  }

  uint4 weights[BLOCK_KEYS / 16];
  float sums[VALUE_DIM / 2];
#pragma unroll
  for (int step = 0; step < BLOCK_KEYS / 16; ++step) {
    const auto pair = [&](int n) { return ptx::pack<INPUT>(logits[8 * step + 2 * n], logits[8 * step + 2 * n + 1]); };
    weights[step] = {pair(0), pair(1), pair(2), pair(3)}, ptx::pin(weights[step]);
  }
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < BLOCK_KEYS / 16; ++step)
    ptx::wgmma<INPUT, true>(sums, weights[step], Operand(shared().values[0]) + step * 16 * 128, step);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Line line(run, first, half);
    float4* out = pass.sums + (line.pick.number * PICK_VECTORS + 4 * line.member + line.quad_lane);
#pragma unroll
    for (int n = 0; n < VALUE_DIM / 16; ++n) {
      const float* v = sums + 8 * n + 2 * half;
      if (line.exists) ptx::store_evicting_first(out + 4 * GROUP * n, {v[0], v[1], v[4], v[5]});
    }
  }
}

// Brings the next of this block's picks into shared memory, and after them ones without a bin. False if none is left.
KS_INLINE bool take_picks(const Pass& pass, int done) {
  static_assert(AT_ONCE == BLOCK);
  const u64 picks = ptx::load_once(pass.live_picks);
  const int begin = picks * blockIdx.x / gridDim.x + done, end = picks * (blockIdx.x + 1) / gridDim.x;
  __syncthreads();
  shared().picks[threadIdx.x] = begin + int(threadIdx.x) < end ? pass.ordered[begin + threadIdx.x] : Pick{-1};
  __syncthreads();
  return begin < end;
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) keysieve_by_block(const __grid_constant__ Pass pass) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
#pragma unroll 1
  for (int done = 0; take_picks(pass, done); done += AT_ONCE) {
#pragma unroll 1
    for (int first = 0; first < AT_ONCE && shared().picks[first].bin >= 0;) {
      Run run(first, AT_ONCE);
      run.load(pass.attention);
      if (run.is_spoiled()) run = Run(first, first + 1), run.load(pass.attention);
#pragma unroll 1
      for (; run.has_tile(first); first += TEAMS * TILE_PICKS) attend_tile(pass, run, first);
      first = run.end;
    }
  }
}
