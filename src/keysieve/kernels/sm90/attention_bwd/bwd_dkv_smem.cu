// dK + dV = [dS | P]ᵀ [Q; dO], for rows that list many keys of each range of slots. A CTA keeps the fixed-point
// accumulators of one range and 64 dims in shared memory, where an atomic costs a quarter of what it does in L2.
// Each warp takes a row at a time, and multiplies 8 of its entries at once with `mma.sync`.
#include "kernels/sm90/attention_bwd/params.cuh"

constexpr int WARPS = KS_WARPS, THREADS = 32 * WARPS;
constexpr int DEPTH = KS_DEPTH;  // the tiles that a warp asks for at once
constexpr int TILE = 8, STEPS = QDO_ROWS / 16;

// The last row of `acc` absorbs the entries of other ranges, with which a row's first and last tiles are filled.
struct SharedStorage {
  alignas(16) u32 acc[RANGE + 1][64];
  float inverse_scale[RANGE + 1];
  u32 busy[WARPS];
};

static_assert(sizeof(SharedStorage) <= KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// One listing adds less than 2^30 / MOST_ROWS. Adding this to less than 2^22 rounds it to an integer in the low bits,
// faster than a conversion does.
constexpr float ROUNDER = 0x1.8p23f;
static_assert(MOST_ROWS >= 256);

// Past the value's dims, the steps of [Q; dO] that have dO are zeros, and are left out.
template <bool HAS_VALUE>
KS_INLINE constexpr bool is_needed(int step) {
  return HAS_VALUE || 16 * step % (2 * GROUP) < GROUP;
}

// Quad g holds [dS | P] of entry g, and lane t of each quad gets the products of entries 2 t and 2 t + 1.
struct Tile {
  uint4 ds_p[PLANES];
  uint2 slots;

  template <bool HAS_VALUE>
  KS_INLINE void multiply(float (&acc)[4][4], const uint4 (&qdo)[STEPS][4]) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (!is_needed<HAS_VALUE>(step)) continue;
      const uint4& plane = ds_p[step / 2];
#pragma unroll
      for (int part = 0; part < 4; ++part)
        ptx::mma(acc[part], qdo[step][part], step % 2 ? uint2{plane.z, plane.w} : uint2{plane.x, plane.y});
    }
  }
};

using Batch = Tile[DEPTH];

// A lane's place in a row's list.
struct Cursor {
  const uint2* slots;
  const uint4* ds_p[PLANES];

  KS_INLINE Cursor(const Params& p, int row, int entry) {
    slots = ptx::pinned(reinterpret_cast<const uint2*>(p.sorted_of(row) + entry) + warp::lane() % 4);
#pragma unroll
    for (int n = 0; n < PLANES; ++n) ds_p[n] = ptx::pinned(p.ds_p_of(row, n) + 4 * entry + warp::lane());
  }

  // Asks for the tiles that hold any of the next `left` entries, and moves on.
  template <bool HAS_VALUE>
  KS_INLINE void load(Batch& batch, int left) {
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (n * TILE >= left) continue;
      batch[n].slots = ptx::load<false>(slots + n * TILE / 2);
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane)
        if (is_needed<HAS_VALUE>(2 * plane)) batch[n].ds_p[plane] = ptx::load<false>(ds_p[plane] + 4 * TILE * n);
    }
    slots += DEPTH * TILE / 2;
#pragma unroll
    for (auto& of_plane : ds_p) of_plane += 4 * DEPTH * TILE;
  }
};

// A lane has dims 8 n + g of a key. All keys start in the same bank, so lane t takes them in the order of n ^ t.
// `first` is where that order starts, in bytes: 4 g + 32 t.
KS_INLINE void add_to_key(u32 key, const float (&acc)[4][4], int column, u32 first) {
  const u32 quad_lane = first / 32, start = ptx::recompute(key * sizeof smem().acc[0] + first);
  const float inverse_scale = smem().inverse_scale[key];
  u32 values[8];
#pragma unroll
  for (int n = 0; n < 8; ++n)
    values[n] =
        __float_as_uint(fmaf(acc[n / 2][n % 2 * 2 + column], inverse_scale, ROUNDER)) - __float_as_uint(ROUNDER);
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (n & bit) continue;
      const u32 first = values[n], second = values[n | bit];
      values[n] = quad_lane & bit ? second : first, values[n | bit] = quad_lane & bit ? first : second;
    }
  }
