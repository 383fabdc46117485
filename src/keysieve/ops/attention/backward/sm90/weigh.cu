// Persistent blocks find the weights of a group of heads, and the gradients of its queries, from one read of the keys.
// An MMA's first operand has a head's query in row g and its d_out in row g + 8, so one thread gets both of its
// products.
#include "ops/attention/backward/sm90/queries.cuh"

constexpr int STEPS = 4 * KEY_PANELS;
constexpr int LOADER_REGISTERS = 56, MATH_REGISTERS = 224;
constexpr float LOG2_E = 1.44269504f;

KS_INLINE u32 larger(u32 size, u32 pair) { return max(size, max(size_bits(pair << 16), size_bits(pair & 0xffff0000))); }

KS_INLINE float largest_of_quad(u32 size) {
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2) size = max(size, warp::from_lane(size, warp::lane() ^ mask));
  return __uint_as_float(size);
}

// A quarter of one head's dims. With 16 heads, two of the warps only keep the others company.
struct Head {
  uint4 operand[STEPS];
  float lse, delta, largest_q, largest_d_out;  // the first is in base 2

  KS_INLINE Head(const Params& p, const Item& item, u32 turn) {
    const Fragment at(ptx::afresh(threadIdx.x));
    const int first_line = 8 * at.warp % GROUP, line = first_line + warp::lane() / 4, matrix = warp::lane() / 8;
    const int given = GROUP * item.group + line, head = min(given, HEADS - 1);
    const auto real = [&](const Strided& of) -> float& { return *reinterpret_cast<float*>(of.at(item.row, head)); };
    const float own_lse = real(p.lse), d_lse = real(p.d_lse);
    uint4 out[2 * VALUE_PANELS];
#pragma unroll
    for (int n = 0; n < 2 * VALUE_PANELS; ++n)
      out[n] = ptx::load<true>(reinterpret_cast<const uint4*>(p.out.at(item.row, head)) + 4 * n + at.quad_lane);

    shared().pipeline.consumer_wait(turn);
    Stage& lines = shared().stages[shared().pipeline.stage(turn)];
    u32 of_q = 0, of_d_out = 0;
    float product = 0.0f;
#pragma unroll
    for (int n = 0; n < 2 * VALUE_PANELS; ++n) {
      const uint4 d_out = lines[n / 2].at<uint4>(Panel<KEYS>::offset(GROUP + line, n % 2 * 4 + at.quad_lane));
      const uint2 pairs[] = {{d_out.x, out[n].x}, {d_out.y, out[n].y}, {d_out.z, out[n].z}, {d_out.w, out[n].w}};
#pragma unroll
      for (const auto [x, y] : pairs)
        product = fmaf(high_of(x), high_of(y), fmaf(low_of(x), low_of(y), product)), of_d_out = larger(of_d_out, x);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int offset =
          Panel<KEYS>::offset(matrix % 2 * GROUP + first_line + warp::lane() % 8, step % 4 * 2 + matrix / 2);
      operand[step] = ptx::ldmatrix<false>(lines[step / 4].address() + offset);
      of_q = larger(larger(of_q, operand[step].x), operand[step].z);
    }
    shared().pipeline.consumer_release(turn);

#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) product += across_lanes(product, mask);
    largest_q = largest_of_quad(of_q), largest_d_out = largest_of_quad(of_d_out);
    delta = given < HEADS ? product - d_lse : 0.0f;
    lse = given < HEADS && own_lse != minus_infinity() ? own_lse * LOG2_E : 0.0f;
    if (given < HEADS && at.quad_lane == 0 && 8 * at.warp < GROUP) real(p.deltas) = delta;
  }

  KS_INLINE void multiply(float (&products)[KEYS / 2], Operand keys) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      ptx::wgmma<INPUT>(products, operand[step], keys + (step / 4 * sizeof(Panel<KEYS>) + step % 4 * 32), step);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  // Hands over a tile's weights. The first `live` entries are.
  KS_INLINE void weigh(const float (&products)[KEYS / 2], float scale, int live, u32 handed) const {
    Shared& s = shared();
    const Fragment at;
    u32 d_products[8], weights[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      float weight[2], d_product[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float exponent = fmaf(products[4 * n + e], scale * LOG2_E, -lse);
        weight[e] = ptx::exp2(8 * n + e < live - 2 * at.quad_lane ? exponent : minus_infinity());
        d_product[e] = weight[e] * (products[4 * n + 2 + e] - delta) * scale;
      }
      weights[n] = ptx::pack<INPUT>(weight[0], weight[1]), d_products[n] = ptx::pack<INPUT>(d_product[0], d_product[1]);
    }
    s.weighed.producer_acquire(handed);
#pragma unroll
    for (int n = 0; n < 8; n += 4) {
      const u32 to = s.weights.address() + Weights::offset(8 * at.warp + warp::lane() % 8, n + warp::lane() / 8);
      ptx::stmatrix(to, {d_products[n], d_products[n + 1], d_products[n + 2], d_products[n + 3]});
      ptx::stmatrix(to + GROUP * 128, {weights[n], weights[n + 1], weights[n + 2], weights[n + 3]});
    }
    if (at.quad_lane < 2) s.largest[GROUP * at.quad_lane + threadIdx.x / 4] = at.quad_lane ? largest_d_out : largest_q;
    s.weighed.producer_commit(handed);
  }
};

KS_INLINE void weigh_items(const Params& p) {
  Shared& s = shared();
  const bool has_heads = GROUP == 8 * TEAM_WARPS || uniform(8 * warp::index() < GROUP);
  u32 turn = 0, handed = 0;
  for_own_items(p, [&](const Item& item) {
    const Head head(p, item, turn++);
#pragma unroll 1
    for (int live = uniform(item.summary.live); live > 0; live -= KEYS) {
      float products[KEYS / 2];
      s.pipeline.consumer_wait(turn);
      head.multiply(products, s.stages[s.pipeline.stage(turn)][0]);
      s.pipeline.consumer_release(turn++);
      if (has_heads) head.weigh(products, p.scale, live, handed++);
    }
  });
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) keysieve_weigh(const __grid_constant__ Params p) {
  shared().pipeline.init(1, 2 * TEAM_WARPS);
  shared().weighed.init(GROUP / 8, TEAM_WARPS);
  __syncthreads();
  const int role = uniform(threadIdx.x / WARPGROUP);
  if (role == 2) {
    ptx::setmaxnreg_dec<LOADER_REGISTERS>();
    if (const int stage = uniform(warp::index() % TEAM_WARPS); stage < STAGES) load_stage(p, stage);
  } else {
    ptx::setmaxnreg_inc<MATH_REGISTERS>();
    role ? sum_for_queries(p) : weigh_items(p);
  }
}
