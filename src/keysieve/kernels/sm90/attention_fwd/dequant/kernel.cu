// Dequantises the FP8 latents that a call lists into a bf16 workspace, and rewrites the lists to point there:
//   workspace[rank of slot among the listed runs] = bf16(code · scale)
// It is launched three times: to clear a bitmap, to mark the listed runs of slots in it, and to copy those in order.
#include "kernels/sm90/attention_fwd/fp8_key.cuh"
#include "kernels/sm90/attention_fwd/config.cuh"

enum Step { CLEAR, MARK, COPY };

constexpr int CTA_THREADS = KS_CTA_THREADS, WARPS = CTA_THREADS / 32;
constexpr u32 RUN = KS_RUN;
constexpr int AT_ONCE = 8;  // of a list's entries, in each lane

KS_HOST_STRUCT(DequantParams, DEQUANT);

// For 32 runs: which of them are listed, and how many listed runs come before.
struct alignas(8) Marks {
  u32 bits, before;
};

struct Table {
  u32 per_warp[WARPS];
  Marks marks[KS_MOST_WORDS];
};

static_assert(sizeof(Table) == KS_TABLE_BYTES, "the plan has another shared memory layout");

KS_INLINE Table& table() { return ptx::shared_memory<Table>(); }
KS_INLINE u32 warp_in_grid() { return warp::index() * gridDim.x + blockIdx.x; }

// Calls `visit(row, column, slot)` for the lists end to end. The second cache's slots follow the first's, and padding
// is -1.
template <class Visit>
KS_INLINE void each_entry(const DequantParams& s, Visit visit) {
  const u32 pieces = (u32(s.width) + 32 * AT_ONCE - 1) / (32 * AT_ONCE);
  WorkTile work(s.attention);
#pragma unroll 1
  for (u32 piece = warp_in_grid(); piece < s.attention.rows * pieces; piece += gridDim.x * WARPS) {
    work.row = piece / pieces;
    const KeyFinder finder(s.attention, work);
    const u32 first = piece % pieces * 32 * AT_ONCE + warp::lane();
    Integer slots[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) slots[n] = finder.listed(first + 32 * n);
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const u32 column = first + 32 * n;
      const bool extra = finder.in_extra(column), live = is_below(slots[n], extra ? finder.limit(1) : finder.limit(0));
      if (column < u32(s.width)) visit(work.row, column, live ? int(slots[n] + extra * finder.limit(0)) : -1);
    }
  }
}

KS_INLINE void mark(const DequantParams& s) {
  u32* bits = &table().marks[0].bits;
  for (int word = threadIdx.x; word < s.words; word += CTA_THREADS) bits[word] = 0;
  __syncthreads();
  each_entry(s, [&](int, u32, int slot) {
    const u32 run = u32(slot) / RUN, bit = 1u << run % 32;
    if (slot >= 0 && !(bits[run / 32] & bit)) atomicOr(bits + run / 32, bit);
  });
  __syncthreads();
  for (int word = threadIdx.x; word < s.words; word += CTA_THREADS) {
    if (bits[word]) atomicOr(s.marks + word, bits[word]);
  }
}

// Fills the table, and returns the marked runs.
KS_INLINE u32 count_marks(const DequantParams& s) {
  Table& t = table();
  const int each = (s.words + CTA_THREADS - 1) / CTA_THREADS, begin = threadIdx.x * each,
            end = min(begin + each, int(s.words));
  u32 mine = 0;
  for (int word = begin; word < end; ++word) t.marks[word].bits = s.marks[word], mine += __popc(t.marks[word].bits);
  const u32 running = warp::inclusive_scan(mine);
  if (warp::lane() == 31) t.per_warp[warp::index()] = running;
  __syncthreads();
  const u32 theirs = warp::lane() < WARPS ? t.per_warp[warp::lane()] : 0;
  u32 before = warp::reduce_add(warp::lane() < warp::index() ? theirs : 0) + running - mine;
  for (int word = begin; word < end; ++word) t.marks[word].before = before, before += __popc(t.marks[word].bits);
  __syncthreads();
  return warp::reduce_add(theirs);
}

KS_INLINE int place_of(u32 slot) {
  const Marks marks = table().marks[slot / RUN / 32];
  return (marks.before + __popc(marks.bits & ((1u << slot / RUN % 32) - 1))) * RUN + slot % RUN;
}

KS_INLINE u32 slot_at(const DequantParams& s, u32 place) {
  const int word = Batch::last_where(0, s.words - 1, [&](int w) { return table().marks[w].before <= place / RUN; });
  const Marks marks = table().marks[word];
  const int bit = Batch::last_where(
      0, 31, [&](int b) { return marks.before + __popc(marks.bits & ((1u << b) - 1)) <= place / RUN; });
  return (32 * word + bit) * RUN + place % RUN;
}

// Eight lanes take a key.
KS_INLINE void copy_keys(const DequantParams& s, u32 keys) {
  const WorkTile work(s.attention);
  const KeyFinder finder(s.attention, work);
  const int chunk = warp::lane() % 8;
#pragma unroll 1
  for (u32 place = 4 * warp_in_grid() + warp::lane() / 8; place < keys; place += 4 * gridDim.x * WARPS) {
    const u32 slot = slot_at(s, place), first_slots = finder.limit(0);
    const Key key =
        slot < first_slots ? finder.at_slot<0>(slot) : finder.at_slot<KeyFinder::LISTS - 1>(slot - first_slots);
    uint4* to = s.keys_out + i64(place) * 8 * KEY_ATOMS;
    Fp8Key(key, chunk).each_chunk(chunk, [&](int atom, int within, uint4 values) { to[8 * atom + within] = values; });
  }
}

extern "C" __global__ void __launch_bounds__(CTA_THREADS, 1) keysieve_dequant(const __grid_constant__ DequantParams s) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (s.step == CLEAR) {
    for (int word = threadIdx.x; word < s.words; word += CTA_THREADS) s.marks[word] = 0;
  } else if (s.step == MARK) {
    mark(s);
  } else {
    const u32 keys = count_marks(s) * RUN;
    const bool fits = keys > 0 && keys <= u32(s.room);
    if (blockIdx.x == 0 && threadIdx.x == 0) *s.attention.dequantized = fits;
    if (!fits) return;
    copy_keys(s, keys);
    each_entry(
        s, [&](int row, u32 column, int slot) { s.relisted.row_ptr(row)[column] = slot < 0 ? -1 : place_of(slot); });
  }
}
