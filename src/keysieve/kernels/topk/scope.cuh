// The two scopes that can work on a row: one CTA, or a cluster of CTAs with a segment each.
// Both offer the same steps, so the selection is written once. Every thread of a scope must take each step.
#pragma once
#include "kernels/topk/row.cuh"

constexpr int CLUSTER_BINS = 128;  // 256 bytes from each CTA to each CTA; more would cost more than they save
constexpr u32 SATURATED = 8191;    // counts travel in 16 bits, where eight must add without a carry

// The histogram bin that holds the wanted rank. If `total` is under that rank, nothing else is valid.
struct alignas(16) Boundary {
  u32 bin;
  u32 above;            // entries in better bins
  u32 members;          // entries in this bin; inexact above FINALISTS
  u32 total;            // entries in all bins, or at least SATURATED if one CTA has so many
  u32 above_earlier;    // how many of `above` belong to earlier CTAs of the cluster
  u32 members_earlier;  // likewise for `members`
};

struct alignas(8) Entry {
  float score;
  int position;
};

// plan.py computes the size of this layout; kernel.cu asserts that the two agree.
struct SharedStorage {
  uint4 histogram[THREADS];  // zero between uses
  Key finalists[FINALISTS];
  u64 per_warp[2][2][32];
  u64 inbox[CLUSTER > 1 ? 2 * CLUSTER * 32 : 2];
  u32 hinted[THREADS / 2];  // a bit for each sampled score that the hint names too
  Entry list[LIST + 2];
  Boundary boundary;
  ptx::Mbarrier inbox_barriers[2], finalist_barrier;
  Cutoff cutoff;
  u32 finalist_count, marked_bin;
  float ceiling;
  u32 unused;

  // The winners' positions, in order: k entries behind the fixed part.
  KS_INLINE int* winners() { return reinterpret_cast<int*>(this + 1); }
};

static_assert(sizeof(SharedStorage) == KS_SELECTOR_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() {
  return *reinterpret_cast<SharedStorage*>(&ptx::shared_memory<char>() + KS_SELECTOR_AT);
}

// A barrier precedes every strategy's first `histogram_add`.
KS_INLINE void clear_histogram() { smem().histogram[threadIdx.x] = {0, 0, 0, 0}; }

KS_INLINE void histogram_add(int bin, u32 weight = 1) {
  atomicAdd(reinterpret_cast<u32*>(smem().histogram) + bin, weight);
}

// Which of four consecutive bins holds the entry of rank `rank`, counted from 1 within them.
KS_INLINE int bin_of_four(uint4 counts, u32 rank) {
  return (rank > counts.x) + (rank > counts.x + counts.y) + (rank > counts.x + counts.y + counts.z);
}

KS_INLINE u32 first_of_four(uint4 counts, int n) {
  return (n > 0 ? counts.x : 0) + (n > 1 ? counts.y : 0) + (n > 2 ? counts.z : 0) + (n > 3 ? counts.w : 0);
}

// Finds the finalist of rank `rank`. Eight lanes share each finalist's comparisons.
KS_INLINE Cutoff rank_finalists(int count, int rank) {
  SharedStorage& s = smem();
#pragma unroll 1
  for (int first = 4 * warp::index(); first < count; first += 4 * WARPS) {
    const int mine = first + warp::lane() / 8;
    const Key key = s.finalists[mine];
    int as_good = 0;
#pragma unroll 1
    for (int other = warp::lane() % 8; other < count; other += 32) {
#pragma unroll
      for (int n = 0; n < 32; n += 8) as_good += (other < count - n) & (s.finalists[other + n] >= key);
    }
#pragma unroll
    for (int step = 1; step < 8; step *= 2) as_good += warp::shfl(as_good, warp::lane() ^ step);
    if (as_good == rank && mine < count && warp::lane() % 8 == 0) s.cutoff = Cutoff::at(key);
  }
  __syncthreads();
  return s.cutoff;
}

// Where the bits of a tile's mask go in a list that is in position order.
struct Places {
  u32 mask;
  u32 earlier_lanes, all_lanes;  // the warp's counts, a byte for each vector
  u32 earlier_warps, all_warps;

  KS_INLINE u32 in_warp() const { return __dp4a(all_lanes, 0x01010101u, 0u); }

  // The shared address for this thread's first bit of vector j.
  template <class Item>
  KS_INLINE u32 of_vector(Item* list, int j) const {
    const u32 size = u32(sizeof(Item)) << 8 * j, sizes_before = sizeof(Item) * 0x01010101u & ((1u << 8 * j) - 1);
    return __dp4a(earlier_lanes, size,
                  __dp4a(all_lanes, sizes_before, ptx::shared_address(list) + earlier_warps * u32(sizeof(Item))));
  }

  // Calls `push(wanted, address, j, i)` for each of the 16 bits.
  template <class Item, class Push>
  KS_INLINE void fill(Item* list, Push push) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      u32 address = of_vector(list, j);
#pragma unroll
      for (int i = 0; i < 4; ++i) push(mask & 1u << (8 * j + i), address, j, i);
    }
  }
};

