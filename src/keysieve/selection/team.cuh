// The two teams that can work on a row: one block, or a cluster of blocks with a segment each.
// Both offer the same steps, so the selection is written once. Every thread of a team must take each step.
#pragma once
#include "row.cuh"

constexpr int CLUSTER_BINS = 128;  // 256 bytes from each block to each block; more would cost more than they save
constexpr u32 SATURATED = 0xffff;  // counts travel between blocks in 16 bits

// The histogram bin that holds the wanted rank.
struct alignas(16) Boundary {
  u32 bin;
  u32 above;            // entries in better bins
  u32 members;          // entries in this bin
  u32 total;            // entries in all bins; if it is under the rank, nothing else here is valid
  u32 above_earlier;    // how many of `above` belong to earlier blocks of the cluster
  u32 members_earlier;  // likewise for `members`
};

// The last entry selected, and how many selected entries belong to earlier blocks.
struct Verdict {
  Cut cut;
  int earlier;
};

struct alignas(8) Entry {
  float score;
  int position;
};

// plan.py computes the size of this layout; kernel.cu asserts that the two agree.
struct Shared {
  uint4 histogram[THREADS];  // zero between uses
  Key finalists[FINALISTS];
  u64 per_warp[2][2][32];
  u64 inbox[CLUSTER > 1 ? 2 * CLUSTER * 32 : 2];
  u32 hinted[THREADS / 2];  // a bit for each sampled score that the hint names too
  Entry list[LIST + 2];
  Boundary boundary;
  ptx::Mailbox inbox_mail[2], finalist_mail;
  Verdict verdict;
  u32 nominated, marked_bin;
  u32 unused;

  // The winners' positions, in order: k entries behind the fixed part.
  KS_INLINE int* winners() { return reinterpret_cast<int*>(this + 1); }
};

KS_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }

KS_INLINE void tally(int bin, u32 weight = 1) { atomicAdd(reinterpret_cast<u32*>(shared().histogram) + bin, weight); }

// Which of four consecutive bins holds the entry of rank `rank`, counted from 1 within them.
KS_INLINE int bin_of_four(uint4 counts, u32 rank) {
  return (rank > counts.x) + (rank > counts.x + counts.y) + (rank > counts.x + counts.y + counts.z);
}

KS_INLINE u32 one_of_four(uint4 counts, int i) { return i == 0 ? counts.x : i == 1 ? counts.y : i == 2 ? counts.z : counts.w; }

KS_INLINE u32 first_of_four(uint4 counts, int n) {
  return (n > 0 ? counts.x : 0) + (n > 1 ? counts.y : 0) + (n > 2 ? counts.z : 0) + (n > 3 ? counts.w : 0);
}

// Finds the finalist of rank `rank`, and counts those up to it that lie before position `begin`.
KS_INLINE Verdict rank_finalists(int count, int rank, int begin) {
  Shared& s = shared();
#pragma unroll 1
  for (int i = warp::index(); i < count; i += WARPS) {
    const Key key = s.finalists[i];
    u32 counts = 0;  // at least as good in the low half; of those, earlier in the high half
#pragma unroll 1
    for (int other = warp::lane(); other < count; other += 32) {
      const Key rival = s.finalists[other];
      if (rival >= key) counts += position_of(rival) < begin ? 0x10001 : 1;
    }
    counts = warp::sum(counts);
    if (int(counts & 0xffff) == rank && warp::lane() == 0) s.verdict = {Cut::at(key), int(counts >> 16)};
  }
  __syncthreads();
  return s.verdict;
}

struct Block {
  static constexpr int SIZE = 1;
  static constexpr int BINS = 4 * THREADS;

  // Successive reductions alternate between two buffers, so that each needs one barrier.
  int turn = 0;

  struct Prefix {
    u32 before, total;
  };

  KS_INLINE int rank() const { return 0; }

