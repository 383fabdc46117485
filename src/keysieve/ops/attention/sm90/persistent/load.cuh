// How a team refills the panels that it has just read. A warp has 16 keys, and takes four at a time with eight lanes to
// each, so that every access covers whole 128-byte runs.
#pragma once
#include "ops/attention/sm90/persistent/ring.cuh"

struct Loader {
  const Params& p;
  const int team;
  Row row;
  int tile = -1;  // the next to load; -1 is the queries
  Integer slot;   // its entry for this lane's key, which is read a turn ahead

  KS_INLINE Loader(const Params& p_, int team_) : p(p_), team(team_), row(p_) {}

  static KS_INLINE int own_key() { return warp::index() % 4 * 16 + warp::lane() % 16; }

  // `own` is this lane's key or query, or null. `last_of(start, line)` finds a line's last 64 dims.
  template <bool ONCE, class LastOf>
  KS_INLINE void copy(u32 stage, const char* own, LastOf last_of) const {
    constexpr int LAST_PANEL = KEY_PANELS - 1 - TEAM_PANELS;  // of the second team's
    const u32 panels = shared().tiles[stage][team * TEAM_PANELS].address(), chunk = warp::lane() % 8;
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const int lane = 4 * round + warp::lane() / 8, line = warp::index() % 4 * 16 + lane;
      const char *start = pointer_from_lane(own, lane), *from = start + team * TEAM_PANELS * 128 + 16 * chunk;
      const u32 to = per_lane(panels + Panel<KEYS>::offset(line, chunk));
#pragma unroll
      for (int panel = 0; panel < TEAM_PANELS; ++panel) {
        if (panel != LAST_PANEL || !team) ptx::cp_async_16<ONCE>(to + panel * PANEL_BYTES, from + 128 * panel, start);
      }
      if (team) ptx::cp_async_16<ONCE>(to + LAST_PANEL * PANEL_BYTES, last_of(start, line) + 16 * chunk, start);
    }
  }

  KS_INLINE void copy_queries(u32 stage) const {
    const auto rope = [&](const char*, int line) { return p.rope.at(row.head_at(line).row, row.head_at(line).head); };
    const Head own = row.head_at(own_key());
    copy<false>(stage, own.exists ? p.q.at(own.row, own.head) : nullptr, rope);
  }

  KS_INLINE void copy_keys(u32 stage) const {
    const KeyFinder finder(p, row);
    const Key key = finder.in_extra(tile * KEYS) ? finder.at_slot<KeyFinder::LISTS - 1>(slot) : finder.at_slot<0>(slot);
    copy<READ_ONCE>(stage, key.first, [](const char* start, int) { return start + 128 * (KEY_PANELS - 1); });
    if constexpr (BUNDLED) {
      const u32 thread = ptx::afresh(threadIdx.x) - WARPGROUP;  // the team that refills the weights' panel
      if (thread < 4)
        ptx::cp_async_16(ptx::shared_address(masks_of(stage, thread)), p.masks.line(row.row) + 4 * (4 * tile + thread));
    } else {
      const u32 live = warp::vote(key.first);
      if (team == 0 && warp::lane() == 0) shared().live[stage][warp::index() % 4] = live;
    }
  }

  // Starts the block's next turn, if it has one.
  KS_INLINE void refill(u32 stage) {
    if (!row.exists(p)) return;
    tile < 0 ? copy_queries(stage) : copy_keys(stage);
    shared().pipeline.producer_expect_copies({stage, 0}), shared().pipeline.producer_commit({stage, 0});
    if (++tile == row.tiles()) {
      tile = -1, row.advance(p);
    } else {
      slot = KeyFinder(p, row).listed(tile * KEYS + own_key());
    }
  }
};
