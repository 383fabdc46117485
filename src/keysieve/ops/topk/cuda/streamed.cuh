// Rows longer than a tile: guess a gate, keep what passes it in one pass over memory, verify the
// count, and select exactly among those survivors.
#pragma once
#include "ops/topk/cuda/guess.cuh"
#include "ops/topk/cuda/outputs.cuh"

// This block's survivors, in position order. Each warp visits one contiguous run of them.
struct Survivors {
  u32 count;
  int begin, end;

  KS_INLINE Survivors(u32 count_) : count(count_) {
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

  // Selects among the survivors, given their survey `at`, and writes the winners. A block with many collects them
  // first, to write them in full warps. The blocks of a cluster mostly have one or two a thread: they look the
  // first up while the finalists travel, and write directly.
  template <class Team>
  KS_INLINE void finish(const Outputs& outputs, Team& team, Block& block, const Bins<Team::BINS>& bins,
                        Boundary at) const {
    static_assert(LIST <= 32 * THREADS, "a thread's results must fit in a word");
    const bool direct = Team::SIZE > 1 && count <= 2 * THREADS;
    const Entry* mine = shared().list + warp::lane();
    Outputs::Record record = {-1};
    const Verdict verdict = refine(team, *this, bins, at, outputs.p.k, [&](auto visit) {
      if (direct && begin + warp::lane() < end) record = outputs.look_up(mine[begin].position);
      each_in_bin(*this, bins, at.bin, visit);
    });
    Outputs::note_selected();

    u32 wins = 0, bit = 1;
    each([&](float score, int position) {
      wins |= verdict.cut.passes(without_nan(score), position) ? bit : 0, bit *= 2;
    });
    u32 counts = __popc(wins);  // the high half counts the earlier blocks' winning finalists
    if (Team::SIZE > 1 && int(threadIdx.x) < verdict.finalists_earlier) {
      counts |= (shared().finalists[threadIdx.x] >= key_of(verdict.cut.score, verdict.cut.last)) << 16;
    }
    const Block::Prefix warps = block.sum_warps(warp::sum(counts));

    const int offset = Team::SIZE > 1 ? verdict.winners_earlier + (warps.total >> 16) : 0;
    u32 next = warps.before & 0xffff;
#pragma unroll 1
    for (int base = begin; base < end; base += 32, wins >>= 1) {
      const u32 votes = warp::vote(wins & 1), index = next + __popc(votes & ((1u << warp::lane()) - 1));
      next += __popc(votes);
      if (!(wins & 1)) continue;
      if (direct) {
        if (base != begin || record.position < 0) record = outputs.look_up(mine[base].position);
        outputs.write_if(true, offset + index, record);
      } else {
        shared().winners()[index] = mine[base].position;
      }
    }
    if (!direct) {
      __syncthreads();
      outputs.write_all(offset, warps.total & 0xffff, [](int i) { return shared().winners()[i]; });
    }
  }
};

// The gates that a pass over memory applies, with one subtraction a score. A difference that is NaN has a
// clear sign bit, so NaN fails, as does an infinity against itself. -0.0 as the minuend would let 0.0 through.
struct PlainGate {
  float score;

  KS_INLINE PlainGate(Cut cut) : score(__fadd_rn(cut.score, 0.0f)) {}

  KS_INLINE u32 passing(const Tile& tile) const {
    return mask_of_signs([&](int j, int i) { return __float_as_uint(__fsub_rn(score, tile.score(j, i))); });
  }
};

// Ties pass to the end of the vector that holds `last`. That is a cut too, so what passes is the head of the order.
struct TieGate {
  float under, score;  // the greatest scores that fail, up to `last` and after it
  int last;

  KS_INLINE TieGate(Cut cut, int end)
      : under(from_sortable(sortable(cut.score) - (cut.score == 0.0f ? 2 : 1))),  // steps over -0.0
        score(from_sortable(sortable(cut.score))),
        last(min(cut.last, end - 1)) {}  // keeps the padding out

  KS_INLINE u32 passing(const Tile& tile) const {
    u32 mask = mask_of_signs([&](int j, int i) {
      return __float_as_uint(__fsub_rn(tile.position(j, 0) <= last ? under : score, tile.score(j, i)));
    });
    if (score == minus_infinity()) {
#pragma unroll 1
      for (int j = 0; j < 4; ++j) mask |= tile.position(j, 0) <= last ? 15u << 8 * j : 0;
    }
    return mask;
  }
};

constexpr u32 FEW_IN_WARP = 12;

// Appends the tile's masked entries to the list after `count` others, if they fit. Returns the new count.
KS_INLINE int append(Block& block, const Tile& tile, u32 mask, int count) {
  const Places places = block.place(mask);
  Entry* list = shared().list + count;
  count += places.all_warps;
  if (count > LIST) return count;
  if (places.in_warp() <= FEW_IN_WARP) {
    tile.each_of(mask, [&](float score, int position, int bit) {
      u32 address =
          places.of_vector(list, bit >> 3) + __popc(mask & ((1u << bit) - (1u << (bit & 24)))) * sizeof(Entry);
      ptx::push_if(true, address, __float_as_uint(score), position);
    });
  } else {
    places.fill(list, [&](u32 wanted, u32& address, int j, int i) {
      ptx::push_if(wanted, address, __float_as_uint(tile.score(j, i)), tile.position(j, i));
    });
  }
  return count;
}

// One pass with one gate, and the histogram of what passed.
template <class Team>
struct Pass {
  Guess guess;
  int count;
  Boundary at;

