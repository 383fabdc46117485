// How a team refills the panels that it has just read. A warp has 16 keys, and takes four at a time with eight lanes to
// each. Packed codes land where their values will lie, and the lane that copied them widens them in place.
#pragma once
#include "ops/attention/sm90/persistent/ring.cuh"

struct Loader {
  static constexpr int ROUNDS = 4, RUNS = TEAM_PANELS / 2, LAST_LIST = KeyFinder::LISTS - 1;
  enum Held { NOTHING, QUERIES, CODES };

  const Params& p;
  const int team;
  u32 thread = threadIdx.x;
  Row row;
  int tile = -1;  // the next to load; -1 is the queries
  Integer slot;   // its entry for this lane's key, which is read a turn ahead
  Held held = NOTHING;
  u32 scales = 0;

  KS_INLINE Loader(const Params& p_, int team_) : p(p_), team(team_), row(p_) {}

  KS_INLINE int chunk() const { return thread % 8; }
  KS_INLINE int own_key() const { return thread / 32 % 4 * 16 + thread % 16; }
  KS_INLINE int lane_of(int round) const { return 4 * round + thread % 32 / 8; }
  KS_INLINE int key_of(int round) const { return thread / 32 % 4 * 16 + lane_of(round); }

  // Where this lane's 16 codes of a run of 128 go. The lanes of the odd panel use the other banks.
  KS_INLINE int code_offset(int round) const {
    return chunk() / 4 * PANEL_BYTES + Panel<KEYS>::offset(key_of(round), chunk() % 4 * 2 + chunk() / 4);
  }

  KS_INLINE bool has_codes(int run) const {
    return QUANTIZED == 512 || 256 * team + 128 * run + 16 * chunk() < QUANTIZED;
  }

  // `first` is this lane's key or query, or null. `last_of(key, round)` finds the last 64 dims of a round's.
  template <bool AS_CODES, bool ONCE, class LastOf>
  KS_INLINE void copy(u32 stage, const char* first, LastOf last_of) const {
    constexpr int LAST_AT = (KEY_PANELS - 1 - TEAM_PANELS) * PANEL_BYTES;
    const u32 panels = shared().tiles[stage][team * TEAM_PANELS].address();
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const char* key = pointer_from_lane(first, lane_of(round));
      const char* from = key + team * (AS_CODES ? 256 : 512) + 16 * chunk();
      const u32 to = per_lane(panels + Panel<KEYS>::offset(key_of(round), chunk()));
      if constexpr (AS_CODES) {
        const u32 codes_to = per_lane(panels + code_offset(round));
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
          if (has_codes(run)) ptx::cp_async_16<ONCE>(codes_to + 2 * run * PANEL_BYTES, from + 128 * run, key);
        }
      } else {
#pragma unroll
        for (int panel = 0; panel < TEAM_PANELS; ++panel) {
          if (panel * PANEL_BYTES != LAST_AT || !team)
            ptx::cp_async_16<ONCE>(to + panel * PANEL_BYTES, from + 128 * panel, key);
        }
      }
      if (team) ptx::cp_async_16<ONCE>(to + LAST_AT, last_of(key, round) + 16 * chunk(), key);
    }
  }

  KS_INLINE void copy_keys(u32 stage) {
    const KeyFinder finder(p, row);
    const Key key = finder.in_extra(tile * KEYS) ? finder.at_slot<LAST_LIST>(slot) : finder.at_slot<0>(slot);
    const auto tail = [](const char* start, int) { return start + (QUANTIZED ? TAIL_AT : 128 * (KEY_PANELS - 1)); };
    copy<(QUANTIZED > 0), READ_ONCE>(stage, key.first, tail);
    const u32 live = warp::vote(key.first);
    if (team == 0 && warp::lane() == 0) shared().live[stage][warp::index() % 4] = live;
    // The team's four exponents of a key, or in each half of the warp one of its two scales.
    const int word = EXPONENT_SCALES ? team : RUNS * team + warp::lane() / 16;
    if (QUANTIZED) scales = key.first ? reinterpret_cast<const u32*>(key.second)[word] : 0;
  }

  // Starts the block's next turn, if it has one.
  KS_INLINE void request(u32 stage) {
    held = !row.exists(p) ? NOTHING : tile < 0 ? QUERIES : CODES;
    if (held == NOTHING) return;
    if (tile < 0) {
      const auto rope = [&](const char*, int round) { return p.rope.at(row.row, row.first_head + key_of(round)); };
      copy<false, false>(stage, own_key() < row.lines ? p.q.at(row.row, row.first_head + own_key()) : nullptr, rope);
    } else {
      copy_keys(stage);
    }
    if constexpr (!QUANTIZED) {
      ptx::cp_async_mbarrier_arrive(shared().ring.full + stage);
      Turn{stage}.arrive(shared().ring.full);
    }
    if (++tile == row.tiles()) {
      tile = -1, row.advance(p);
    } else {
      slot = KeyFinder(p, row).listed(tile * KEYS + own_key());
    }
  }

  // Starts a turn in `stage`. The turn before has landed by now, so its codes are widened and go to the scorer.
  KS_INLINE void refill(u32 stage) {
    const Held earlier = held;
    const u32 earlier_scales = scales;
    thread = ptx::afresh(threadIdx.x);
    request(stage);
    if (!QUANTIZED) return;
    ptx::cp_async_wait_for_earlier();
    stage = stage ? stage - 1 : STAGES - 1;
    if (earlier == CODES) {
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
          const bool odd = chunk() / 4;
          const u32 word = warp::from_lane(earlier_scales, lane_of(round) + (EXPONENT_SCALES ? 0 : 16 * run));
          const float scale = scale_from({EXPONENT_SCALES ? word >> 8 * odd : word}, EXPONENT_SCALES ? 2 * run : 0);
          if (!has_codes(run)) continue;
          Panel<KEYS>& panels = shared().tiles[stage][team * TEAM_PANELS + 2 * run];
          const uint4 v = panels.at<uint4>(code_offset(round));
          panels.at<uint4>(code_offset(round)) = dequantize(odd ? v.z : v.x, odd ? v.w : v.y, scale);
          panels.at<uint4>(code_offset(round) ^ 16) = dequantize(odd ? v.x : v.z, odd ? v.y : v.w, scale);
        }
      }
    }
    if (earlier != NOTHING) Turn{stage}.arrive(shared().ring.full);
  }
};