  // Sums one value for each warp: over the earlier warps, and over all.
  KS_INLINE Prefix sum_warps(u32 value) {
    u32* slots = reinterpret_cast<u32*>(shared().per_warp[turn ^= 1]);
    if (warp::lane() == 31) slots[warp::index()] = value;
    __syncthreads();
    const u32 theirs = warp::lane() < WARPS ? slots[warp::lane()] : 0;
    return {warp::sum(warp::lane() < warp::index() ? theirs : 0), warp::sum(theirs)};
  }

  template <class T>
  KS_INLINE void extremes(T& least, T& most) {
    auto& slots = shared().per_warp[turn ^= 1];
    const T inverse = warp::largest(T(~least)), largest = warp::largest(most);
    if (warp::lane() == 0) slots[0][warp::index()] = inverse, slots[1][warp::index()] = largest;
    __syncthreads();
    least = ~warp::largest(T(slots[0][warp::lane() % WARPS]));
    most = warp::largest(T(slots[1][warp::lane() % WARPS]));
  }

  KS_INLINE Extent extent(Extent mine) {
    u32 low = sortable(mine.low), high = sortable(mine.high);
    extremes(low, high);
    return {from_sortable(low), from_sortable(high)};
  }

  // Reads and clears the histogram. With `mark`, also leaves that rank's bin in `marked_bin`.
  KS_INLINE Boundary locate(u32 rank, u32 mark = 0) {
    Shared& s = shared();
    __syncthreads();
    const uint4 counts = s.histogram[threadIdx.x];
    s.histogram[threadIdx.x] = {0, 0, 0, 0};
    const u32 mine = first_of_four(counts, 4), running = warp::running_sum(mine);
    const Prefix warps = sum_warps(running);
    const u32 before = warps.before + running - mine;
    if (rank - before - 1 < mine) {
      const int i = bin_of_four(counts, rank - before);
      s.boundary.bin = 4 * threadIdx.x + i;
      s.boundary.above = before + first_of_four(counts, i);
      s.boundary.members = one_of_four(counts, i);
      s.nominated = 0;
    }
    if (mark && mark - before - 1 < mine) s.marked_bin = 4 * threadIdx.x + bin_of_four(counts, mark - before);
    __syncthreads();
    return {s.boundary.bin, s.boundary.above, s.boundary.members, warps.total, 0, 0};
  }

  KS_INLINE void nominate(Key key, const Boundary&) { shared().finalists[atomicAdd(&shared().nominated, 1u)] = key; }

  KS_INLINE Verdict decide(int count, int rank, int) {
    __syncthreads();
    return rank_finalists(count, rank, 0);
  }

  // Calls `place(index, j, i)` for each bit 8 j + i of a tile's mask, with indices that count from
  // `base` in position order. Places nothing if they would pass `room`. Returns the number of bits.
  template <class Place>
  KS_INLINE int compact(u32 mask, int base, int room, Place place) {
    u32 counts = mask - (mask >> 1 & 0x05050505u);
    counts = (counts & 0x03030303u) + (counts >> 2 & 0x03030303u);  // a byte for each vector
    const u32 running = warp::running_sum(counts), totals = warp::from_lane(running, 31);
    const Prefix warps = sum_warps(__dp4a(totals, 0x01010101u, 0u));
    if (base + int(warps.total) <= room) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const u32 earlier_vectors = __dp4a(totals, 0x01010101u & ((1u << 8 * j) - 1), base + warps.before);
        u32 index = __dp4a(running - counts, 1u << 8 * j, earlier_vectors);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (mask >> (8 * j + i) & 1) place(index++, j, i);
        }
      }
    }
    return warps.total;
  }
};

// Blocks push their counts into each other's shared memory and wait on a mailbox, which costs far less
// than a cluster barrier. Two inboxes suffice: a block can be at most one exchange ahead of another,
// since each exchange needs a message from everyone. No block exits with a message still due to it.
struct Cluster {
  static constexpr int SIZE = CLUSTER;
  static constexpr int BINS = CLUSTER_BINS;

  Block& block;
  int exchanges = 0, decisions = 0;

  KS_INLINE int rank() const { return blockIdx.x % CLUSTER; }