struct Cta {
  static constexpr int SIZE = 1;
  static constexpr int BINS = 4 * THREADS;

  // Successive reductions alternate between two buffers, so that each needs one barrier.
  int buffer = 0;

  struct Prefix {
    u32 before, total;
  };

  KS_INLINE int rank() const { return 0; }

  // Sums the value of each warp's last lane: over the earlier warps, and over all.
  KS_INLINE Prefix sum_warps(u32 value) {
    u32* slots = reinterpret_cast<u32*>(smem().per_warp[buffer ^= 1]);
    if (warp::lane() == 31) slots[warp::index()] = value;
    __syncthreads();
    const u32 theirs = warp::lane() < WARPS ? slots[warp::lane()] : 0;
    return {warp::reduce_add(warp::lane() < warp::index() ? theirs : 0), warp::reduce_add(theirs)};
  }

  template <class T>
  KS_INLINE void extremes(T& least, T& most) {
    auto& slots = smem().per_warp[buffer ^= 1];
    const T inverse = warp::reduce_max(T(~least)), largest = warp::reduce_max(most);
    if (warp::lane() == 0) slots[0][warp::index()] = inverse, slots[1][warp::index()] = largest;
    __syncthreads();
    least = ~warp::reduce_max(T(slots[0][warp::lane() % WARPS]));
    most = warp::reduce_max(T(slots[1][warp::lane() % WARPS]));
  }

  KS_INLINE Extent extent(Extent mine) {
    u32 low = sortable(mine.low), high = sortable(mine.high);
    extremes(low, high);
    return {from_sortable(low), from_sortable(high)};
  }

  // Reads and clears the histogram. With `mark`, also leaves that rank's bin in `marked_bin`.
  KS_INLINE Boundary locate(u32 rank, u32 mark = 0) {
    SharedStorage& s = smem();
    __syncthreads();
    const uint4 counts = s.histogram[threadIdx.x];
    s.histogram[threadIdx.x] = {0, 0, 0, 0};
    const u32 mine = first_of_four(counts, 4), running = warp::inclusive_scan(mine);
    const Prefix warps = sum_warps(running);
    const u32 before = warps.before + running - mine;
    if (rank - before - 1 < mine) {
      const int i = bin_of_four(counts, rank - before);
      s.boundary.bin = 4 * threadIdx.x + i;
      s.boundary.above = before + first_of_four(counts, i);
      s.boundary.members = pick(i, counts.x, counts.y, counts.z, counts.w);
      s.finalist_count = 0;
    }
    if (mark && mark - before - 1 < mine) s.marked_bin = 4 * threadIdx.x + bin_of_four(counts, mark - before);
    __syncthreads();
    return {s.boundary.bin, s.boundary.above, s.boundary.members, warps.total, 0, 0};
  }

  KS_INLINE void add_finalist(Key key, const Boundary&) {
    smem().finalists[atomicInc(&smem().finalist_count, ~0u)] = key;
  }

  KS_INLINE Cutoff find_kth(int count, int rank) {
    __syncthreads();
    return rank_finalists(count, rank);
  }

  KS_INLINE Places place(u32 mask) {
    u32 counts = mask - (mask >> 1 & 0x05050505u);
    counts = (counts & 0x03030303u) + (counts >> 2 & 0x03030303u);
    const u32 running = warp::inclusive_scan(counts), totals = warp::shfl(running, 31);
    const Prefix warps = sum_warps(__dp4a(running, 0x01010101u, 0u));
    return {mask, running - counts, totals, warps.before, warps.total};
  }
};

// CTAs push their counts into each other's shared memory and wait on an mbarrier, which costs far less
// than a cluster barrier. Two inboxes suffice: a CTA can be at most one exchange ahead of another,
// since each exchange needs a message from everyone. No CTA exits with a message still due to it.
struct Cluster {
  static constexpr int SIZE = CLUSTER;
  static constexpr int BINS = CLUSTER_BINS;

  Cta& cta;
  int exchanges = 0, decisions = 0;

  KS_INLINE int rank() const { return blockIdx.x % CLUSTER; }

