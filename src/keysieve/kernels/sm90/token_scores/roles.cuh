// What each of a CTA's warps does.
#pragma once
#include "kernels/sm90/token_scores/producer.cuh"
#include "kernels/sm90/token_scores/consumer.cuh"
#include "kernels/sm90/token_scores/upcast.cuh"

constexpr int REPORTER = WHOLE_TILES && PRODUCER_WARPS > 1 ? 1 : 3;  // a warp that is idle, if any is

// A barrier must follow.
KS_INLINE void init_pipeline() { smem().pipeline.init(1, (SHARED_TILES ? CONSUMER_THREADS : WARPGROUP) / 32); }

// `scheduler` is a `TileScheduler`, or anything else with its `first_iter` and `next`.
template <class Scheduler>
KS_INLINE void run_roles(const Params& p, const Scheduler& scheduler) {
  const int role = uniform(warp::index()) - CONSUMER_THREADS / 32;
  if (role < 0) {
    if constexpr (MOVES_REGISTERS) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer(p).run(scheduler);
  } else {
    if constexpr (MOVES_REGISTERS) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    KeyPipeline& pipeline = smem().pipeline;
    if constexpr (WHOLE_TILES) {
      if (role == 0) SPANS ? request_spans(p, pipeline, scheduler) : request_tiles(p, pipeline, scheduler);
    } else {
      if (role < PRODUCER_WARPS) gather_tiles(p, scheduler, role);
      if (!MXFP4 && role == PRODUCER_WARPS) relay_tiles(p, pipeline, scheduler, 0, [](u32) {});
    }
    if constexpr (MXFP4) {
      if (role >= PRODUCER_WARPS) relay_tiles(p, pipeline, scheduler, role - PRODUCER_WARPS, Mxfp4Upcast());
    }
    if (MODE != Mode::fallback && role == REPORTER && p.row_lengths) report_rows(p);
  }
}
