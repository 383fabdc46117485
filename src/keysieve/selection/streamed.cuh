// Rows longer than a tile: guess a gate, keep what passes it in one pass over memory, verify the
// count, and select exactly among those survivors.
#pragma once
#include "guess.cuh"

// This block's survivors, in position order. Each warp visits one contiguous run of them.
struct Survivors {
  int begin, end;

  KS_INLINE Survivors(u32 count) {
    const int per_warp = (count + THREADS - 1) / THREADS * 32;
    begin = warp::index() * per_warp;
    end = min(begin + per_warp, int(count));
  }

  template <class Visit>
  KS_INLINE void each(Visit visit) const {
#pragma unroll 1
    for (int index = begin + warp::lane(); index < end; index += 32) {
      const Entry entry = shared().list[index];
      visit(entry.score, entry.position);
    }
  }

  // Copies the positions that pass `cut` to the winners' list, and returns how many there are.
  KS_INLINE int keep(Block& block, Cut cut) const {
    static_assert(LIST <= 32 * THREADS, "a thread's verdicts must fit in a word");
    u32 wins = 0, bit = 1;
    each([&](float score, int position) { wins |= cut.passes(without_nan(score), position) ? bit : 0, bit *= 2; });
    const Block::Prefix warps = block.sum_warps(warp::sum(__popc(wins)));
    u32 next = warps.before;
#pragma unroll 1
    for (int base = begin; base < end; base += 32, wins >>= 1) {
      const u32 votes = warp::vote(wins & 1), index = next + __popc(votes & ((1u << warp::lane()) - 1));
      if (wins & 1) shared().winners()[index] = shared().list[base + warp::lane()].position;
      next += __popc(votes);
    }
    __syncthreads();
    return warps.total;
  }
};

// A cut as the pass over memory applies it: one subtraction a score. Ties pass to the end of the vector
// that holds `last`, which is a cut too, so what passes is always the head of the order.
struct Gate {
  float under, score;  // the greatest scores that fail, up to `last` and after it; never -0.0
  int last;

  KS_INLINE Gate(Cut cut, int end)
      : under(from_sortable(sortable(cut.score) - (cut.score == 0.0f ? 2 : 1))),  // steps over -0.0
        score(from_sortable(sortable(cut.score))),
        last(min(cut.last, end - 1)) {}  // keeps the padding out

  // A difference that is NaN has a clear sign bit, so NaN fails, as does an infinity against itself.
  KS_INLINE u32 passing(const Tile& tile) const {
    u32 mask = mask_of_signs([&](int j, int i) {
      return __float_as_uint(__fsub_rn(tile.position(j, 0) <= last ? under : score, tile.score(j, i)));
    });
    if (__builtin_expect(score == minus_infinity(), 0)) {
#pragma unroll 1
      for (int j = 0; j < 4; ++j) mask |= tile.position(j, 0) <= last ? 15u << 8 * j : 0;
    }
    return mask;
  }
};

// One pass with one gate, and the histogram of what passed.
template <class Team>
struct Pass {
  Guess guess;
  int count;
  Boundary at;

  KS_INLINE Bins<Team::BINS> bins() const { return {guess.gate.score, guess.ceiling}; }
  KS_INLINE bool too_few(int k) const { return at.total < u32(k); }
  KS_INLINE bool holds_the_best(int k) const { return !too_few(k) && at.total < SATURATED; }

  // `even` is the segment's first tile. Two tiles take turns, so that one is always in flight.
  KS_INLINE void run(const Params& p, Team& team, Block& block, const Segment& segment, Tile even) {
    const Gate gate(guess.gate, segment.end);
    const auto sift = [&](const Tile& tile) {
      count += block.compact(gate.passing(tile), shared().list + count, LIST - count, [&](u32 wanted, u32& address, int j, int i) {
        ptx::push_if(wanted, address, __float_as_uint(tile.score(j, i)), tile.position(j, i));
      });
    };
    count = 0;
    int base = segment.begin;
#pragma unroll 1
    for (; base + TILE < segment.end && count <= LIST; base += 2 * TILE) {
      const Tile odd(segment.row, base + TILE, segment.end);
      sift(even);
      if (base + 2 * TILE < segment.end) even = Tile(segment.row, base + 2 * TILE, segment.end);
      sift(odd);
    }
    if (base < segment.end) sift(even);
    segment.prefetch_pages(p);
    __syncthreads();
    if (count > LIST && threadIdx.x == 0) tally(0, SATURATED);  // tells the whole team
    at = survey(team, Survivors(count <= LIST ? count : 0), bins(), p.k);
  }
};

template <class Team>
KS_INLINE void select_streamed(const Params& p, Team& team, Block& block, const Row& row) {
  const int k = p.k;
  const int span = (u32(row.length) + Team::SIZE * WARP_SPAN - 1) / (Team::SIZE * WARP_SPAN) * WARP_SPAN;
  const int begin = team.rank() * span;
  const Segment segment{row, begin, Team::SIZE == 1 ? row.length : max(begin, min(begin + span, row.length))};
  Pass<Team> pass;

  bool tried = false;
  if constexpr (GUESS) {
    const Sample sample(row, k);
    const Drawn drawn(sample);
    const Tile first(row, segment.begin, segment.end);  // in flight while the gate is guessed
    // The blocks of a cluster must agree on the gate, and another row may be overwriting the hint.
    tried = guess_by_bins(p, block, drawn, sample.gate_rank(k), HINTED && Team::SIZE == 1, pass.guess);
    if (__builtin_expect(tried, 1)) pass.run(p, team, block, segment, first);
  }

  if (__builtin_expect(!tried || !pass.holds_the_best(k), 0)) {
    // A second guess, which ties cannot spoil and which leans away from the first one's miss.
    // Failing that, the full radix select over the row gives a gate that cannot be wrong.
    const int fifths = !tried ? 5 : pass.too_few(k) ? 10 : 3;
#pragma unroll 1
    for (bool guessing = GUESS;; guessing = false) {
      const Sample sample(row, k);
      const Extent extent = extent_of(block, sample);
      if (guessing) {
        pass.guess = guess_exactly(block, sample, extent, min((sample.gate_rank(k) * fifths + 4) / 5, sample.size()), 0);
      } else {
        pass.guess = guess_exactly(team, segment, extent, k, begin);
      }
      pass.run(p, team, block, segment, Tile(row, segment.begin, segment.end));
      if (pass.holds_the_best(k)) break;
    }
  }

  const Survivors survivors(pass.count);
  const Verdict verdict = refine(team, survivors, pass.bins(), pass.at, k, begin);
  const int kept = survivors.keep(block, verdict.cut);
  write_selection(p, row, verdict.earlier, kept, [](int i) { return shared().winners()[i]; });
}
