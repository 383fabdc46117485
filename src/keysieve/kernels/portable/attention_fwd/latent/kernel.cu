// Attention over latents for some heads of one row, over one split of its keys, with an online softmax:
//   S = scale · Q Kᵀ    P = exp(S - rowmax(S))    O = P V / rowsum(P)    lse = rowmax(S) + log rowsum(P)
// All warps gather the keys, a tile ahead. Each has 16 heads and a slice of the dims, of Q and of O, in registers. The
// warps that have the same heads add up their parts of S through shared memory, and each then finds the same P.
#include "kernels/portable/attention_fwd/latent/gather.cuh"

constexpr int QK_STEPS = DIM / SLICES / 16, O_TILES = VALUE_DIM / SLICES / 8, S_TILES = KEYS / 8;
constexpr int ROW_BYTES = sizeof(TileRow);

KS_INLINE int own_slice() { return warp::index() % SLICES; }
KS_INLINE int own_first_head() { return warp::index() / SLICES * 16; }

// Tile rows past the last head are zeros.
KS_INLINE void request_queries(const Params& p, const WorkTile& work) {
  const int part = threadIdx.x % 8;
#pragma unroll 1
  for (int m = threadIdx.x / 8; m < TILE_M; m += THREADS / 8) {
    const char *from = p.q.at(work.row, work.first_head + m), *rope = p.rope.at(work.row, work.first_head + m);
#pragma unroll
    for (int unit = 0; unit < DIM / 64; ++unit) {
      const u32 to = ptx::shared_address(smem().queries[m].chunks + 8 * unit + part);
      ptx::cp_async_16(to, (unit + 1 < DIM / 64 ? from + 128 * unit : rope) + 16 * part, m < work.heads);
    }
  }
}

// Calls `use(n, load(n))` for each n below COUNT. An SM has too few warps to hide a load's wait, so they run ahead.
template <int COUNT, class Load, class Use>
KS_INLINE void loading_ahead(Load load, Use use) {
  constexpr int AHEAD = 4;
  uint4 loaded[AHEAD];
#pragma unroll
  for (int n = -AHEAD; n < COUNT; ++n) {
    if (n >= 0) use(n, loaded[n % AHEAD]);
    if (n + AHEAD < COUNT) loaded[(n + AHEAD) % AHEAD] = load(n + AHEAD);
  }
}

struct Attention {
  uint4 q[QK_STEPS];
  float acc[O_TILES][4] = {}, maxes[2] = {minus_infinity(), minus_infinity()}, row_sums[2] = {};

