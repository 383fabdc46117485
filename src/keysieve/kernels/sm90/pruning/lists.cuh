// What the kernels that write and read the lists of keys share. LIST_ROWS neighbouring rows share a list, in any order.
#pragma once
#include "kernels/sm90/token_scores/producer.cuh"

constexpr int LIST_ROWS = KS_LIST_ROWS;

// The list's tiles go to its rows' buffers in turn, behind their candidates.
KS_INLINE u32* list_entry(const Params& p, int first_row, u32 index) {
  const u32 tile = index / KEYS;
  u32* spare = reinterpret_cast<u32*>(p.candidates.row_ptr(first_row + tile % LIST_ROWS) + p.room);
  return spare + tile / LIST_ROWS * KEYS + index % KEYS;
}

// A kernel's body. `releasing_warps` consume each tile. `produce` takes the scheduler and its warp's role, from 0.
template <class Consumer, class Produce>
KS_INLINE void run_warps(const Params& p, int releasing_warps, Produce produce) {
  smem().pipeline.init(1, releasing_warps);
  const Fractions fractions;
  __syncthreads();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (!*p.any_promising) return;

  const TileScheduler scheduler(p, fractions, smem().scheduling);
  const int role = uniform(warp::index()) - CONSUMER_THREADS / 32;
  if (role < 0) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer(p).run(scheduler);
  } else {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    produce(scheduler, role);
  }
}
