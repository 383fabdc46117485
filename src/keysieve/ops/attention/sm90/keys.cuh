// Finding a row's keys: by lists of slots, by a list of blocks, or as the last of those that it sees.
//
// A row's tiles are dealt to its splits in turn. So a block can start on its first tile before it knows how many the
// row has, and trailing padding spares all splits alike.
#pragma once
#include "ops/attention/sm90/config.cuh"

// Where a key lies in `Source::keys` and in `Source::second`. A key that must not be read has a null `first`.
struct Key {
  const char *first, *second;
};

struct KeyFinder {
  static constexpr int LISTS = EXTRA_PAGE_SIZE ? 2 : 1;

  const Params& p;
  const Unit& unit;
  int request = 0, seen = 0;
  Integer lengths[LISTS];

  KS_INLINE KeyFinder(const Params& p_, const Unit& unit_) : p(p_), unit(unit_) {
    if constexpr (REACH != Reach::slots) {
      request = p.batch.request_of(unit.row);
      seen = p.batch.keys_seen(unit.row, request);
    }
#pragma unroll
    for (int list = 0; list < LISTS; ++list) {
      const Source& source = p.sources[list];
      lengths[list] = FLASH_MLA && source.lengths.data ? source.lengths(unit.row) : Integer(source.k);
    }
  }

  // Key `index` of this block's tile `tile`, which may be past its last.
  KS_INLINE Key find(int tile, int index) const {
    const u32 start = (tile * p.splits + unit.split) * KEYS, n = start + index;
    if constexpr (REACH == Reach::slots) {
      if (LISTS == 1 || start < extra_start()) return at_slot<PAGE_SIZE>(0, n);
      return at_slot<LISTS == 1 ? 1 : EXTRA_PAGE_SIZE>(LISTS - 1, n - extra_start());
    } else {
      const Source& source = p.sources[0];
      u32 position = seen - min(seen, int(p.window)) + n;
      if constexpr (REACH == Reach::blocks) {
        const Integer block = entry(0, n / BLOCK_SIZE);
        position = is_below(block, limit(0)) ? u32(block) * BLOCK_SIZE + n % BLOCK_SIZE : ~0u;
      }
      if (position >= u32(seen)) return {};
      const Integer page = p.batch.table(request, position / PAGE_SIZE);
      return is_below(page, source.pages) ? key_at(source, page, position % PAGE_SIZE) : Key{};
    }
  }

  // Finds where the row's trailing padding starts. The math threads call it, before `count_tiles`.
  KS_INLINE void measure_lists() const {
    if constexpr (REACH == Reach::window) return;
    constexpr int AT_ONCE = REACH == Reach::slots ? 2048 / LISTS / MATH_THREADS : 1;
    const u32 longest = LISTS == 1 ? p.sources[0].k : max(p.sources[0].k, p.sources[1].k);
    u32 end = 0;
#pragma unroll 1
    for (u32 base = threadIdx.x; base < longest; base += AT_ONCE * MATH_THREADS) {
      const auto column = [&](int n) { return base + n % AT_ONCE * MATH_THREADS; };
      Integer entries[LISTS * AT_ONCE];  // all loads go out before the first is used
#pragma unroll
      for (int n = 0; n < LISTS * AT_ONCE; ++n) entries[n] = entry(n / AT_ONCE, column(n));
#pragma unroll
      for (int n = 0; n < LISTS * AT_ONCE; ++n) {
        if (is_below(entries[n], limit(n / AT_ONCE))) end = max(end, (n < AT_ONCE ? 0 : extra_start()) + column(n) + 1);
      }
    }
    end = warp::largest(end);
    if (warp::lane() == 0) shared().list_ends[warp::index()] = end;
  }

  // This block's tiles, of which there is at least one. Every thread of the block must call it once.
  KS_INLINE int count_tiles() const {
    u32 keys = min(seen, int(p.window));
    if constexpr (REACH != Reach::window) {
      ptx::named_barrier(COUNT_BARRIER, THREADS);
      keys = warp::largest(shared().list_ends[warp::lane() % (MATH_THREADS / 32)]) * BLOCK_SIZE;
    }
    return uniform(max(1u, ((keys + KEYS - 1) / KEYS + p.splits - 1 - unit.split) / p.splits));
  }

 private:
  KS_INLINE u32 extra_start() const { return (u32(p.sources[0].k) + KEYS - 1) / KEYS * KEYS; }

  // The entry's load does not wait for the length's.
  KS_INLINE Integer entry(int list, u32 column) const {
    const Source& source = p.sources[list];
    if (column >= u32(source.k)) return -1;
    if (REACH != Reach::slots) return source.list(unit.row, unit.kv_head, column);
    return source.list(unit.row, column) | -Integer(FLASH_MLA && Integer(column) >= lengths[list]);
  }

  // A list's entries from this on are padding.
  KS_INLINE u32 limit(int list) const {
    if (REACH == Reach::blocks) return (seen + BLOCK_SIZE - 1) / BLOCK_SIZE;
    return u32(p.sources[list].pages) * (list ? EXTRA_PAGE_SIZE : PAGE_SIZE);
  }

  template <u32 SIZE>
  KS_INLINE Key at_slot(int list, u32 column) const {
    const Source& source = p.sources[list];
    const Integer slot = entry(list, column);
    return is_below(slot, u32(source.pages) * SIZE) ? key_at(source, u32(slot) / SIZE, u32(slot) % SIZE) : Key{};
  }

  KS_INLINE Key key_at(const Source& source, int page, int token) const {
    const int head = KS_LATENT ? 0 : unit.kv_head * TOGETHER;
    return {source.keys.at(page, token, head), source.second.at(page, token, head)};
  }
};
