// A warp sorts a row's live slots by their ranges, stably, and counts each key's listings.
#include "ops/attention/backward/sm90/listed.cuh"

constexpr int WARPS = KS_WARPS, MOST_RANGES = KS_MOST_RANGES, AT_ONCE = 8;

struct Shared {
  u32 places[WARPS][MOST_RANGES];  // each range's size, and then where its next entry goes
};

static_assert(sizeof(Shared) == KS_SHARED_BYTES, "plan.py and sort.cu disagree on the shared memory layout");

// All lanes call `visit` together, in the order of the list, with a slot and its range. That is -1 for a dead one.
template <class Visit>
KS_INLINE void walk(const Params& p, int row, Visit visit) {
#pragma unroll 1
  for (int first = 0; first < p.k; first += 32 * AT_ONCE) {
    int slots[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const int entry = first + 32 * n + warp::lane();
      slots[n] = entry < p.k ? p.slots.line(row)[entry] : -1;
    }
#pragma unroll
    for (const int slot : slots) visit(slot, is_below(slot, p.count) ? min(int(u32(slot) / RANGE), p.ranges - 1) : -1);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) keysieve_sort(const __grid_constant__ Params p) {
  const int row = blockIdx.x * WARPS + warp::index(), lane = warp::lane();
  if (row >= p.rows) return;
  u32* places = ptx::shared_memory<Shared>().places[warp::index()];
  for (int range = lane; range < p.ranges; range += 32) places[range] = 0;
  __syncwarp();
  walk(p, row, [&](int slot, int range) {
    if (range >= 0) atomicAdd(places + range, 1), atomicAdd(&p.bounds[slot].count, 1);
  });
  __syncwarp();

  int live = 0, used_ranges = 0;
  for (int first = 0; first < p.ranges; first += 32) {
    const int range = first + lane;
    const u32 size = range < p.ranges ? places[range] : 0, end = live + warp::running_sum(size);
    if (range < p.ranges) p.starts_of(row)[range] = places[range] = end - size;
    live = warp::from_lane(end, 31), used_ranges += __popc(warp::vote(size));
  }
  if (lane == 0) {
    p.starts_of(row)[p.ranges] = live;
    p.summaries[row] = {live, p.least_tallied && live >= used_ranges * p.least_tallied};
  }
  for (int entry = live + lane; entry < p.width; entry += 32) p.sorted_of(row)[entry] = -1;

  walk(p, row, [&](int slot, int range) {
    __syncwarp();
    const u32 peers = __match_any_sync(warp::ALL, range), before = __popc(peers & ((1u << lane) - 1));
    const u32 place = places[max(range, 0)];
    __syncwarp();
    if (range >= 0) p.sorted_of(row)[place + before] = slot;
    if (range >= 0 && before == 0) places[range] = place + __popc(peers);
  });
}
