// dQ for latents, by persistent CTAs that read each listed key once. It also stores dS and P for the dKV kernels.
//   P = exp(scale · Q Kᵀ - lse)    dS = scale · P ∘ (dO Vᵀ - delta)    dQ = dS K
//   Warpgroup 0, softmax: one WGMMA has a head's Q in row g and its dO in row g + 8, so a thread gets both S and dP.
//   Warpgroup 1, dQ: accumulates dQᵀ = Kᵀ dSᵀ, and stores dS and P (dq.cuh).
//   Warpgroup 2, producer: a warp for each pipeline stage gathers Q and dO, and then the keys (producer.cuh).
#include "kernels/sm90/attention_bwd/dq.cuh"

constexpr int STEPS = 4 * KEY_ATOMS;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

// A thread's quarter of one head's Q and dO. With 16 heads, two of the warps repeat the others' work and store nothing.
struct Head : HeadStats {
  uint4 operand[STEPS];

  KS_INLINE Head(const Params& p, const WorkTile& work, u32 iter) {
    const Fragment at(ptx::recompute(threadIdx.x));
    const int first_r = 8 * at.warp % GROUP, r = first_r + warp::lane() / 4, matrix = warp::lane() / 8;
    const Forward forward(p, work.row, GROUP * work.group + r);
    smem().pipeline.consumer_wait(iter);
    Stage& qdo = smem().stages[smem().pipeline.stage(iter)];
    find(forward, qdo, GROUP + r, 8 * at.warp < GROUP);
    u32 of_q = 0;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int offset =
          SwizzleAtom<KEYS>::offset(matrix % 2 * GROUP + first_r + warp::lane() % 8, step % 4 * 2 + matrix / 2);
      operand[step] = ptx::ldmatrix<false>(qdo[step / 4].address() + offset);
      of_q = larger(larger(of_q, operand[step].x), operand[step].z);
    }
    smem().pipeline.consumer_release(iter);
    max_q = max_of_quad(of_q);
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

  // For the dQ warpgroup.
  KS_INLINE void store_softmax(const float (&products)[KEYS / 2], float scale, int live, u32 ds_iter) const {
    SharedStorage& s = smem();
    const Softmax softmax(*this, products, scale, live);
    s.ds_ready.producer_acquire(ds_iter);
    softmax.store(s.ds_p), store_max_abs(s.max_abs);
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
