// Attention for some heads of one row over one split of its keys. Some warps gather the keys into a ring of tiles
// while the others run the softmax; docs/attention.md explains the design.
#include "ops/attention/sm90/dequantize.cuh"
#include "ops/attention/sm90/finish.cuh"
#include "ops/attention/sm90/leftovers.cuh"

// Each of these defines `attend_tiles`, which leaves its result in `Shared::partial`.
#if KS_LINES == 64
#include "ops/attention/sm90/wide.cuh"
#elif KS_QUANTIZED
#include "ops/attention/sm90/packed.cuh"
#else
#include "ops/attention/sm90/narrow.cuh"
#endif

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and config.cuh disagree on the shared memory layout");

// Lines past the last head are zeros.
KS_INLINE void request_queries(const Params& p, const Unit& unit) {
  const int chunk = threadIdx.x % 8;
#pragma unroll 1
  for (int line = threadIdx.x / 8; line < LINES; line += MATH_THREADS / 8) {
    const char* from = p.q.at(unit.row, unit.first_head + line);
    const char* last = KS_LATENT ? p.rope.at(unit.row, unit.first_head + line) : from + 128 * (KEY_PANELS - 1);
#pragma unroll
    for (int panel = 0; panel < KEY_PANELS; ++panel) {
      const u32 to = shared().queries[panel].address() + Panel<LINES>::offset(line, chunk);
      ptx::cp_async_16(to, (panel + 1 < KEY_PANELS ? from + 128 * panel : last) + 16 * chunk, line < unit.lines);
    }
  }
}

KS_INLINE void attend(const Params& p, const Unit& unit) {
  request_queries(p, unit);
  const Finisher finisher(p, unit);
  const TileFinder finder(p, unit);
  finder.measure_lists();
  const int tiles = finder.count_tiles();
  ptx::cp_async_wait_all();
  math_barrier();
  attend_tiles(tiles, p.scale);
  finisher.run();
}

extern "C" __global__ void __launch_bounds__(THREADS, KS_BLOCKS_PER_SM)
    keysieve_attention(const __grid_constant__ Params p) {
  shared().pipeline.init(PRODUCER_WARPS, CONSUMER_WARPS);
  touch(p, shared().unused);
  const Unit own(p);
  const bool does_math = uniform(threadIdx.x < MATH_THREADS);
  __syncthreads();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (KS_LATENT && lacks_its_copy(p)) return;
  if constexpr (LEFTOVERS) {
    if (warp::index() == 0) list_leftovers(p);
    __syncthreads();
  }

  if (does_math) {
    if constexpr (KS_MATH_REGISTERS > 0) ptx::setmaxnreg_inc<KS_MATH_REGISTERS>();
    each_unit(p, own, [&](const Unit& unit) { attend(p, unit); });
  } else {
    if constexpr (KS_GATHER_REGISTERS > 0) ptx::setmaxnreg_dec<KS_GATHER_REGISTERS>();
    each_unit(p, own, [&](const Unit& unit) {
      const TileFinder finder(p, unit);
      QUANTIZED&& WIDE ? dequantize_tiles(finder) : copy_tiles(finder);
    });
  }
}
