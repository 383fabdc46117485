// dQ for 64 heads of latents at once, by persistent CTAs, so that those share each read of a key. The equations are in
// ds_p.cuh. Q and dO take most of shared memory, so keys go through it an atom at a time, and only one tile fits.
//   Consumer warpgroups 0, 1: each finds dS and P of 32 heads, and then dQ of all 64 for every other atom.
//   Warpgroup 2: two warps gather the keys, and two store what the dKV kernels need, one for each group of heads.
#include "kernels/sm90/attention_bwd/ds_p.cuh"

constexpr int GATHER_WARPS = 2, CONSUMER_WARPS = GROUPS_AT_ONCE * WG_WARPS, OWN_ATOMS = VALUE_ATOMS / 2;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
constexpr bool HAS_ROPE = KEY_ATOMS > VALUE_ATOMS;

// A work tile's first use of `ds_p` hands over its [Q; dO] instead, and holds the RoPE atom of that.
struct SharedStorage {
  SwizzleAtom<KEYS> keys[STAGES], qdo[GROUPS_AT_ONCE][VALUE_ATOMS];
  DsPTile ds_p[GROUPS_AT_ONCE][1];
  alignas(8) float max_abs[GROUPS_AT_ONCE][2 * GROUP];
  Pipeline<STAGES, Route::copies_to_mma> pipeline;
  Pipeline<1, Route::tma_to_mma> ds_ready;  // only loads read it
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

using State = PipelineState<STAGES>;

// Brings the next work tile's Q, dO and O to L2, a head for each thread.
KS_INLINE void prefetch(const Params& p, const WorkTile& work) {
  const int index = work.row * WORK_TILES_PER_ROW + work.group / GROUPS_AT_ONCE + gridDim.x;
  const int row = index / WORK_TILES_PER_ROW, head = index % WORK_TILES_PER_ROW * 64 + ptx::recompute(threadIdx.x) % 64;
  if (row >= p.rows || head >= HEADS) return;
#pragma unroll 1
  for (int byte = 0; byte < 128 * KEY_ATOMS; byte += 128) {
    ptx::prefetch_l2(p.q.at(row, head) + byte);
    if (byte < 128 * VALUE_ATOMS)
      ptx::prefetch_l2(p.d_out.at(row, head) + byte), ptx::prefetch_l2(p.out.at(row, head) + byte);
  }
}

// A warp takes half of a tile's keys. Eight lanes copy an atom of one, and a dead key is zeros.
KS_INLINE void gather(const Params& p, int half) {
  SharedStorage& s = smem();
  const int chunk = warp::lane() % 8, first_key = 32 * half + warp::lane() / 8 * 8;
  State at;
  each_work_tile(p, [&](const WorkTile& work) {
    const uint4* entries = reinterpret_cast<const uint4*>(p.sorted_of(work.row) + first_key);
#pragma unroll 1
    for (int tile = 0, tiles = work.tiles(); tile < tiles; ++tile, entries += KEYS / 4) {
      const uint4 low = ptx::load<false>(entries), high = ptx::load<false>(entries + 1);
      const u32 slots[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll 1
      for (int atom = 0; atom < KEY_ATOMS; ++atom, at = at.next()) {
        const char* from = reinterpret_cast<const char*>(p.keys.data) + 128 * atom + 16 * chunk;
        s.pipeline.producer_acquire(at);
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const u32 to = s.keys[at.stage].address() + s.keys[0].offset(first_key + n, ptx::recompute(chunk));
          ptx::cp_async_16(to, from + u64(max(int(slots[n]), 0)) * u32(2 * p.keys.stride), int(slots[n]) >= 0);
        }
        s.pipeline.producer_expect_copies(at);
        s.pipeline.producer_commit(at);
      }
      if (tile == max(tiles - 3, 0)) prefetch(p, work);
    }
  });
  ptx::cp_async_wait_all();
}

KS_INLINE void store_for_keys(const Params& p, int own) {
  SharedStorage& s = smem();
  u32 iter = 0;
  each_work_tile(p, [&](const WorkTile& work) {
    const int group = work.group + own;
    const auto store_atom = [&](int atom, const SwizzleAtom<KEYS>& from) {
#pragma unroll 1
      for (int part = 0; work.summary.in_smem && part < 4; ++part)
        store_fragments<true>(p, work.row, group, atom, part, from);
    };
    s.ds_ready.consumer_wait(iter);
    if (HAS_ROPE) store_atom(VALUE_ATOMS, s.ds_p[own][0]);
    s.ds_ready.consumer_release(iter++);  // such a row has a tile, until whose release the other atoms stay
#pragma unroll 1
    for (int atom = 0; atom < VALUE_ATOMS; ++atom) store_atom(atom, s.qdo[own][atom]);

#pragma unroll 1
    for (int tile = 0, tiles = work.tiles(); tile < tiles; ++tile) {
      const int* entries = p.sorted_of(work.row) + KEYS * tile + warp::lane();
      const int slots[] = {ptx::load_once(entries), ptx::load_once(entries + 32)};
      s.ds_ready.consumer_wait(iter);
      float2 max_abs[GROUP / 4];
#pragma unroll
      for (int n = 0; n < GROUP / 4; ++n)
        max_abs[n] = reinterpret_cast<const float2*>(s.max_abs[own])[4 * n + warp::lane() % 4];
#pragma unroll 1
      for (int part = 0; part < WG_WARPS; ++part) {
        const Fragment at(32 * part + ptx::recompute(threadIdx.x) % 32);
        const float most = store_ds_p<1>(p, work.row, group, tile, at, s.ds_p[own][0], max_abs);
        raise_bound(p, warp::shfl(part < 2 ? slots[0] : slots[1], (at.row + at.quad_lane % 2 * 8) % 32), most);
      }
      s.ds_ready.consumer_release(iter++);
    }
  });
}

struct Consumer : HeadStats {
  const int index = uniform(threadIdx.x / WARPGROUP);
  uint4 rope[4];
  float d_q[OWN_ATOMS][32], d_rope[16];  // [heads, dims], with half of the RoPE atom