#pragma unroll
  for (int n = 0; n < 8; ++n)
    atomicAdd(reinterpret_cast<u32*>(reinterpret_cast<char*>(smem().acc) + (start ^ n % 4 * 32)) + n / 4 * 32,
              values[n]);
}

template <bool HAS_VALUE>
KS_INLINE void add_row(const Params& p, int row, int atom, int begin, int end, u32 first_slot) {
  uint4 qdo[STEPS][4];
#pragma unroll
  for (int n = 0; n < 4 * STEPS; ++n)
    if (is_needed<HAS_VALUE>(n / 4))
      qdo[n / 4][n % 4] = ptx::load<false>(p.fragments_of(row, atom) + 32 * n + warp::lane());
  const u32 first = ptx::recompute(warp::lane() / 4 * 4 + warp::lane() % 4 * 32);
  Cursor cursor(p, row, begin & ~1);  // slots are read in pairs
  Batch batches[2];
  int left = end - (begin & ~1);
  cursor.load<HAS_VALUE>(batches[0], left);
#pragma unroll 1
  for (;;) {
#pragma unroll
    for (int n = 0; n < 2 * DEPTH; ++n) {
      const Tile& tile = batches[n / DEPTH][n % DEPTH];
      float acc[4][4] = {};
      tile.multiply<HAS_VALUE>(acc, qdo);
      const u32 keys[] = {min(tile.slots.x - first_slot, u32(RANGE)), min(tile.slots.y - first_slot, u32(RANGE))};
      // A wait for one load is a wait for all, so the next ones follow this batch's first use.
      if (n % DEPTH == 0) cursor.load<HAS_VALUE>(batches[1 - n / DEPTH], left - DEPTH * TILE);
      add_to_key(keys[0], acc, 0, first), add_to_key(keys[1], acc, 1, first);
      if ((left -= TILE) <= 0) return;
    }
  }
}

// The CTAs that run at once share their rows' operands in L2. A thread looks up one of a CTA's rows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) keysieve_bwd_dkv_smem(const __grid_constant__ Params p) {
  SharedStorage& s = smem();
  const int atom = blockIdx.x % KEY_ATOMS, range = blockIdx.x / KEY_ATOMS % p.ranges, first_slot = range * RANGE;
  const int first_row = blockIdx.x / KEY_ATOMS / p.ranges * p.smem_rows, own = WARPS * warp::lane() + warp::index();
  int begin = 0, end = 0;
  if (const int row = first_row + own; own < p.smem_rows && row < p.rows && p.summaries[row].in_smem)
    begin = p.starts_of(row)[range], end = p.starts_of(row)[range + 1];
  u32 left = warp::ballot(begin < end);
  if (warp::lane() == 0) s.busy[warp::index()] = left;
  __syncthreads();
  if (!warp::ballot(s.busy[warp::lane() % WARPS])) return;

  for (int key = threadIdx.x; key <= RANGE; key += THREADS) {
    const Bound bound = key < min(RANGE, p.count - first_slot) ? p.bounds[first_slot + key] : Bound{};
    s.inverse_scale[key] = bound.most ? bound.inverse_scale() : 0.0f;
  }
  for (int n = threadIdx.x; n < RANGE * 16; n += THREADS) reinterpret_cast<uint4*>(s.acc)[n] = {};
  __syncthreads();
#pragma unroll 1
  for (; left; left &= left - 1) {
    const int lane = __ffs(left) - 1, row = uniform(first_row + WARPS * lane + warp::index());
    const int from = warp::shfl(begin, lane), to = warp::shfl(end, lane);
    if (KEY_ATOMS == VALUE_ATOMS || atom < VALUE_ATOMS)
      add_row<true>(p, row, atom, from, to, first_slot);
    else
      add_row<false>(p, row, atom, from, to, first_slot);
  }
  ptx::fence_proxy_async();
  __syncthreads();
  for (int key = threadIdx.x; key < RANGE; key += THREADS) {
    if (s.inverse_scale[key])
      ptx::tma_add(p.fixed.row_ptr(first_slot + key) + 64 * atom, ptx::shared_address(s.acc[key]), 256);
  }
  ptx::tma_wait_until_read();
}
