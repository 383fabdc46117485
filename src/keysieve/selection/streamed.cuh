// Rows longer than a tile: guess a gate, keep what passes it in one pass over memory, verify the
// count, and select exactly among those survivors.
#pragma once
#include "guess.cuh"

// This block's survivors, in position order. Each warp visits one contiguous run of them.
struct Survivors {
  int begin, end;

  KS_INLINE Survivors(int count) {
    const int per_warp = (count + THREADS - 1) / THREADS * 32;
    begin = warp::index() * per_warp;
    end = min(begin + per_warp, count);
  }

  static KS_INLINE Entry at(int index) {
    const Entry entry = shared().list[index];
    return {without_nan(entry.score), entry.position};
  }

  template <class Visit>
  KS_INLINE void each(Visit visit) const {
#pragma unroll 1
    for (int index = begin + warp::lane(); index < end; index += 32) {
      const Entry entry = at(index);
      visit(entry.score, entry.position);
    }
  }

  // Copies the positions that pass `cut` to the winners' list, and returns how many there are.
  KS_INLINE int keep(Block& block, Cut cut) const {
    u32 mine = 0;
    each([&](float score, int position) { mine += cut.passes(score, position); });
    const Block::Prefix warps = block.sum_warps(warp::sum(mine));
    int* next = shared().winners() + warps.before;
#pragma unroll 1
    for (int base = begin; base < end; base += 32) {
      const int index = base + warp::lane();
      const Entry entry = at(min(index, end - 1));
      const bool wins = index < end && cut.passes(entry.score, entry.position);
      const u32 votes = warp::vote(wins);
      if (wins) next[__popc(votes & ((1u << warp::lane()) - 1))] = entry.position;
      next += __popc(votes);
    }
    __syncthreads();
    return warps.total;
  }
};

// Lists the segment's entries that pass `gate`, starting from its first tile. Returns their number,
// or stops with a number above LIST.
KS_INLINE int gather_survivors(Block& block, const Segment& segment, Tile next, Cut gate) {
  gate.last = min(gate.last, segment.end - 1);  // keeps the padding out
  int count = 0;
#pragma unroll 1
  for (int base = segment.begin; base < segment.end && count <= LIST; base += TILE) {
    const Tile tile = next;
    if (base + TILE < segment.end) next = Tile(segment.row, base + TILE, segment.end);
    count += block.compact(tile.passing(gate), count, LIST, [&](int index, int j, int i) {
      shared().list[index] = {tile.score(j, i), tile.position(j, i)};
    });
  }
  __syncthreads();
  return count;
}

template <class Team>
KS_INLINE void select_streamed(const Params& p, Team& team, Block& block, const Row& row) {
  const int k = p.k;
  const int span = (row.length + Team::SIZE * WARP_SPAN - 1) / (Team::SIZE * WARP_SPAN) * WARP_SPAN;
  const int begin = team.rank() * span;
  const Segment segment{row, begin, max(begin, min(begin + span, row.length))};
  const Sample sample(row, k);
  int rank = sample.gate_rank(k);

#pragma unroll 1
  for (int attempt = 0;; ++attempt) {
    const Drawn drawn(sample);
    // The first tile is in flight while the gate is guessed. Slow paths read it again, to have its registers.
    Tile first(row, segment.begin, segment.end);
    const auto reread = [&] { first = Tile(row, segment.begin, segment.end); };
    const Extent extent = drawn.extent(block);
    Guess guess;
    if (__builtin_expect(attempt < GUESSES, 1)) {
      // The blocks of a cluster must agree on the gate, and another row may be overwriting the hint.
      const bool use_hint = HINTED && Team::SIZE == 1 && attempt == 0;
      guess = guess_gate(p, block, drawn, extent, min(rank, sample.size()), use_hint, reread);
    } else {
      const Bins<Team::BINS> bins(extent.low, extent.high);
      guess = {refine(team, segment, segment, bins, survey(team, segment, bins, k), k, begin).cut, extent.high};
      reread();
    }

    const int count = gather_survivors(block, segment, first, guess.gate);
    segment.prefetch_pages(p);
    const Survivors survivors(count <= LIST ? count : 0);
    if (count > LIST && threadIdx.x == 0) tally(0, SATURATED);  // tells the whole team
    const Bins<Team::BINS> bins(guess.gate.score, guess.ceiling);
    const Boundary at = survey(team, survivors, bins, k);
    if (__builtin_expect(at.total >= u32(k) && at.total < SATURATED, 1)) {
      const Verdict verdict = refine(team, survivors, survivors, bins, at, k, begin);
      const int kept = survivors.keep(block, verdict.cut);
      write_selection(p, row, verdict.earlier, kept, [](int i) { return shared().winners()[i]; });
      return;
    }
    rank = at.total < u32(k) ? 2 * rank : (3 * rank + 4) / 5;
  }
}
