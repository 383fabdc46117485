// Handing stages of shared memory from producer warps to consumer warps, and back.
//
// An mbarrier orders ordinary accesses, `ldmatrix` and `cp.async`, which are all in PTX's generic proxy. TMA and WGMMA
// are in the async proxy, and may overtake an earlier generic access to the same bytes unless a `fence.proxy.async`
// lies in between. That holds for a TMA write after a load, too. A pipeline's `Route` says which proxies meet in its
// stages, and the pipeline puts the fence there. It also owns its mbarriers, so TMA can fill a stage only through it.
#pragma once
#include "kernels/include/wgmma.cuh"

// One lane arrives for a warp, after `__syncwarp`. racecheck does not follow that order, so under it every lane does.
#ifdef KS_EVERY_LANE_ARRIVES
constexpr int WARP_ARRIVALS = 32;
#else
constexpr int WARP_ARRIVALS = 1;
#endif

// The n-th use of a pipeline: its stage, and the parity of that stage's mbarrier phase.
template <int STAGES>
struct PipelineState {
  u32 stage, parity;

  KS_INLINE PipelineState(u32 n = 0) : stage(n % STAGES), parity(n / STAGES & 1) {}
  KS_INLINE PipelineState(u32 stage_, u32 parity_) : stage(stage_), parity(parity_) {}

  // Without the division.
  KS_INLINE PipelineState next() const {
    return stage + 1 < STAGES ? PipelineState(stage + 1, parity) : PipelineState(0, parity ^ 1);
  }

  // The same stage's use before this one, or after it.
  KS_INLINE PipelineState other_round() const { return {stage, parity ^ 1}; }
};

// Where a `Signal` has a proxy fence.
enum class Fence { none, before_arriving, after_waiting };

// An mbarrier for each stage, on which whole warps arrive. PTX asks that some thread waits for each of its phases.
template <int STAGES, Fence FENCE = Fence::none>
class Signal {
  ptx::Mbarrier barriers[STAGES];

  template <int, auto>
  friend class Pipeline;

  // Must come before lane 0's arrival.
  KS_INLINE ptx::Mbarrier* join(u32 stage) {
    if constexpr (FENCE == Fence::before_arriving) ptx::fence_proxy_async();
    if (WARP_ARRIVALS > 1 && warp::lane() > 0) ptx::mbarrier_arrive(barriers + stage);
    __syncwarp();
    return barriers + stage;
  }

 public:
  // A CTA barrier must follow. `more` counts arrivals beside the warps'.
  KS_INLINE void init(int warps, int more = 0) {
    if (threadIdx.x < STAGES) ptx::mbarrier_init(barriers + threadIdx.x, warps * WARP_ARRIVALS + more);
  }

  KS_INLINE void arrive(PipelineState<STAGES> at) {
    ptx::Mbarrier* barrier = join(at.stage);
    if (warp::lane() == 0) ptx::mbarrier_arrive(barrier);
  }

  KS_INLINE void wait(PipelineState<STAGES> at) {
    ptx::mbarrier_wait(barriers + at.stage, at.parity);
    if constexpr (FENCE == Fence::after_waiting) ptx::fence_proxy_async();
  }
};

// How a stage's bytes get to the consumers. On any route, bytes may also go from stores or `cp.async` to loads.
// The fence waits for all of its thread's memory operations, which is why WGMMA's operands have three places for it.
enum class Route {
  tma_to_mma,      // TMA writes only what WGMMA alone reads: no fence
  tma_to_loads,    // TMA writes what threads load: the consumers fence before they release a stage
  stores_to_mma,   // WGMMA reads what the producers have finished writing: they fence before they commit
  copies_to_mma,   // the same, but the producers have other loads or copies in flight: the consumers fence
  copies_relayed,  // a third warp takes what `cp.async` wrote, may rewrite it, and fences for WGMMA
  tma_relayed,     // the same for what TMA wrote. That fence also lies between its loads and the next TMA write.
};

template <int STAGES, auto ROUTE>
class Pipeline {
  static constexpr bool RELAYED = ROUTE == Route::copies_relayed || ROUTE == Route::tma_relayed;
  static constexpr bool BY_TMA =
      ROUTE == Route::tma_to_mma || ROUTE == Route::tma_to_loads || ROUTE == Route::tma_relayed;
  static constexpr Fence WHEN_FULL = ROUTE == Route::copies_to_mma              ? Fence::after_waiting
                                     : ROUTE == Route::stores_to_mma || RELAYED ? Fence::before_arriving
                                                                                : Fence::none;