  KS_INLINE void begin(const Params& p, const WorkTile& work, u32 ds_iter) {
    SharedStorage& s = smem();
    const u32 thread = ptx::recompute(threadIdx.x) % WARPGROUP, first_r = 2 * GROUP * (work.group + index);
    s.ds_ready.producer_acquire(ds_iter);
#pragma unroll 1
    for (int r = thread / 8; r < 2 * GROUP; r += WARPGROUP / 8) {
      p.load_qdo_row(work.row, first_r + r, 0, s.qdo[index], interleaved(r));
      if (HAS_ROPE) p.load_qdo_row(work.row, first_r + r, VALUE_ATOMS, s.ds_p[index], interleaved(r));
    }
    const Forward forward(p, work.row, first_r / 2 + thread / 4);
    ptx::cp_async_wait_all();
    s.ds_ready.producer_commit(ds_iter);
    s.ds_ready.consumer_wait(ds_iter);

    const int r = interleaved(thread / 4);
    find(forward, s.qdo[index], r + 8, true);
    u32 sizes = 0;
#pragma unroll
    for (int step = 0; HAS_ROPE && step < 4; ++step) {
      rope[step] = ptx::ldmatrix<false>(s.ds_p[index][0].address() +
                                        DsPTile::offset(thread / 32 * 16 + thread % 16, 2 * step + thread % 32 / 16));
      sizes = larger(larger(sizes, rope[step].x), rope[step].z);
    }
#pragma unroll
    for (int n = 0; FOR_KEYS && n < 2 * VALUE_ATOMS; ++n) {
      const uint4 q = s.qdo[index][n / 2].at<uint4>(s.keys[0].offset(r, n % 2 * 4 + thread % 4));
      sizes = larger(larger(larger(larger(sizes, q.x), q.y), q.z), q.w);
    }
    s.ds_ready.consumer_release(ds_iter);
    max_q = max_of_quad(sizes);
    store_max_abs(s.max_abs[index]);
#pragma unroll
    for (int n = 0; n < 32; ++n) d_q[0][n] = d_q[1][n] = d_q[2][n] = d_q[3][n] = d_rope[n / 2] = 0.0f;
  }

