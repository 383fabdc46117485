// Prepares the backward pass. A warp sorts one row's live slots by `slot / RANGE`, stably, counts its repeats,
// and decides which of the two dKV kernels takes the row.
#include "kernels/sm90/attention_bwd/params.cuh"

constexpr int WARPS = KS_WARPS, MOST_RANGES = KS_MOST_RANGES, AT_ONCE = 8;

struct SharedStorage {
  Repeats repeats[WARPS];
  u32 places[WARPS][MOST_RANGES];  // each range's size, and then where its next entry goes
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

// All lanes call `visit` together, in the order of the list, with a slot and its range. That is -1 for a dead one.
template <class Visit>
KS_INLINE void walk(const Params& p, int row, Visit visit) {
#pragma unroll 1
  for (int first = 0; first < p.k; first += 32 * AT_ONCE) {
    int slots[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const int entry = first + 32 * n + warp::lane();
      slots[n] = entry < p.k ? p.slots.row_ptr(row)[entry] : -1;
    }
#pragma unroll
    for (const int slot : slots) visit(slot, is_below(slot, p.count) ? min(int(u32(slot) / RANGE), p.ranges - 1) : -1);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) keysieve_bwd_sort(const __grid_constant__ Params p) {
  const int row = blockIdx.x * WARPS + warp::index(), lane = warp::lane();
  if (row >= p.rows) return;
  u32* places = ptx::shared_memory<SharedStorage>().places[warp::index()];
  for (int range = lane; range < p.ranges; range += 32) places[range] = 0;
  Repeats& repeats = ptx::shared_memory<SharedStorage>().repeats[warp::index()];
  if (FOR_KEYS) repeats.clear(lane, 32);
  __syncwarp();
  walk(p, row, [&](int slot, int range) {
    if (range >= 0) atomicAdd(places + range, 1);
    if (range >= 0 && FOR_KEYS) repeats.note(slot);
  });
  __syncwarp();

  int live = 0, used_ranges = 0;
  for (int first = 0; first < p.ranges; first += 32) {
    const int range = first + lane;
    const u32 size = range < p.ranges ? places[range] : 0, end = live + warp::inclusive_scan(size);
    if (range < p.ranges) p.starts_of(row)[range] = places[range] = end - size;
    live = warp::shfl(end, 31), used_ranges += __popc(warp::ballot(size));
  }
  if (lane == 0) {
    p.starts_of(row)[p.ranges] = live;
    p.summaries[row] = {live, FOR_KEYS && live && p.least_for_smem && live >= used_ranges * p.least_for_smem};
  }
  for (int entry = live + lane; entry < p.width; entry += 32) p.sorted_of(row)[entry] = -1;

  walk(p, row, [&](int slot, int range) {
    __syncwarp();
    const u32 peers = __match_any_sync(warp::ALL, range), before = __popc(peers & ((1u << lane) - 1));
    const u32 place = places[max(range, 0)];
    __syncwarp();
    if (range >= 0 && FOR_KEYS) repeats.count(slot, p.bounds);
    if (range >= 0) p.sorted_of(row)[place + before] = slot;
    if (range >= 0 && before == 0) places[range] = place + __popc(peers);
  });
}
