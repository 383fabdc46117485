// Attention for some heads of one row, over one split of its keys, with an online softmax:
//   S = scale · Q Kᵀ    P = exp(S - rowmax(S))    O = P V / rowsum(P)    lse = rowmax(S) + log rowsum(P)
//   Producer, the last warpgroup: finds the keys, and gathers them into a pipeline of 64-key tiles (producer*.cuh).
//   Consumers, one warpgroup or for 64 heads two: both WGMMAs and the softmax (consumer*.cuh), and then the epilogue.
#include "kernels/sm90/attention_fwd/producer_fp8.cuh"
#include "kernels/sm90/attention_fwd/epilogue.cuh"
#include "kernels/sm90/attention_fwd/remainder.cuh"

// Each of these defines `attend_tiles`, which leaves its result in `SharedStorage::partial`.
#if KS_TILE_M == 64
#include "kernels/sm90/attention_fwd/consumer_wide.cuh"
#elif KS_QUANTIZED
#include "kernels/sm90/attention_fwd/consumer_fp8.cuh"
#else
#include "kernels/sm90/attention_fwd/consumer_narrow.cuh"
#endif

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

// Tile rows past the last head are zeros.
KS_INLINE void request_queries(const Params& p, const WorkTile& work) {
  const int chunk = threadIdx.x % 8;
#pragma unroll 1
  for (int m = threadIdx.x / 8; m < TILE_M; m += CONSUMER_THREADS / 8) {
    const char* from = p.q.at(work.row, work.first_head + m);
    const char* last = KS_LATENT ? p.rope.at(work.row, work.first_head + m) : from + 128 * (KEY_ATOMS - 1);
#pragma unroll
    for (int atom = 0; atom < KEY_ATOMS; ++atom) {
      const u32 to = smem().queries[atom].address() + SwizzleAtom<TILE_M>::offset(m, chunk);
      ptx::cp_async_16(to, (atom + 1 < KEY_ATOMS ? from + 128 * atom : last) + 16 * chunk, m < work.heads);
    }
  }
}

KS_INLINE void attend(const Params& p, const WorkTile& work) {
  request_queries(p, work);
  const Epilogue epilogue(p, work);
  const TileFinder finder(p, work);
  finder.measure_lists();
  const int tiles = finder.count_tiles();
  ptx::cp_async_wait_all();
  consumer_sync();
  attend_tiles(tiles, p.scale);
  epilogue.run();
}

extern "C" __global__ void __launch_bounds__(THREADS, KS_CTAS_PER_SM)
    keysieve_attention(const __grid_constant__ Params p) {
  smem().pipeline.init(PRODUCER_WARPS, CONSUMER_WARPS);
  prefetch_params(p, smem().unused);
  const WorkTile own(p);
  const bool is_consumer = uniform(threadIdx.x < CONSUMER_THREADS);
  __syncthreads();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (KS_LATENT && lacks_workspace(p)) return;
  if constexpr (REMAINDER) {
    if (warp::index() == 0) list_remainder(p);
    __syncthreads();
  }

  if (is_consumer) {
    if constexpr (KS_CONSUMER_REGISTERS > 0) ptx::setmaxnreg_inc<KS_CONSUMER_REGISTERS>();
    each_work_tile(p, own, [&](const WorkTile& work) { attend(p, work); });
  } else {
    if constexpr (KS_PRODUCER_REGISTERS > 0) ptx::setmaxnreg_dec<KS_PRODUCER_REGISTERS>();
    each_work_tile(p, own, [&](const WorkTile& work) {
      const TileFinder finder(p, work);
      QUANTIZED&& WIDE ? dequantize_tiles(finder) : copy_tiles(finder);
    });
  }
}
