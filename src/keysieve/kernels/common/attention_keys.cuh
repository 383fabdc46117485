// Finding a row's keys: by lists of slots, by a list of blocks, or as the last of those that it sees.
//
// A row's tiles go to its splits round-robin. So a CTA can start on its first tile before it knows how many the row
// has, and trailing padding spares all splits alike.
#pragma once
#include "kernels/common/attention.cuh"

// Where a key lies in `Source::keys` and in `Source::second`. A key that must not be read has a null `first`.
struct Key {
  const char *first, *second;
};

template <int KEYS>
struct KeysInTiles {
  static constexpr int LISTS = EXTRA_PAGE_SIZE ? 2 : 1;

  const Params& p;
  const WorkTile& work;
  int request = 0, seen = 0;
  Integer lengths[LISTS];

  KS_INLINE KeysInTiles(const Params& p_, const WorkTile& work_) : p(p_), work(work_) {
    if constexpr (REACH != Reach::slots) {
      request = p.batch.request_of(work.row);
      seen = p.batch.keys_seen(work.row, request);
    }
#pragma unroll
    for (int list = 0; list < LISTS; ++list) {
      const Source& source = p.sources[list];
      lengths[list] = FLASH_MLA && source.lengths.data ? source.lengths(work.row) : Integer(source.k);
    }
  }

  // Key `index` of this CTA's tile `tile`, which may be past its last.
  KS_INLINE Key find(int tile, int index) const {
    const u32 start = (tile * p.splits + work.split) * KEYS, n = start + index;
    if constexpr (REACH == Reach::slots) {
      if (!in_extra(start)) return at_slot<0>(entry(0, n));
      return at_slot<LISTS - 1>(entry(LISTS - 1, n - extra_start()));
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

  // The second list follows the first one's tiles.
  KS_INLINE u32 extra_start() const { return (u32(p.sources[0].k) + KEYS - 1) / KEYS * KEYS; }
  KS_INLINE bool in_extra(u32 n) const { return LISTS == 2 && n >= extra_start(); }

  // The entry's load does not wait for the length's.
  KS_INLINE Integer entry(int list, u32 column) const {
    const Source& source = p.sources[list];
    if (column >= u32(source.k)) return -1;
    if (TAIL_BACK >= 0 && column == 0) return (seen - TAIL_BACK) / int(BLOCK_SIZE);
    if (REACH != Reach::slots) return source.list(work.row, work.kv_head, column - (TAIL_BACK >= 0));
    return source.list(work.row, column) | -Integer(FLASH_MLA && Integer(column) >= lengths[list]);
  }

  // Entry `n` of the lists of slots, end to end. Nothing here uses what it loads, so a caller can read ahead.
  KS_INLINE Integer listed(u32 n) const { return in_extra(n) ? within(LISTS - 1, n - extra_start()) : within(0, n); }

  KS_INLINE Integer within(int list, u32 column) const {
    const Source& source = p.sources[list];
    if (column >= u32(source.k) || (FLASH_MLA && Integer(column) >= lengths[list])) return -1;
    return source.list(work.row, column);
  }

  // A list's entries from this on are padding.
  KS_INLINE u32 limit(int list) const {
    if (REACH == Reach::blocks) return (seen + BLOCK_SIZE - 1) / BLOCK_SIZE;
    return u32(p.sources[list].pages) * (list ? EXTRA_PAGE_SIZE : PAGE_SIZE);
  }

  template <int LIST>
  KS_INLINE Key at_slot(Integer slot) const {
    constexpr u32 SIZE = LIST ? EXTRA_PAGE_SIZE : PAGE_SIZE;
    const Source& source = p.sources[LIST];
    return is_below(slot, u32(source.pages) * SIZE) ? key_at(source, u32(slot) / SIZE, u32(slot) % SIZE) : Key{};
  }

  KS_INLINE Key key_at(const Source& source, int page, int token) const {
    const int head = KS_LATENT ? 0 : work.kv_head * CTA_KV_HEADS;
    return {source.keys.at(page, token, head), source.second.at(page, token, head)};
  }
};