  KS_INLINE Bins<Team::BINS> bins() const { return {guess.gate.score, guess.ceiling}; }
  KS_INLINE bool too_few(int k) const { return at.total < u32(k); }
  KS_INLINE bool holds_the_best(int k) const { return !too_few(k) && at.total < SATURATED; }

  // The usual pass. `even` is the segment's first tile; two tiles take turns, so that one is always in flight.
  KS_INLINE void run(const Params& p, Team& team, Block& block, const Segment& segment, Tile even) {
    const PlainGate gate(guess.gate);
    if (threadIdx.x == 0) shared().ceiling = guess.ceiling;  // the loop has no register to spare for it
    const auto sift = [&](const Tile& tile) { count = append(block, tile, gate.passing(tile), count); };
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
    __syncthreads();
    guess = {{gate.score, 0}, shared().ceiling};
    verify(p, team);
  }

  // A pass that honours the gate's ties. It holds one tile, since the code around it needs the registers.
  KS_INLINE void run_with_ties(const Params& p, Team& team, Block& block, const Segment& segment) {
    const TieGate gate(guess.gate, segment.end);
    count = 0;
#pragma unroll 1
    for (int base = segment.begin; base < segment.end && count <= LIST; base += TILE) {
      const Tile tile(segment.row, base, segment.end);
      count = append(block, tile, gate.passing(tile), count);
    }
    __syncthreads();
    verify(p, team);
  }

  KS_INLINE void verify(const Params& p, Team& team) {
    if (count > LIST && threadIdx.x == 0) tally(0, SATURATED);  // tells the whole team
    at = survey(team, Survivors(count <= LIST ? count : 0), bins(), p.k);
  }
};

// This block's part of a row.
template <class Team>
KS_INLINE Segment segment_of(const Team& team, const Row& row) {
  if (Team::SIZE == 1) return {row, 0, row.length};
  const int span = (u32(row.length) + Team::SIZE * WARP_SPAN - 1) / (Team::SIZE * WARP_SPAN) * WARP_SPAN;
  const int begin = team.rank() * span;
  return {row, begin, max(begin, min(begin + span, row.length))};
}

// After a failed guess: a second one, which ties cannot spoil and whose rank is `fifths` / 5 of the first's.
// Failing that, the full radix select over the row gives a gate that cannot be wrong.
template <class Team>
KS_INLINE Pass<Team> recover(const Params& p, Team& team, Block& block, int index, int fifths) {
  Pass<Team> pass;
#pragma unroll 1
  for (bool guessing = GUESS;; guessing = false) {
    const Row row(p, ptx::opaque(index));  // derived anew, so that the usual path keeps nothing alive for this one
    const Segment segment = segment_of(team, row);
    const Sample sample(row, p.k);
    const Extent extent = extent_of(block, sample);
    if (guessing) {
      pass.guess = guess_exactly(block, sample, extent, min((sample.gate_rank(p.k) * fifths + 4) / 5, sample.size()));
    } else {
      pass.guess = guess_exactly(team, segment, extent, p.k);
    }
    pass.run_with_ties(p, team, block, segment);
    if (pass.holds_the_best(p.k)) return pass;
  }
}

template <class Team>
KS_INLINE void select_streamed(const Params& p, Team& team, Block& block, const Row& row) {
  Pass<Team> pass;
  bool tried = false;
  if constexpr (GUESS) {
    const Segment segment = segment_of(team, row);
    const Sample sample(row, p.k);
    const Drawn drawn(sample);
    const HintRun hint(p, sample);
    // The first tile is in flight while the gate is guessed. A cluster, short of time rather than
    // bandwidth, lets the sample arrive first.
    Extent extent;
    if constexpr (Team::SIZE > 1) extent = extent_of(block, drawn);
    const Tile first(row, segment.begin, segment.end);
    if constexpr (Team::SIZE == 1) extent = extent_of(block, drawn);
    tried = guess_by_bins(p, block, drawn, hint, extent, sample.gate_rank(p.k), pass.guess);
    if (__builtin_expect(tried, 1)) pass.run(p, team, block, segment, first);
  }
  if (__builtin_expect(!tried || !pass.holds_the_best(p.k), 0)) {
    constexpr int SAME = 5, LOOSER = 10, TIGHTER = 3;  // fifths
    pass = recover(p, team, block, row.index, !tried ? SAME : pass.too_few(p.k) ? LOOSER : TIGHTER);
  }
  Survivors(pass.count).finish(Outputs(p, row), team, block, pass.bins(), pass.at);
}
