// How a warpgroup refills the atoms that it has just read. A warp has 16 keys, and takes four at a time with eight
// lanes to each, so that every access covers whole 128-byte runs.
#pragma once
#include "kernels/sm90/attention_fwd/persistent/storage.cuh"

struct Producer {
  const Params& p;
  const int wg;
  Row row;
  int tile = -1;  // the next to load; -1 is the queries
  Integer slot;   // its entry for this lane's key, which is read an iteration ahead

  KS_INLINE Producer(const Params& p_, int team_) : p(p_), wg(team_), row(p_) {}

  static KS_INLINE int own_key() { return warp::index() % 4 * 16 + warp::lane() % 16; }

  // `own` is this lane's key or query, or null. `last_of(start, m)` finds the last 64 dims of tile row m.
  template <bool ONCE, class LastOf>
  KS_INLINE void copy(u32 stage, const char* own, LastOf last_of) const {
    constexpr int LAST_ATOM = KEY_ATOMS - 1 - WG_ATOMS;  // of the second warpgroup's
    const u32 atoms = smem().tiles[stage][wg * WG_ATOMS].address(), chunk = warp::lane() % 8;
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const int lane = 4 * round + warp::lane() / 8, m = warp::index() % 4 * 16 + lane;
      const char *start = shfl_pointer(own, lane), *from = start + wg * WG_ATOMS * 128 + 16 * chunk;
      const u32 to = per_lane(atoms + SwizzleAtom<KEYS>::offset(m, chunk));
#pragma unroll
      for (int atom = 0; atom < WG_ATOMS; ++atom) {
        if (atom != LAST_ATOM || !wg) ptx::cp_async_16<ONCE>(to + atom * ATOM_BYTES, from + 128 * atom, start);
      }
      if (wg) ptx::cp_async_16<ONCE>(to + LAST_ATOM * ATOM_BYTES, last_of(start, m) + 16 * chunk, start);
    }
  }

  KS_INLINE void copy_queries(u32 stage) const {
    const auto rope = [&](const char*, int m) { return p.rope.at(row.head_at(m).row, row.head_at(m).head); };
    const Head own = row.head_at(own_key());
    copy<false>(stage, own.exists ? p.q.at(own.row, own.head) : nullptr, rope);
  }

  KS_INLINE void copy_keys(u32 stage) const {
    const KeyFinder finder(p, row);
    const Key key = finder.in_extra(tile * KEYS) ? finder.at_slot<KeyFinder::LISTS - 1>(slot) : finder.at_slot<0>(slot);
    copy<READ_ONCE>(stage, key.first, [](const char* start, int) { return start + 128 * (KEY_ATOMS - 1); });
    if constexpr (GROUPED) {
      const u32 thread = ptx::recompute(threadIdx.x) - WARPGROUP;  // the warpgroup that refills P's atom
      if (thread < 4)
        ptx::cp_async_16(ptx::shared_address(masks_of(stage, thread)),
                         p.masks.row_ptr(row.row) + 4 * (4 * tile + thread));
    } else {
      const u32 live = warp::ballot(key.first);
      if (wg == 0 && warp::lane() == 0) smem().live[stage][warp::index() % 4] = live;
    }
  }

  // Starts the copies for the CTA's next iteration, if it has one.
  KS_INLINE void refill(u32 stage) {
    if (!row.exists(p)) return;
    tile < 0 ? copy_queries(stage) : copy_keys(stage);
    smem().pipeline.producer_expect_copies({stage, 0}), smem().pipeline.producer_commit({stage, 0});
    if (++tile == row.tiles()) {
      tile = -1, row.advance(p);
    } else {
      slot = KeyFinder(p, row).listed(tile * KEYS + own_key());
    }
  }
};