  // The wait for each atom also fences Q and dO for the tensor cores.
  KS_INLINE void multiply(float (&products)[KEYS / 2], State at) {
    SharedStorage& s = smem();
#pragma unroll
    for (int atom = 0; atom < KEY_ATOMS; ++atom, at = at.next()) {
      const SmemDescriptor keys(s.keys[at.stage]);
      s.pipeline.consumer_wait(at);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (atom < VALUE_ATOMS)
          ptx::wgmma<INPUT>(products, SmemDescriptor(s.qdo[index][0]) + (atom * sizeof s.keys[0] + 32 * step),
                            keys + 32 * step, atom + step);
        else
          ptx::wgmma<INPUT>(products, rope[step], keys + 32 * step, true);
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  template <int COUNT>
  static KS_INLINE void add_dq(float (&acc)[COUNT], const uint4 (&ds)[KEYS / 16], u32 stage, int byte) {
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      ptx::wgmma<INPUT, true>(acc, ds[step], SmemDescriptor(smem().keys[stage]) + (step * 16 * 128 + byte), true);
    ptx::wgmma_commit();
  }

  KS_INLINE void pin_dq() {
#pragma unroll
    for (auto& acc : d_q) ptx::pin(acc);
    if (HAS_ROPE) ptx::pin(d_rope);
  }

  // Each atom is released as soon as it is done, since the next tile is waiting for its room.
  KS_INLINE void add_tile(float scale, int live, State& at, u32 ds_iter) {
    SharedStorage& s = smem();
    float products[KEYS / 2];
    multiply(products, at);
    const Softmax softmax(*this, products, scale, live);
    s.ds_ready.producer_acquire(ds_iter);
    softmax.store(s.ds_p[index][0]);
    s.ds_ready.producer_commit(ds_iter);

    const u32 thread = ptx::recompute(threadIdx.x) % WARPGROUP;
    uint4 ds[KEYS / 16];
    s.ds_ready.consumer_wait(ds_iter);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const int offset = DsPTile::offset(thread / 32 % 2 * 16 + thread % 16, 2 * step + thread % 32 / 16);
      ds[step] = ptx::ldmatrix<false>(s.ds_p[thread / 64][0].address() + offset), ptx::pin(ds[step]);
    }
    s.ds_ready.consumer_release(ds_iter);
    pin_dq();
    ptx::wgmma_fence();
    State done = at;
    const auto release = [&](int atoms) {
#pragma unroll
      for (int n = 0; n < atoms; ++n) s.pipeline.consumer_release(done), done = done.next();
    };
#pragma unroll
    for (int n = 0; n < OWN_ATOMS; ++n, at = at.next().next()) {
      add_dq(d_q[n], ds, (index ? at.next() : at).stage, 0);
      if (n) ptx::wgmma_wait<1>(), release(2);
    }
    if (HAS_ROPE) add_dq(d_rope, ds, at.stage, 64 * index), at = at.next();
    ptx::wgmma_wait<0>();
    pin_dq();
    release(2 + HAS_ROPE);
  }

  // Neighbouring lanes trade pairs of dims, so that every store fills whole sectors.
  template <int COUNT>
  static KS_INLINE void store(const Params& p, const WorkTile& work, const float (&acc)[COUNT], int first_dim) {
    const Fragment at(ptx::recompute(threadIdx.x));
    const bool odd = at.quad_lane % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = GROUP * work.group + at.row + 8 * half;
      uint2* to = reinterpret_cast<uint2*>(p.d_q.at(work.row, head) + 2 * first_dim) + 2 * odd + at.quad_lane / 2;
#pragma unroll
      for (int n = 0; n < COUNT / 8; ++n) {
        const float* own = acc + 8 * n + 2 * half;
        const u32 first = ptx::pack<INPUT>(own[0], own[1]), second = ptx::pack<INPUT>(own[4], own[5]);
        const u32 theirs = warp::shfl(odd ? first : second, warp::lane() ^ 1);
        if (HEADS % 64 == 0 || head < HEADS) to[4 * n] = {odd ? theirs : first, odd ? second : theirs};
      }
    }
  }

  KS_INLINE void run(const Params& p) {
    State at;
    u32 ds_iter = 0;
    each_work_tile(p, [&](const WorkTile& work) {
      begin(p, work, ds_iter++);
#pragma unroll 1
      for (int live = uniform(work.summary.live); live > 0; live -= KEYS) add_tile(p.scale, live, at, ds_iter++);
#pragma unroll
      for (int n = 0; n < OWN_ATOMS; ++n) store(p, work, d_q[n], 64 * (2 * n + index));
      if (HAS_ROPE) store(p, work, d_rope, 64 * VALUE_ATOMS + 32 * index);
    });
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) keysieve_bwd_dq_wide(const __grid_constant__ Params p) {
  smem().pipeline.init(GATHER_WARPS, CONSUMER_WARPS);
  smem().ds_ready.init(CONSUMER_WARPS, CONSUMER_WARPS + FOR_KEYS * GROUPS_AT_ONCE);
  __syncthreads();
  if (uniform(warp::index() < CONSUMER_WARPS)) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer wg;
    wg.run(p);
  } else {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (const int role = uniform(warp::index() % WG_WARPS); role < GATHER_WARPS)
      gather(p, role);
    else if (FOR_KEYS)
      store_for_keys(p, role - GATHER_WARPS);
  }
}