  KS_INLINE Attention() {
    const TileRow& row = smem().queries[own_first_head() + warp::lane() % 16];
    const u32 from = ptx::shared_address(row.chunks + own_slice() * 2 * QK_STEPS + warp::lane() / 16);
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step) q[step] = ptx::ldmatrix<false>(from + 32 * step);
  }

  KS_INLINE void multiply_keys(const TileRow* keys, float (&logits)[S_TILES][4]) const {
    const int lane = warp::lane();
    const u32 from =
        ptx::shared_address(keys[lane % 8 + lane / 16 * 8].chunks + own_slice() * 2 * QK_STEPS + lane / 8 % 2);
    loading_ahead<2 * QK_STEPS>([&](int n) { return ptx::ldmatrix<false>(from + n % 2 * 16 * ROW_BYTES + n / 2 * 32); },
                                [&](int n, const uint4& b) {
                                  ptx::mma<INPUT>(logits[n % 2 * 2], q[n / 2], {b.x, b.y}),
                                      ptx::mma<INPUT>(logits[n % 2 * 2 + 1], q[n / 2], {b.z, b.w});
                                });
  }

  // In pairs, so that every warp gets the same bits.
  static KS_INLINE void add_slices(float (&logits)[S_TILES][4]) {
    const auto part = [](int other, int n) -> float4& { return smem().logits[warp::index() ^ other][n][warp::lane()]; };
    const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
#pragma unroll
    for (int n = 0; n < S_TILES; ++n) part(0, n) = {logits[n][0], logits[n][1], logits[n][2], logits[n][3]};
    TILE_M == 16 ? __syncthreads() : ptx::named_barrier(1 + warp::index() / SLICES, 32 * SLICES);
#pragma unroll
    for (int n = 0; n < S_TILES; ++n) {
      float4 sum = add({logits[n][0], logits[n][1], logits[n][2], logits[n][3]}, part(1, n));
      if constexpr (SLICES == 4) sum = add(sum, add(part(2, n), part(3, n)));
      logits[n][0] = sum.x, logits[n][1] = sum.y, logits[n][2] = sum.z, logits[n][3] = sum.w;
    }
  }

  // Turns Q Kᵀ into P, and rescales what has been accumulated.
  KS_INLINE void softmax(float (&logits)[S_TILES][4], u32 live, float scale) {
    const u32 mine = live >> warp::lane() % 4 * 2;
    float alphas[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float tile_max = minus_infinity();
#pragma unroll
      for (int i = 0; i < 2 * S_TILES; ++i) {
        float& logit = logits[i / 2][2 * r + i % 2];
        logit = mine >> (i / 2 * 8 + i % 2) & 1 ? __fmul_rn(logit, scale) : minus_infinity();
        tile_max = fmaxf(tile_max, logit);
      }
      tile_max = fmaxf(tile_max, shfl_xor(tile_max, 1));
      const Rescale by(maxes[r], fmaxf(tile_max, shfl_xor(tile_max, 2)));
      alphas[r] = by.alpha, row_sums[r] *= by.alpha;
#pragma unroll
      for (int i = 0; i < 2 * S_TILES; ++i) {
        float& logit = logits[i / 2][2 * r + i % 2];
        logit = ptx::exp2(logit - by.safe_max), row_sums[r] += logit;
      }
    }
    if (warp::ballot(alphas[0] != 1.0f || alphas[1] != 1.0f)) {
#pragma unroll
      for (int i = 0; i < 4 * O_TILES; ++i) acc[i / 4][i % 4] *= alphas[i / 2 % 2];
    }
  }

  KS_INLINE void multiply_values(const TileRow* keys, const float (&probs)[S_TILES][4]) {
    const u32 from = ptx::shared_address(keys[warp::lane() % 16].chunks + own_slice() * O_TILES + warp::lane() / 16);
    const auto pair = [&](int n, int r) { return ptx::pack<INPUT>(probs[n][2 * r], probs[n][2 * r + 1]); };
    const uint4 a[] = {{pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)},
                       {pair(2, 0), pair(2, 1), pair(3, 0), pair(3, 1)}};
    constexpr int PAIRS = O_TILES / 2;
    loading_ahead<2 * PAIRS>(
        [&](int n) { return ptx::ldmatrix<true>(from + n / PAIRS * 16 * ROW_BYTES + n % PAIRS * 32); },
        [&](int n, const uint4& b) {
          ptx::mma<INPUT>(acc[n % PAIRS * 2], a[n / PAIRS], {b.x, b.y}),
              ptx::mma<INPUT>(acc[n % PAIRS * 2 + 1], a[n / PAIRS], {b.z, b.w});
        });
  }

  KS_INLINE void add_tile(const TileRow* keys, u32 live, float scale) {
    float logits[S_TILES][4] = {};
    multiply_keys(keys, logits);
    add_slices(logits);
    softmax(logits, live, scale);
    multiply_values(keys, logits);
  }

  KS_INLINE void store(const Params& p, const WorkTile& work) const {
    using ptx::Input;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int m = own_first_head() + 8 * r + warp::lane() / 4, head = work.first_head + m, t = warp::lane() % 4;
      const float row_sum = sum_of_quad(row_sums[r]);
      if (m >= work.heads) continue;
      const Normalizer norm(maxes[r], row_sum, p.sinks.data ? p.sinks.real(head) : minus_infinity());
      if (own_slice() == 0 && t == 0) norm.write(p, work.row, head, work.split);
      char* out = p.out.at(work.row - p.offset, head, work.split);
      const auto each_pair = [&](auto store) {
#pragma unroll
        for (int n = 0; n < O_TILES; ++n)
          store(4 * own_slice() * O_TILES + t + 4 * n, acc[n][2 * r] * norm.factor, acc[n][2 * r + 1] * norm.factor);
      };
      if (p.out.type == Strided::FP32) {
        each_pair([&](int i, float a, float b) { reinterpret_cast<float2*>(out)[i] = {a, b}; });
      } else {
        each_pair([&, bf16 = p.out.type == Strided::BF16](int i, float a, float b) {
          reinterpret_cast<u32*>(out)[i] = bf16 ? ptx::pack<Input::bf16>(a, b) : ptx::pack<Input::fp16>(a, b);
        });
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, KS_CTAS_PER_SM)
    keysieve_attention(const __grid_constant__ Params p) {
  const WorkTile work(p);
  request_queries(p, work);
  Gather gather(p, work);
  const int tiles = gather.count_tiles();
  ptx::cp_async_wait_all();
  __syncthreads();
  Attention attention;
  u32 live = 0;
#pragma unroll 1
  for (int tile = -1; tile < tiles; ++tile) {
    ptx::cp_async_wait_all();
    __syncthreads();
    if (live) gather.dequantize(tile);
    const u32 next = tile + 1 < tiles ? gather.request(tile + 1) : 0;
    if (DEQUANTIZES && live) __syncthreads();
    if (live) attention.add_tile(smem().tiles[DEQUANTIZES ? 0 : tile % 2], live, p.scale);
    live = next;
  }
  attention.store(p, WorkTile(p, ptx::recompute(blockIdx.x)));
}
