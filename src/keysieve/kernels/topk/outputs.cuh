// Writing a row's selection. Outputs that are not asked for are compiled out.
#pragma once
#include "kernels/topk/row.cuh"

struct Outputs {
  const Params& p;
  const Row& row;
  const PageId* table;
  const u32 shift = OFFSETS ? p.offsets.as(row.index, 0) : 0;

  // What is read for one selected position. Nothing waits for the reads until it is written.
  struct Record {
    int position;
    u32 page;
    PageId id;
    Bits score;
  };

  KS_INLINE Outputs(const Params& p_, const Row& row_)
      : p(p_), row(row_), table(WRITE_SLOTS ? ptx::pinned(p.table.row_ptr(row.request)) : nullptr) {}

  static KS_INLINE void note_selected() {
    if constexpr (RELEASE_WHEN_SELECTED) ptx::pdl_launch_dependents();
  }

  KS_INLINE Record look_up(int position, Bits score) const {
    const u32 page = __umulhi(u32(position) << (32 - KS_POSITION_BITS), u32(p.page_multiplier)) >> p.page_shift;
    return {position, page, WRITE_SLOTS ? table[page] : -1, score};
  }

  KS_INLINE Record look_up(int position) const { return look_up(position, WRITE_SCORES ? row.scores[position] : 0); }

  KS_INLINE void write_if(bool wanted, int index, Record record) const {
    const bool has_slots =
        sizeof(PageId) == 4 ? u32(record.id) <= u32(p.last_page) : u64(record.id) <= u64(p.last_page);
    const int slot = has_slots ? int((u32(record.id) - record.page) * p.page_size + record.position) : -1;
    const int position = record.position + (record.position < 0 ? 0 : shift);
    if constexpr (WRITE_POSITIONS) ptx::store_if(wanted, p.positions.row_ptr(row.index) + index, position);
    if constexpr (WRITE_SLOTS) ptx::store_if(wanted, p.slots.row_ptr(row.index) + index, slot);
    if (WRITE_SCORES && wanted) p.selected_scores.row_ptr(row.index)[index] = record.score;
  }

  // The CTA writes `count` entries from `offset`; `position_at(i)` gives the i-th.
  template <class Source>
  KS_INLINE void write_all(int offset, int count, Source position_at) const {
    constexpr int AT_ONCE = 4;  // all of a round's loads go out before its first store
#pragma unroll 1
    for (int base = threadIdx.x; base < count; base += AT_ONCE * THREADS) {
      Record records[AT_ONCE];
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) records[n] = look_up(position_at(min(base + n * THREADS, count - 1)));
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n)
        write_if(n == 0 || base + n * THREADS < count, offset + base + n * THREADS, records[n]);
    }
  }

  // A row of at most k entries selects them all.
  KS_INLINE void write_whole_row() const {
    write_all(0, row.length, [](int i) { return i; });
#pragma unroll 1
    for (int i = row.length + threadIdx.x; i < p.k; i += THREADS) write_if(true, i, {-1, 0, -1, MINUS_INFINITY_BITS});
  }
};