  static KS_INLINE void init_mbarriers() {
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&smem().inbox_barriers[0]);
      ptx::mbarrier_init(&smem().inbox_barriers[1]);
      ptx::mbarrier_init(&smem().finalist_barrier);
      ptx::fence_mbarrier_init();
    }
    ptx::cluster_arrive();
  }

  // Sends a word from each lane to every CTA, and has warp 0 `read` the [CLUSTER][32] words that arrive.
  template <class Write, class Read>
  KS_INLINE void exchange(Write write, Read read) {
    constexpr int SENDERS = CLUSTER < 4 ? CLUSTER : 4;  // warps, one on each scheduler
    if (exchanges == 0) ptx::cluster_wait();            // from here on, every CTA's mbarriers exist
    __syncthreads();
    if (warp::index() < SENDERS) {
      u64* inbox = smem().inbox + (exchanges & 1) * CLUSTER * 32;
      ptx::Mbarrier* barrier = &smem().inbox_barriers[exchanges & 1];
      if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(barrier, CLUSTER * 32 * sizeof(u64));
      const u64 word = write();
#pragma unroll
      for (int to = 0; to < CLUSTER; to += SENDERS)
        ptx::dsmem_store_async(to + warp::index(), inbox + rank() * 32 + warp::lane(), word, barrier);
      if (warp::index() == 0) {
        ptx::mbarrier_wait_for_cluster(barrier, exchanges >> 1 & 1);
        read(inbox);
      }
    }
    ++exchanges;
    __syncthreads();
  }

  KS_INLINE void extremes(Key& least, Key& most) {
    cta.extremes(least, most);
    exchange([&] { return warp::lane() == 0 ? least : most; },
             [&](const u64* inbox) {
               const u64* from = inbox + warp::lane() % CLUSTER * 32;
               least = from[0], most = from[1];
             });
    cta.extremes(least, most);  // warp 0 now holds every CTA's pair
  }

  // Each CTA sends the running totals of its bins, four to a lane.
  KS_INLINE Boundary locate(u32 wanted) {
    SharedStorage& s = smem();
    const auto write = [&] {
      const uint4 counts = s.histogram[warp::lane()];
      const u32 w = warp::inclusive_scan(first_of_four(counts, 4)), z = w - counts.w, y = z - counts.z,
                x = y - counts.y;
      return u64(min(z, SATURATED) | min(w, SATURATED) << 16) << 32 | (min(x, SATURATED) | min(y, SATURATED) << 16);
    };
    const auto read = [&](const u64* inbox) {
      const u64* mine = inbox + warp::lane();
      u32 sums[4] = {0, 0, 0, 0};
#pragma unroll
      for (int group = 0; group < CLUSTER; group += 8) {
        u32 low = 0, high = 0;
#pragma unroll
        for (int from = group; from < min(group + 8, CLUSTER); ++from)
          low += u32(mine[32 * from]), high += mine[32 * from] >> 32;
        sums[0] += low & 0xffff, sums[1] += low >> 16, sums[2] += high & 0xffff, sums[3] += high >> 16;
      }
      const u32 short_of = (sums[0] < wanted) + (sums[1] < wanted) + (sums[2] < wanted) + (sums[3] < wanted);
      const u32 bin = min(warp::reduce_add(short_of), BINS - 1u);

      // Now a lane speaks for a CTA. Sums go in the low half, and the earlier CTAs' in the high half.
      const u16* totals = reinterpret_cast<const u16*>(inbox) + warp::lane() % CLUSTER * BINS;
      const u32 halves = warp::lane() < rank() ? 0x10001 : warp::lane() < CLUSTER;
      const u32 before = bin ? totals[bin - 1] : 0, last = totals[BINS - 1];
      const u32 above = warp::reduce_add(before * halves),
                members = warp::reduce_add(min(totals[bin] - before, FINALISTS + 1u) * halves);
      const u32 total = max(warp::reduce_max(last), min(warp::shfl(sums[3], 31), SATURATED - 1));
      if (warp::lane() == 0) {
        s.boundary = {bin, above & 0xffff, members & 0xffff, total, above >> 16, members >> 16};
        s.finalist_count = 0;
      }
    };
    exchange(write, read);
    if (warp::index() == 0) s.histogram[warp::lane()] = {0, 0, 0, 0};  // a barrier precedes the next `histogram_add`
    return s.boundary;
  }

  KS_INLINE void add_finalist(Key key, const Boundary& at) {
    Key* slot = smem().finalists + at.members_earlier + atomicInc(&smem().finalist_count, ~0u);
#pragma unroll
    for (int to = 0; to < CLUSTER; ++to) ptx::dsmem_store_async(to, slot, key, &smem().finalist_barrier);
  }

  KS_INLINE Cutoff find_kth(int count, int wanted) {
    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(&smem().finalist_barrier, count * sizeof(Key));
    ptx::mbarrier_wait_for_cluster(&smem().finalist_barrier, decisions++ & 1);
    return rank_finalists(count, wanted);
  }
};

// Deals the rows that are `wanted` out among persistent clusters, and calls `take(row)` for this one's.
template <class Wanted, class Take>
KS_INLINE void schedule_rows(const Params& p, Wanted wanted, Take take) {
  u32 seen = 0;
#pragma unroll 1
  for (int first = 0; first < p.rows; first += 32) {
    const int mine = first + warp::lane();
#pragma unroll 1
    for (u32 left = warp::ballot(mine < p.rows && wanted(mine)); left; left &= left - 1) {
      if (seen++ % (gridDim.x / CLUSTER) == blockIdx.x / CLUSTER) take(first + __ffs(left) - 1);
    }
  }
}
