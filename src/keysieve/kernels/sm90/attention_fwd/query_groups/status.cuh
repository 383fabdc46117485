// What the three launches tell each other about a query group of rows.
#pragma once
#include "kernels/include/warp.cuh"

struct alignas(16) GroupStatus {
  int keys;    // of the rows' union, in whole tiles, or 0 if they are better taken one by one
  u32 listed;  // by the rows, in all
  // For a latent, a byte from each summing warp: 1 if it has stored finite sums. For a KV cache it starts as DONE, and
  // any KV head whose sums are not finite clears a part.
  u64 finite;

  static constexpr u64 DONE = 0x0101010101010101;

  KS_INLINE bool done() const { return finite == DONE; }
};

// A warp calls `visit(q_group, rank, status)` for the query groups that are `wanted`, and returns their count.
template <bool LAST_FIRST = false, class Wanted, class Visit>
KS_INLINE u32 each_ranked(const GroupStatus* statuses, int q_groups, Wanted wanted, Visit visit) {
  constexpr int AT_ONCE = 16;
  const auto group_at = [&](int place) { return LAST_FIRST ? q_groups - 1 - place : place; };
  u32 count = 0;
#pragma unroll 1
  for (int first = warp::lane(); first - warp::lane() < q_groups; first += 32 * AT_ONCE) {
    GroupStatus found[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) found[n] = statuses[group_at(min(first + 32 * n, q_groups - 1))];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const bool mine = first + 32 * n < q_groups && wanted(found[n]);
      const u32 votes = warp::ballot(mine);
      if (mine) visit(group_at(first + 32 * n), count + __popc(votes & ((1u << warp::lane()) - 1)), found[n]);
      count += __popc(votes);
    }
  }
  return count;
}
