// The gradients of the indexer's scores, for the keys that one row lists. With S = q · key for each index head:
//   G = d_loss · dI where S > 0      dK = (G · weight) Q      U = Gᵀ K      dQ = weight · U      d_weight = q · U
// dK is added to the keys' fixed-point accumulators in L2, by TMA reductions.
//   Consumer warpgroup: keeps U in registers. Each warp stages and sends the dK of its own 16 keys.
//   Producer, a warp of the other warpgroup: gathers the tiles that have a live key, with their dI and their scales.
#include "kernels/include/fixed_point.cuh"
#include "kernels/include/pipeline.cuh"
#include "kernels/sm90/indexer_loss/heads.cuh"

constexpr ptx::Input INPUT = ptx::Input::bf16;
constexpr bool FOR_KEYS = KS_FOR_KEYS;
constexpr int HEADS = KS_HEADS, PAGE_SIZE = KS_PAGE_SIZE;
constexpr int TILE_N = 64, DIM = 128, ATOMS = DIM / 64, STAGES = 2, CONSUMER_BARRIER = 1;
constexpr int CONSUMER_REGISTERS = 200, PRODUCER_REGISTERS = 56;

using Integer = int;

KS_HOST_STRUCT(Params, PARAMS);

struct Entries {
  int slot[KEYS];  // -1 if it is dead
  float d_score[KEYS], inverse_scale[KEYS];
  int is_end;
};

struct SharedStorage {
  SwizzleAtom<TILE_N> q[ATOMS];
  SwizzleAtom<KEYS> keys[STAGES][ATOMS];
  SwizzleAtom<KEYS> g[2];           // the tiles take them in turn
  float2 added[KEYS][DIM / 2 + 4];  // padded, so that the stores for four keys miss each other's banks
  float weights[TILE_N];
  Entries entries[STAGES];
  Pipeline<STAGES, Route::stores_to_mma> pipeline;
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

KS_INLINE void produce(const Params& p, int row) {
  SharedStorage& s = smem();
  const float d_loss = p.d_loss.real(row);
  const auto slot_at = [&](int entry) { return entry < p.k ? p.slots(row, entry) : -1; };
  int next[] = {slot_at(warp::lane()), slot_at(32 + warp::lane())};
  u32 iter = 0;
#pragma unroll 1
  for (int first = 0; first < p.k; first += KEYS) {
    int slots[2];
    float d_scores[2] = {};
    Bound bounds[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = first + 32 * half + warp::lane();
      slots[half] = is_below(next[half], p.count) ? next[half] : -1, next[half] = slot_at(entry + KEYS);
      if (slots[half] >= 0) d_scores[half] = p.d_scores.row_ptr(row)[entry];
      if (slots[half] >= 0 && FOR_KEYS) bounds[half] = p.bounds[slots[half]];
    }
    if (!warp::ballot(max(slots[0], slots[1]) >= 0)) continue;
    const u32 stage = s.pipeline.stage(iter);
    s.pipeline.producer_acquire(iter);
#pragma unroll
    for (int round = 0; round < KEYS / 4; ++round) {
      const int key = 4 * round + warp::lane() / 8, chunk = warp::lane() % 8;
      const int slot = warp::shfl(slots[round / 8], key % 32), safe = max(slot, 0);
      const char* from = p.keys.at(u32(safe) / PAGE_SIZE, u32(safe) % PAGE_SIZE) + 16 * chunk;
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom)
        ptx::cp_async_16(s.keys[stage][atom].address() + s.g[0].offset(key, chunk), from + 128 * atom, slot >= 0);
    }
    Entries& own = s.entries[stage];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 32 * half + warp::lane();
      own.slot[key] = slots[half], own.d_score[key] = slots[half] >= 0 ? d_scores[half] * d_loss : 0.0f;
      own.inverse_scale[key] = bounds[half].inverse_scale();
    }
    if (warp::lane() == 0) own.is_end = false;
    ptx::cp_async_wait_all();
    s.pipeline.producer_commit(iter++);
  }
  s.pipeline.producer_acquire(iter);
  if (warp::lane() == 0) s.entries[s.pipeline.stage(iter)].is_end = true;
  s.pipeline.producer_commit(iter);
}

// Padded heads are zeros.
KS_INLINE void load_queries(const Params& p, int row) {
  SharedStorage& s = smem();
#pragma unroll
  for (int n = 0; n < TILE_N * DIM / 8; n += WARPGROUP) {
    const int head = (n + threadIdx.x) / 16, chunk = threadIdx.x % 16;
    ptx::cp_async_16(s.q[chunk / 8].address() + s.q[0].offset(head, chunk % 8),
                     p.q.at(row, min(head, HEADS - 1)) + 16 * chunk, head < HEADS);
  }
  if (const int head = threadIdx.x; head < TILE_N)
    s.weights[head] = head < HEADS ? head_factor(p.weights, row, head) : 0.0f;
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
  ptx::named_barrier(CONSUMER_BARRIER, WARPGROUP);
}

