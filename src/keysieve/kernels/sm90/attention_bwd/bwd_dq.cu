// dQ for latents, by persistent CTAs that read each listed key once. It also stores dS and P for the dKV kernels.
//   P = exp(scale · Q Kᵀ - lse)    dS = scale · P ∘ (dO Vᵀ - delta)    dQ = dS K
//   Warpgroup 0, softmax: one WGMMA has a head's Q in row g and its dO in row g + 8, so a thread gets both S and dP.
//   Warpgroup 1, dQ: accumulates dQᵀ = Kᵀ dSᵀ, and stores dS and P (dq.cuh).
//   Warpgroup 2, producer: a warp for each pipeline stage gathers Q and dO, and then the keys (producer.cuh).
#include "kernels/sm90/attention_bwd/dq.cuh"

constexpr int STEPS = 4 * KEY_ATOMS;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
constexpr float LOG2_E = 1.44269504f;

KS_INLINE u32 larger(u32 size, u32 pair) { return max(size, max(abs_bits(pair << 16), abs_bits(pair & 0xffff0000))); }

KS_INLINE float max_of_quad(u32 size) {
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2) size = max(size, warp::shfl(size, warp::lane() ^ mask));
  return __uint_as_float(size);
}

// A thread's quarter of one head's Q and dO. With 16 heads, two of the warps repeat the others' work and store nothing.
struct Head {
  uint4 operand[STEPS];
  float lse, delta, max_q, max_d_out;  // the first is in base 2

  KS_INLINE Head(const Params& p, const WorkTile& work, u32 iter) {
    const Fragment at(ptx::recompute(threadIdx.x));
    const int first_r = 8 * at.warp % GROUP, r = first_r + warp::lane() / 4, matrix = warp::lane() / 8;
    const int given = GROUP * work.group + r, head = min(given, HEADS - 1);
    const auto real = [&](const Strided& of) -> float& { return *reinterpret_cast<float*>(of.at(work.row, head)); };
    const float own_lse = real(p.lse), d_lse = real(p.d_lse);
    uint4 out[2 * VALUE_ATOMS];
#pragma unroll
    for (int n = 0; n < 2 * VALUE_ATOMS; ++n)
      out[n] = ptx::load<true>(reinterpret_cast<const uint4*>(p.out.at(work.row, head)) + 4 * n + at.quad_lane);

    smem().pipeline.consumer_wait(iter);
    Stage& qdo = smem().stages[smem().pipeline.stage(iter)];
    u32 of_q = 0, of_d_out = 0;
    float product = 0.0f;
#pragma unroll
    for (int n = 0; n < 2 * VALUE_ATOMS; ++n) {
      const uint4 d_out = qdo[n / 2].at<uint4>(SwizzleAtom<KEYS>::offset(GROUP + r, n % 2 * 4 + at.quad_lane));
      const uint2 pairs[] = {{d_out.x, out[n].x}, {d_out.y, out[n].y}, {d_out.z, out[n].z}, {d_out.w, out[n].w}};
#pragma unroll
      for (const auto [x, y] : pairs)
        product = fmaf(high_of(x), high_of(y), fmaf(low_of(x), low_of(y), product)), of_d_out = larger(of_d_out, x);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int offset =
          SwizzleAtom<KEYS>::offset(matrix % 2 * GROUP + first_r + warp::lane() % 8, step % 4 * 2 + matrix / 2);
      operand[step] = ptx::ldmatrix<false>(qdo[step / 4].address() + offset);
      of_q = larger(larger(of_q, operand[step].x), operand[step].z);
    }
    smem().pipeline.consumer_release(iter);

#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) product += shfl_xor(product, mask);
    max_q = max_of_quad(of_q), max_d_out = max_of_quad(of_d_out);
    delta = given < HEADS ? product - d_lse : 0.0f;
    lse = given < HEADS && own_lse != minus_infinity() ? own_lse * LOG2_E : 0.0f;
    if (given < HEADS && at.quad_lane == 0 && 8 * at.warp < GROUP) real(p.deltas) = delta;
  }

  KS_INLINE void multiply(float (&products)[KEYS / 2], SmemDescriptor keys) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      ptx::wgmma<INPUT>(products, operand[step], keys + (step / 4 * sizeof(SwizzleAtom<KEYS>) + step % 4 * 32), step);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  // Writes a tile's dS and P to shared memory, for the dQ warpgroup. Entries from `live` on are padding, with P = 0.
  KS_INLINE void store_softmax(const float (&products)[KEYS / 2], float scale, int live, u32 ds_iter) const {
    SharedStorage& s = smem();
    const Fragment at;
    u32 ds[8], probs[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      float prob[2], d_score[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float exponent = fmaf(products[4 * n + e], scale * LOG2_E, -lse);
        prob[e] = ptx::exp2(8 * n + e < live - 2 * at.quad_lane ? exponent : minus_infinity());
        d_score[e] = prob[e] * (products[4 * n + 2 + e] - delta) * scale;
      }
      probs[n] = ptx::pack<INPUT>(prob[0], prob[1]), ds[n] = ptx::pack<INPUT>(d_score[0], d_score[1]);
    }
    s.ds_ready.producer_acquire(ds_iter);
#pragma unroll
    for (int n = 0; n < 8; n += 4) {
      const u32 to = s.ds_p.address() + DsPTile::offset(8 * at.warp + warp::lane() % 8, n + warp::lane() / 8);
      ptx::stmatrix(to, {ds[n], ds[n + 1], ds[n + 2], ds[n + 3]});
      ptx::stmatrix(to + GROUP * 128, {probs[n], probs[n + 1], probs[n + 2], probs[n + 3]});
    }
    if (at.quad_lane < 2) s.max_abs[GROUP * at.quad_lane + threadIdx.x / 4] = at.quad_lane ? max_d_out : max_q;
    s.ds_ready.producer_commit(ds_iter);
  }
};

KS_INLINE void run_softmax(const Params& p) {
  SharedStorage& s = smem();
  const bool has_heads = GROUP == 8 * WG_WARPS || uniform(8 * warp::index() < GROUP);
  u32 iter = 0, ds_iter = 0;
  each_work_tile(p, [&](const WorkTile& work) {
    const Head head(p, work, iter++);
#pragma unroll 1
    for (int live = uniform(work.summary.live); live > 0; live -= KEYS) {
      float products[KEYS / 2];
      s.pipeline.consumer_wait(iter);
      head.multiply(products, s.stages[s.pipeline.stage(iter)][0]);
      s.pipeline.consumer_release(iter++);
      if (has_heads) head.store_softmax(products, p.scale, live, ds_iter++);
    }
  });
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) keysieve_bwd_dq(const __grid_constant__ Params p) {
  smem().pipeline.init(1, 2 * WG_WARPS);
  smem().ds_ready.init(GROUP / 8, WG_WARPS);
  __syncthreads();
  const int role = uniform(threadIdx.x / WARPGROUP);
  if (role == 2) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (const int stage = uniform(warp::index() % WG_WARPS); stage < STAGES) produce(p, stage);
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    role ? run_dq(p) : run_softmax(p);
  }
}
