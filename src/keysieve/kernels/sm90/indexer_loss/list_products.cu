// One side of the indexer's loss, for the keys that one row lists. A dead key gets -inf.
//   the target:  T[key] = log Σ over heads of exp(scale · q · key - lse)
//   the scores:  I[key] = Σ over index heads of weight · relu(q · key)
// Q stays in shared memory. Keys take WGMMA's M side, and go from L2 straight to its registers, so there is no
// producer: the warpgroups take the tiles in turn, and each asks for DEPTH atoms ahead.
#include "kernels/sm90/indexer_loss/heads.cuh"

constexpr bool IS_TARGET = KS_IS_TARGET;
constexpr int HEADS = KS_HEADS, TILE_N = KS_TILE_N, ATOMS = KS_ATOMS, PAGE_SIZE = KS_PAGE_SIZE;
constexpr int WARPGROUPS = KS_WARPGROUPS, THREADS = WARPGROUPS * WARPGROUP, DEPTH = ATOMS % 3 ? 2 : 3;

using Integer = int;

KS_HOST_STRUCT(Params, PARAMS);

struct SharedStorage {
  SwizzleAtom<TILE_N> q[ATOMS];
  float factors[TILE_N];  // -lse in base 2, or the weights
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

// Lane t of a quad loads the t-th 16 of every 64 bytes of a key, where an MMA step expects its t-th word of every 16.
// So Q's words are transposed within each 64 bytes, which leaves the products as they are.
KS_INLINE void load_queries(const Params& p, int row, SharedStorage& s) {
#pragma unroll 2
  for (int n = threadIdx.x; n < TILE_N * 2 * ATOMS; n += THREADS) {
    const int head = n / 2 % TILE_N, atom = n / 2 / TILE_N, first = n % 2 * 4;
    const uint4* from = reinterpret_cast<const uint4*>(p.q.at(row, head)) + 8 * atom + first;
    uint4 v[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk)
      if (head < HEADS) v[chunk] = ptx::load<false>(from + chunk);
    const auto to = [&](int chunk) -> uint4& { return s.q[atom].at<uint4>(s.q[0].offset(head, first + chunk)); };
    to(0) = {v[0].x, v[1].x, v[2].x, v[3].x}, to(1) = {v[0].y, v[1].y, v[2].y, v[3].y};
    to(2) = {v[0].z, v[1].z, v[2].z, v[3].z}, to(3) = {v[0].w, v[1].w, v[2].w, v[3].w};
  }
  if (const int head = threadIdx.x; head < HEADS)
    s.factors[head] = head_factor(p.factors, row, head) * (IS_TARGET ? -LOG2_E : 1.0f);
  else if (head < TILE_N)
    s.factors[head] = IS_TARGET ? minus_infinity() : 0.0f;
  ptx::fence_proxy_async();
  __syncthreads();
}

using Atom = uint4[2][2];  // of a quad's two keys

// A quad's two entries of a tile. A dead one reads the row's first query, which reaches only its own sums. With loads
// under a condition, ptxas would write to registers that the MMA is still reading.
struct Entries {
  int slots[2];

  KS_INLINE Entries(const Params& p, int row, int entry) {
#pragma unroll
    for (int half = 0; half < 2; ++half) slots[half] = entry + 8 * half < p.k ? p.slots(row, entry + 8 * half) : -1;
  }

  KS_INLINE bool is_live(const Params& p, int half) const { return is_below(slots[half], p.count); }

  KS_INLINE void load(const Params& p, int atom, Atom& to) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 slot = slots[half];
      const char* key = is_live(p, half) ? p.keys.at(slot / PAGE_SIZE, slot % PAGE_SIZE) : p.q.at(blockIdx.x);
#pragma unroll
      for (int n = 0; n < 2; ++n)
        to[half][n] = ptx::load<false>(reinterpret_cast<const uint4*>(key) + threadIdx.x % 4 + 8 * atom + 4 * n);
    }
  }
};

KS_INLINE float reduce_heads(const Params& p, float (&products)[TILE_N / 2], const float* factors, int half) {
  if constexpr (IS_TARGET) {
    const float scale = float(p.scale) * LOG2_E;
#pragma unroll
    for (int n = 0; n < TILE_N / 4; ++n) {
      float& own = products[n / 2 * 4 + 2 * half + n % 2];
      own = fmaf(own, scale, factors[n / 2 * 8 + n % 2]);
    }
    return log_sum_of_heads<TILE_N>(products, half);
  }
  float sum = 0.0f;
  each_head<TILE_N>(products, half, [&](float own, int head) { sum = fmaf(ptx::relu(own), factors[head], sum); });
  return sum_of_quad(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS, KS_CTAS_PER_SM)
    keysieve_loss_list_products(const __grid_constant__ Params p) {
  SharedStorage& s = ptx::shared_memory<SharedStorage>();
  const int row = blockIdx.x;
  const Fragment at;
  int first = KEYS * uniform(threadIdx.x / WARPGROUP);
  Entries entries(p, row, first + at.row);
  load_queries(p, row, s);
  Atom ahead[DEPTH];
#pragma unroll
  for (int atom = 0; atom < DEPTH; ++atom) entries.load(p, atom, ahead[atom]);

#pragma unroll 1
  for (; first < p.k; first += KEYS * WARPGROUPS) {
    const Entries next(p, row, first + KEYS * WARPGROUPS + at.row);
    float products[TILE_N / 2];
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      Atom& landed = ahead[atom % DEPTH];
      uint4 steps[4];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint4 &upper = landed[0][n], &lower = landed[1][n];
        steps[2 * n] = {upper.x, lower.x, upper.y, lower.y}, ptx::pin(steps[2 * n]);
        steps[2 * n + 1] = {upper.z, lower.z, upper.w, lower.w}, ptx::pin(steps[2 * n + 1]);
      }
      (atom + DEPTH < ATOMS ? entries : next).load(p, (atom + DEPTH) % ATOMS, landed);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        ptx::wgmma<ptx::Input::bf16>(products, steps[step], SmemDescriptor(s.q[atom]) + 32 * step, atom + step);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
    }
    ptx::pin(products);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float result = reduce_heads(p, products, s.factors + 2 * at.quad_lane, half);
      if (const int entry = first + at.row + 8 * half; at.quad_lane == half && entry < p.k)
        p.out.row_ptr(row)[entry] = entries.is_live(p, half) ? result : minus_infinity();
    }
    entries = next;
  }
}
