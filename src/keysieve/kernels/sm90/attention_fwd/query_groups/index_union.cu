// The union of the lists of a query group (neighbouring rows), in order of first appearance, and for each row a mask:
//   unions[g] = ⋃ list[r] over the rows r of g    masks[g, r, j] = whether r lists unions[g, j]
// All warps insert one row at a time into a hash table. Where a slot lands is a race that no output depends on.
#include "kernels/sm90/attention_fwd/query_groups/status.cuh"
#include "kernels/include/params.cuh"
#include "kernels/include/wgmma.cuh"

using Integer = KS_INTEGER;
constexpr int Q_GROUP = KS_Q_GROUP, THREADS = KS_THREADS, WARPS = THREADS / 32;
constexpr int PER_THREAD = KS_PER_THREAD, RUN = THREADS * PER_THREAD;  // entries of one row that are inserted at once
constexpr int MASKS = KS_MASKS;                                        // of a tile, each for an equal share of its rows
constexpr int TRIAL_ROWS = Q_GROUP > 8 ? 4 : 2;                        // after which independent rows are given up on
constexpr u32 ROOM = KS_ROOM, CELLS = KS_CELLS;
static_assert(3 * CELLS >= 4 * ROOM && ROOM % KEYS == 0, "a probe must soon find an empty cell");

using Cell = KS_CELL;  // a slot, above a bit for each row that lists it; or 0
constexpr u32 CELL_VECTORS = CELLS * sizeof(Cell) / sizeof(uint4);

KS_HOST_STRUCT(Params, UNION);

struct SharedStorage {
  alignas(16) Cell cells[CELLS];
  u16 order[ROOM];  // the cells of the union's entries
  uint2 counts[WARPS];
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE SharedStorage& smem() { return ptx::shared_memory<SharedStorage>(); }

// A thread's entries of one run of a row.
struct Entries {
  Integer slots[PER_THREAD];

  KS_INLINE Entries(const Params& p, int member, int start) {
    const int row = blockIdx.x * Q_GROUP + member;
    const Integer length = member == Q_GROUP ? 0 : p.lengths.data ? p.lengths(row) : Integer(p.k);
#pragma unroll
    for (int n = 0; n < PER_THREAD; ++n) {
      const int column = start + n * THREADS + threadIdx.x;
      slots[n] = column < p.k && column < length ? p.list(row, column) : -1;
    }
  }
};

// The cells in which a slot may lie, in turn. A second hash gives the step, so that no long runs of full cells form.
struct Probe {
  u32 cell, step;

  Probe() = default;
  KS_INLINE Probe(u32 slot) : cell(__umulhi(slot * GOLDEN_RATIO, CELLS)), step(slot * GOLDEN_RATIO >> 5 | 1) {}
  KS_INLINE void advance() { cell = (cell + step) % CELLS; }
};

// One run's way into the table. Atomics on shared memory are slow, so only the few entries that collide take one.
struct Insertion {
  Cell marked[PER_THREAD];  // as a cell holds them; 0 for padding
  Probe probes[PER_THREAD];
  Cell held[PER_THREAD];

  // Finds each slot's cell, or the first empty one, while the table does not change.
  KS_INLINE Insertion(const Params& p, const Entries& entries, int member) {
#pragma unroll
    for (int n = 0; n < PER_THREAD; ++n) {
      const u32 slot = entries.slots[n];
      marked[n] = is_below(entries.slots[n], p.slots) ? Cell(slot) << Q_GROUP | 1u << member : 0, probes[n] = slot;
      held[n] = marked[n] ? smem().cells[probes[n].cell] : 0;
    }
#pragma unroll 1
    for (bool moved = true; moved;) {
      moved = false;
#pragma unroll
      for (int n = 0; n < PER_THREAD; ++n) {
        if (is_anothers(held[n], n)) probes[n].advance(), held[n] = smem().cells[probes[n].cell], moved = true;
      }
    }
  }

  KS_INLINE bool is_anothers(Cell cell, int n) const { return cell && (cell ^ marked[n]) >> Q_GROUP; }
  KS_INLINE bool is_new(int n) const { return marked[n] && !held[n]; }

  // Of the new slots that chose one cell, any may stay there.
  KS_INLINE void store() const {
#pragma unroll
    for (int n = 0; n < PER_THREAD; ++n) {
      if (marked[n]) smem().cells[probes[n].cell] = held[n] | marked[n];
    }
  }

  // The others go on to the next empty cell.
  KS_INLINE u32 settle(int n) {
    for (Cell found = smem().cells[probes[n].cell]; is_anothers(found, n);)
      probes[n].advance(), found = atomicCAS(smem().cells + probes[n].cell, Cell(0), marked[n]);
    return probes[n].cell;
  }
};

struct Union {
  u32 size = 0, listed = 0;