  template <bool, class = void>
  struct Signals {
    Signal<STAGES, WHEN_FULL> full;
    Signal<STAGES, ROUTE == Route::tma_to_loads ? Fence::before_arriving : Fence::none> empty;

    KS_INLINE auto& committed() { return full; }
  };

  template <class Unused>
  struct Signals<true, Unused> : Signals<false> {
    Signal<STAGES> landed;

    KS_INLINE auto& committed() { return landed; }
  };

  Signals<RELAYED> signals;

 public:
  using State = PipelineState<STAGES>;

  // Issues the bulk copies whose bytes a stage expects.
  class Tma {
    ptx::Mbarrier* barrier;

    friend Pipeline;
    KS_INLINE Tma(ptx::Mbarrier* barrier_) : barrier(barrier_) { static_assert(BY_TMA, "this route has no TMA"); }

   public:
    template <bool READ_ONCE>
    KS_INLINE void load(u32 to, const void* from, int bytes) const {
      ptx::tma_load_bulk<READ_ONCE>(to, from, bytes, barrier);
    }

    template <bool READ_ONCE>
    KS_INLINE void load_box(u32 to, const ptx::TensorMap& map, int page, int token, int byte) const {
      ptx::tma_load_box<READ_ONCE>(to, map, page, token, byte, barrier);
    }
  };

  static KS_INLINE u32 stage(State at) { return at.stage; }

  // For the warps that take part in each use of a stage, and one that relays it. A CTA barrier must follow.
  KS_INLINE void init(int producer_warps, int consumer_warps) {
    if constexpr (RELAYED) signals.full.init(1);
    signals.committed().init(producer_warps, ROUTE == Route::copies_relayed ? 32 * producer_warps : 0);
    signals.empty.init(consumer_warps);
    if (threadIdx.x < STAGES) ptx::fence_mbarrier_init();
  }

  // Starts again from the first use, between two CTA barriers. Threads may have used the stages for anything.
  template <class Barrier>
  KS_INLINE void restart(int producer_warps, int consumer_warps, Barrier barrier) {
    ptx::fence_proxy_async();
    barrier();
    if (threadIdx.x < STAGES) {
#pragma unroll
      for (u32 n = 0; n < sizeof signals / sizeof(ptx::Mbarrier); n += STAGES)
        ptx::mbarrier_invalidate(reinterpret_cast<ptx::Mbarrier*>(&signals) + n + threadIdx.x);
    }
    init(producer_warps, consumer_warps);
    barrier();
  }

  KS_INLINE void producer_acquire(State at) { signals.empty.wait(at.other_round()); }

  // The consumers will also wait for this thread's `cp.async` so far. A commit must follow.
  KS_INLINE void producer_expect_copies(State at) {
    static_assert(ROUTE != Route::stores_to_mma, "the producers' fence would not cover copies in flight");
    ptx::Mbarrier* barrier = signals.committed().barriers + at.stage;
    // With the other form, synccheck reports a missing wait there.
    ROUTE == Route::copies_relayed ? ptx::cp_async_mbarrier_arrive_noinc(barrier)
                                   : ptx::cp_async_mbarrier_arrive(barrier);
  }

  // They will also wait for `bytes`, which any of this warp's lanes may then ask for. A commit must follow.
  KS_INLINE Tma producer_expect_tma(State at, int bytes) {
    ptx::Mbarrier* barrier = signals.committed().barriers + at.stage;
    if (warp::lane() == 0) ptx::mbarrier_expect_tx(barrier, bytes);
    __syncwarp();
    return barrier;
  }

  KS_INLINE void producer_commit(State at) { signals.committed().arrive(at); }

  // Both at once, where lane 0 asks for all of the `bytes` in `issue(tma)`.
  template <class Issue>
  KS_INLINE void producer_commit(State at, int bytes, Issue issue) {
    ptx::Mbarrier* barrier = signals.committed().join(at.stage);
    if (warp::lane() == 0) ptx::mbarrier_arrive_expect_tx(barrier, bytes), issue(Tma(barrier));
  }

  // Calls `prepare(stage)` on what has landed, and passes it on.
  template <class Prepare>
  KS_INLINE void relay(State at, Prepare prepare) {
    signals.landed.wait(at);
    prepare(at.stage);
    signals.full.arrive(at);
  }

  KS_INLINE void consumer_wait(State at) { signals.full.wait(at); }
  KS_INLINE void consumer_release(State at) { signals.empty.arrive(at); }
};
