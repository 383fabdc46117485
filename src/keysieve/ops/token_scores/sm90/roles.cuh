// What each of a block's warps does.
#pragma once
#include "ops/token_scores/sm90/feed.cuh"
#include "ops/token_scores/sm90/score.cuh"
#include "ops/token_scores/sm90/widen.cuh"

constexpr int REPORTER = WHOLE_TILES && LOADERS > 1 ? 1 : 3;  // a warp that is idle, if any is

// A barrier must follow.
KS_INLINE void init_pipeline() { shared().pipeline.init(1, (SHARED_TILES ? MATH_THREADS : WARPGROUP) / 32); }

// `work` is a `Work`, or anything else with its `first_turn` and `next`.
template <class Items>
KS_INLINE void score_items(const Params& p, const Items& work) {
  const int role = uniform(warp::index()) - MATH_THREADS / 32;
  if (role < 0) {
    if constexpr (MOVES_REGISTERS) ptx::setmaxnreg_inc<MATH_REGISTERS>();
    Team(p).run(work);
  } else {
    if constexpr (MOVES_REGISTERS) ptx::setmaxnreg_dec<LOADER_REGISTERS>();
    KeyPipeline& pipeline = shared().pipeline;
    if constexpr (WHOLE_TILES) {
      if (role == 0) SPANS ? request_spans(p, pipeline, work) : request_tiles(p, pipeline, work);
    } else {
      if (role < LOADERS) gather_tiles(p, work, role);
      if (!MXFP4 && role == LOADERS) publish_tiles(p, pipeline, work, 0, [](u32) {});
    }
    if constexpr (MXFP4) {
      if (role >= LOADERS) publish_tiles(p, pipeline, work, role - LOADERS, Widener());
    }
    if (MODE != Mode::redo && role == REPORTER && p.row_lengths) report_rows(p);
  }
}