  // The CTA's sums of two counts, and in `before` that of the first over the earlier warps.
  static KS_INLINE uint2 sum(u32 first, u32 second, u32& before) {
    const uint2 ours = {warp::reduce_add(first), warp::reduce_add(second)};
    if (warp::lane() == 0) smem().counts[warp::index()] = ours;
    __syncthreads();
    const uint2 theirs = warp::lane() < WARPS ? smem().counts[warp::lane()] : uint2{};
    before = warp::reduce_add(warp::lane() < warp::index() ? theirs.x : 0);
    return {warp::reduce_add(theirs.x), warp::reduce_add(theirs.y)};
  }

  // Returns false if the run does not fit. With `wary`, also if the rows so far have next to nothing in common.
  KS_INLINE bool add(const Params& p, const Entries& entries, int member, bool wary) {
    Insertion insertion(p, entries, member);
    u32 fresh = 0, live = 0, place;
#pragma unroll
    for (int n = 0; n < PER_THREAD; ++n) {
      const bool too_large = insertion.marked[n] && Cell(u32(entries.slots[n])) >> (8 * sizeof(Cell) - Q_GROUP);
      fresh += too_large ? ROOM + 1 : insertion.is_new(n), live += insertion.marked[n] != 0;
    }
    const uint2 all = sum(fresh, live, place);
    place += size + warp::inclusive_scan(fresh) - fresh, size += all.x, listed += all.y;
    if (size > ROOM || (wary && 8 * size > 7 * listed)) return false;
    insertion.store();
    __syncthreads();
#pragma unroll
    for (int n = 0; n < PER_THREAD; ++n) {
      if (insertion.is_new(n)) smem().order[place++] = insertion.settle(n);
    }
    __syncthreads();
    return true;
  }

  // A mask cannot say that a row lists a slot twice. The table then has fewer bits than the lists have entries.
  KS_INLINE bool has_repeats() const {
    constexpr u32 MEMBERS = (1u << Q_GROUP) - 1;
    u32 bits = 0, unused;
#pragma unroll
    for (u32 at = 0; at < CELL_VECTORS; at += THREADS) {
      const uint4 v = reinterpret_cast<const uint4*>(smem().cells)[at + threadIdx.x];
      const u32 low_bytes = __byte_perm(__byte_perm(v.x, v.y, 0x40), __byte_perm(v.z, v.w, 0x40), 0x5410);
      bits += __popc(Q_GROUP == 16 ? __byte_perm(v.x, v.z, 0x5410) : low_bytes & MEMBERS * 0x01010101);
    }
    return sum(bits, 0, unused).x != listed;
  }

  KS_INLINE bool build(const Params& p) {
    Entries next(p, 0, 0);
#pragma unroll 1
    for (int member = 0, start = 0; member < Q_GROUP;) {
      const Entries entries = next;
      const int owner = member;
      if ((start += RUN) >= p.k) start = 0, ++member;
      next = Entries(p, member, start);
      if (!add(p, entries, owner, member == TRIAL_ROWS && start == 0)) return false;
    }
    return !has_repeats();
  }

  KS_INLINE void write(const Params& p, u32 tiles) const {
#pragma unroll 2
    for (u32 place = threadIdx.x; place < tiles * KEYS; place += THREADS) {
      const Cell entry = place < size ? smem().cells[smem().order[place]] : 0;
      p.unions.row_ptr(blockIdx.x)[place] = entry ? int(entry >> Q_GROUP) : -1;
      u32 mask = 0;
#pragma unroll
      for (int member = 0; member < Q_GROUP; ++member) {
        const u32 votes = warp::ballot(entry >> member & 1);
        if (warp::lane() * Q_GROUP / MASKS == member) mask = votes;
      }
      if (warp::lane() < MASKS)
        p.masks.row_ptr(blockIdx.x)[(place / KEYS * MASKS + warp::lane()) * 2 + place / 32 % 2] = mask;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, KS_CTAS_PER_SM)
    keysieve_index_union(const __grid_constant__ Params p) {
#pragma unroll
  for (u32 at = 0; at < CELL_VECTORS; at += THREADS) reinterpret_cast<uint4*>(smem().cells)[at + threadIdx.x] = {};
  __syncthreads();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Union all;
  const bool whole = (blockIdx.x + 1) * Q_GROUP <= u32(p.rows) && all.build(p);
  const u32 worth = all.listed * KS_WORTH_PERCENT / 100;
  const u32 tiles = whole && all.size <= worth ? (all.size + KEYS - 1) / KEYS : 0;
  if (threadIdx.x == 0)
    p.statuses[blockIdx.x] = {int(tiles * KEYS), all.listed, !KS_LATENT && tiles ? GroupStatus::DONE : 0};
  all.write(p, tiles);
}