  static KS_INLINE void open_mailboxes() {
    if (threadIdx.x == 0) {
      ptx::mailbox_init(&shared().inbox_mail[0]);
      ptx::mailbox_init(&shared().inbox_mail[1]);
      ptx::mailbox_init(&shared().finalist_mail);
      ptx::publish_mailboxes();
    }
    ptx::cluster_arrive();
  }

  // Warp 0 sends a word from each lane to every block, and runs `read` on the [CLUSTER][32] words that it gets.
  template <class Write, class Read>
  KS_INLINE void exchange(Write write, Read read) {
    if (exchanges == 0) ptx::cluster_wait();  // from here on, every block's mailboxes exist
    __syncthreads();
    if (warp::index() == 0) {
      u64* inbox = shared().inbox + (exchanges & 1) * CLUSTER * 32;
      ptx::Mailbox* mail = &shared().inbox_mail[exchanges & 1];
      const u64 word = write();
      if (warp::lane() == 0) ptx::mailbox_expect(mail, CLUSTER * 32 * sizeof(u64));
#pragma unroll
      for (int to = 0; to < CLUSTER; ++to) ptx::send(to, inbox + rank() * 32 + warp::lane(), word, mail);
      ptx::mailbox_wait(mail, exchanges >> 1 & 1);
      read(inbox);
    }
    ++exchanges;
    __syncthreads();
  }

  KS_INLINE void extremes(Key& least, Key& most) {
    block.extremes(least, most);
    exchange([&] { return warp::lane() == 0 ? least : most; },
             [&](const u64* inbox) {
               const u64* from = inbox + warp::lane() % CLUSTER * 32;
               least = from[0], most = from[1];
             });
    block.extremes(least, most);  // warp 0 now holds every block's pair
  }

  KS_INLINE Boundary locate(u32 wanted) {
    Shared& s = shared();
    const auto write = [&] {
      const uint4 c = s.histogram[warp::lane()];
      s.histogram[warp::lane()] = {0, 0, 0, 0};
      return u64(min(c.z, SATURATED) | min(c.w, SATURATED) << 16) << 32 | (min(c.x, SATURATED) | min(c.y, SATURATED) << 16);
    };
    const auto read = [&](const u64* inbox) {
      uint4 counts = {0, 0, 0, 0}, earlier = counts;
#pragma unroll
      for (int from = 0; from < CLUSTER; ++from) {
        if (from == rank()) earlier = counts;
        const u64 word = inbox[from * 32 + warp::lane()];
        counts.x += u32(word) & 0xffff, counts.y += u32(word) >> 16;
        counts.z += u32(word >> 32) & 0xffff, counts.w += u32(word >> 48);
      }
      const u32 mine = first_of_four(counts, 4), running = warp::running_sum(mine), before = running - mine;
      const u32 all_earlier = first_of_four(earlier, 4), before_earlier = warp::running_sum(all_earlier) - all_earlier;
      if (wanted - before - 1 < mine) {
        const int i = bin_of_four(counts, wanted - before);
        s.boundary.bin = 4 * warp::lane() + i;
        s.boundary.above = before + first_of_four(counts, i);
        s.boundary.members = one_of_four(counts, i);
        s.boundary.above_earlier = before_earlier + first_of_four(earlier, i);
        s.boundary.members_earlier = one_of_four(earlier, i);
      }
      if (warp::lane() == 31) s.boundary.total = running, s.nominated = 0;
    };
    exchange(write, read);
    return s.boundary;
  }

  KS_INLINE void nominate(Key key, const Boundary& at) {
    Key* slot = shared().finalists + at.members_earlier + atomicAdd(&shared().nominated, 1u);
#pragma unroll
    for (int to = 0; to < CLUSTER; ++to) ptx::send(to, slot, key, &shared().finalist_mail);
  }

  KS_INLINE Verdict decide(int count, int wanted, int begin) {
    if (threadIdx.x == 0) ptx::mailbox_expect(&shared().finalist_mail, count * sizeof(Key));
    ptx::mailbox_wait(&shared().finalist_mail, decisions++ & 1);
    return rank_finalists(count, wanted, begin);
  }
};