KS_INLINE void add_tile(const Params& p, u32 iter, float (&u)[DIM / 2]) {
  SharedStorage& s = smem();
  const Fragment at;
  const Entries& entries = s.entries[s.pipeline.stage(iter)];
  const SmemDescriptor keys(s.keys[s.pipeline.stage(iter)][0]), q(s.q[0]);
  SwizzleAtom<KEYS>& g = s.g[iter % 2];
  float products[TILE_N / 2];
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * ATOMS; ++step) {
    const int offset = step / 4 * sizeof g + step % 4 * 32;
    ptx::wgmma<INPUT>(products, keys + offset, q + offset, step);
  }
  ptx::wgmma_commit();
  const float d_scores[] = {entries.d_score[at.row], entries.d_score[at.row + 8]};
  const float inverse_scale[] = {entries.inverse_scale[at.row], entries.inverse_scale[at.row + 8]};
  const int sent = at.quad_lane < 2 ? entries.slot[at.row + 8 * at.quad_lane] : -1;
  ptx::wgmma_wait<0>();
  ptx::pin(products);

  uint4 held[TILE_N / 16];
#pragma unroll
  for (int n = 0; n < TILE_N / 2; ++n) products[n] = products[n] <= 0.0f ? 0.0f : d_scores[n / 2 % 2];
  pack_operand<INPUT>(held, products);
#pragma unroll
  for (int n = 0; n < TILE_N / 16; ++n)
    ptx::stmatrix(g.address() + g.offset(16 * at.warp + warp::lane() % 16, 2 * n + warp::lane() / 16), held[n]);
#pragma unroll
  for (int n = 0; n < TILE_N / 2; ++n) products[n] *= s.weights[n / 4 * 8 + 2 * at.quad_lane + n % 2];
  pack_operand<INPUT>(held, products);
  ptx::fence_proxy_async();
  ptx::named_barrier(CONSUMER_BARRIER, WARPGROUP);

  float d_keys[DIM / 2];
  ptx::pin(u);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    ptx::wgmma<INPUT, true, true>(u, SmemDescriptor(g) + step * 16 * 128, keys + step * 16 * 128, true);
    if constexpr (FOR_KEYS) ptx::wgmma<INPUT, true>(d_keys, held[step], q + step * 16 * 128, step);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(u);
  s.pipeline.consumer_release(iter);
  if constexpr (FOR_KEYS) {
    to_fixed_point(d_keys, inverse_scale);
    auto* added = s.added + at.row;
    ptx::tma_wait_until_read();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < DIM / 4; ++n) added[n % 2 * 8][n / 2 * 4 + at.quad_lane] = {d_keys[2 * n], d_keys[2 * n + 1]};
    ptx::fence_proxy_async();
    __syncwarp();
    if (sent >= 0) ptx::tma_add(p.fixed.row_ptr(sent), ptx::shared_address(added[8 * at.quad_lane]), 4 * DIM);
  }
}

// A row without keys gets zeros, whatever its q and weights are.
KS_INLINE void store(const Params& p, int row, const float (&u)[DIM / 2], bool has_keys) {
  SharedStorage& s = smem();
  const Fragment at;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = at.row + 8 * half;
    const float weight = has_keys ? s.weights[head] : 0.0f;
    float d_weight = 0.0f;
#pragma unroll
    for (int n = 0; n < DIM / 8; ++n) {
      const float low = u[4 * n + 2 * half], high = u[4 * n + 2 * half + 1];
      const u32 pair = s.q[n / 8].at<u32>(s.q[0].offset(head, n % 8) + 4 * at.quad_lane);
      d_weight = fmaf(high, high_of(pair), fmaf(low, low_of(pair), d_weight));
      u32* to = reinterpret_cast<u32*>(p.d_q.at(row, head)) + 4 * n + at.quad_lane;
      if (head < HEADS) *to = ptx::pack<INPUT>(low * weight, high * weight);
    }
    d_weight = sum_of_quad(d_weight);
    if (head < HEADS && at.quad_lane == 0) p.d_weights.row_ptr(row)[head] = has_keys ? d_weight : 0.0f;
  }
}

extern "C" __global__ void __launch_bounds__(2 * WARPGROUP, 2)
    keysieve_loss_list_bwd(const __grid_constant__ Params p) {
  SharedStorage& s = smem();
  const int row = blockIdx.x;
  s.pipeline.init(1, WARPGROUP / 32);
  __syncthreads();
  if (uniform(threadIdx.x >= WARPGROUP)) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (uniform(warp::index() % 4) == 0) produce(p, row);
    return;
  }
  ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
  load_queries(p, row);
  float u[DIM / 2] = {};
  u32 iter = 0;
#pragma unroll 1
  for (; s.pipeline.consumer_wait(iter), !uniform(s.entries[s.pipeline.stage(iter)].is_end); ++iter)
    add_tile(p, iter, u);
  store(p, row, u, iter);
  ptx::tma_wait_until_read();
}
