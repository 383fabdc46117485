// Rows longer than a tile: guess a threshold, keep what passes it in one pass over memory, verify the
// count, and select exactly among those survivors.
#pragma once
#include "kernels/topk/threshold.cuh"
#include "kernels/topk/bitmap.cuh"
#include "kernels/topk/outputs.cuh"

// This CTA's survivors, in position order. Each warp visits one contiguous run of them.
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
      const Entry entry = smem().list[index];
      visit(entry.score, entry.position);
    }
  }

  // Selects among the survivors, given their survey `at`, and writes the winners. A CTA with many collects them
  // first, to write them in full warps. The CTAs of a cluster mostly have one or two a thread: they look the
  // first up while the finalists travel, and write directly.
  template <class Scope>
  KS_INLINE void finish(const Outputs& outputs, Scope& scope, Cta& cta, const Bins<Scope::BINS>& bins,
                        Boundary at) const {
    static_assert(LIST <= 32 * THREADS, "a thread's results must fit in a word");
    const bool direct = Scope::SIZE > 1 && count <= 2 * THREADS;
    const Entry* mine = smem().list + warp::lane();
    Outputs::Record record = {-1};
    const KthKey kth = refine(scope, *this, bins, at, outputs.p.k, [&](auto visit) {
      if (direct && begin + warp::lane() < end) record = outputs.look_up(mine[begin].position);
      each_in_bin(*this, bins, at.bin, visit);
    });
    Outputs::note_selected();

    u32 wins = 0, bit = 1;
    each([&](float score, int position) {
      wins |= kth.cutoff.passes(without_nan(score), position) ? bit : 0, bit *= 2;
    });
    u32 counts = __popc(wins);  // the high half counts the earlier CTAs' winning finalists
    if (Scope::SIZE > 1 && int(threadIdx.x) < kth.finalists_earlier) {
      counts |= (smem().finalists[threadIdx.x] >= key_of(kth.cutoff.score, kth.cutoff.last)) << 16;
    }
    const Cta::Prefix warps = cta.sum_warps(warp::reduce_add(counts));

    const int offset = Scope::SIZE > 1 ? kth.winners_earlier + (warps.total >> 16) : 0;
    u32 next = warps.before & 0xffff;
#pragma unroll 1
    for (int base = begin; base < end; base += 32, wins >>= 1) {
      const u32 votes = warp::ballot(wins & 1), index = next + __popc(votes & ((1u << warp::lane()) - 1));
      next += __popc(votes);
      if (!(wins & 1)) continue;
      if (direct) {
        if (base != begin || record.position < 0) record = outputs.look_up(mine[base].position);
        outputs.write_if(true, offset + index, record);
      } else {
        smem().winners()[index] = mine[base].position;
      }
    }
    if (!direct) {
      __syncthreads();
      outputs.write_all(offset, warps.total & 0xffff, [](int i) { return smem().winners()[i]; });
    }
  }
};

// The thresholds that a pass over memory applies, with one subtraction a score. A difference that is NaN has a
// clear sign bit, so NaN fails, as does an infinity against itself. -0.0 as the minuend would let 0.0 through.
struct PlainThreshold {
  float score;

  KS_INLINE PlainThreshold(Cutoff cutoff) : score(__fadd_rn(cutoff.score, 0.0f)) {}

  KS_INLINE u32 passing(const Tile& tile) const {
    return mask_of_signs([&](int j, int i) { return __float_as_uint(__fsub_rn(score, tile.score(j, i))); });
  }
};

// Ties pass to the end of the vector that holds `last`. That is a cutoff too, so what passes is the head of the order.
struct TieThreshold {
  float under, score;  // the greatest scores that fail, up to `last` and after it
  int last;

  KS_INLINE TieThreshold(Cutoff cutoff, int end)
      : under(from_sortable(sortable(cutoff.score) - (cutoff.score == 0.0f ? 2 : 1))),  // steps over -0.0
        score(from_sortable(sortable(cutoff.score))),
        last(min(cutoff.last, end - 1)) {}  // keeps the padding out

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
constexpr int MOST_PLACED_TILES = 8;  // of a cluster's segment. A longer one takes a `Bitmap`.

// Appends the tile's masked entries to the list after `count` others, if they fit. Returns the new count.
KS_INLINE int append(Cta& cta, const Tile& tile, u32 mask, int count) {
  const Places places = cta.place(mask);
  Entry* list = smem().list + count;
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

// One pass with one threshold, and the histogram of what passed.
template <class Scope>
struct Pass {
  Guess guess;
  int count;
  Boundary at;

  KS_INLINE Bins<Scope::BINS> bins() const { return {guess.threshold.score, guess.ceiling}; }
  KS_INLINE bool too_few(int k) const { return at.total < u32(k); }
  KS_INLINE bool holds_the_best(int k) const { return !too_few(k) && at.total < SATURATED; }

  // Calls `filter(tile, base)` until the list overflows. Two tiles take turns, so that one is always in flight.
  template <class Filter>
  KS_INLINE void each_tile(const Segment& segment, Tile even, Filter filter) {
    int base = segment.begin;
#pragma unroll 1
    for (; base + TILE < segment.end && count <= LIST; base += 2 * TILE) {
      const Tile odd(segment.row, base + TILE, segment.end);
      filter(even, base);
      if (base + 2 * TILE < segment.end) even = Tile(segment.row, base + 2 * TILE, segment.end);
      filter(odd, base + TILE);
    }
    if (base < segment.end) filter(even, base);
  }

  // The usual pass, given the segment's first tile.
  KS_INLINE void run(const Params& p, Scope& scope, Cta& cta, const Segment& segment, const Tile& first) {
    const PlainThreshold threshold(guess.threshold);
    if (threadIdx.x == 0) smem().ceiling = guess.ceiling;  // the loop has no register to spare for it
    count = 0;
    if (Scope::SIZE > 1 && segment.end - segment.begin > MOST_PLACED_TILES * TILE) {
      each_tile(segment, first, [&](const Tile& tile, int base) {
        const int offset = u32(base - segment.begin) % Bitmap::SPAN;
        if (count <= LIST) Bitmap::mark(threshold.passing(tile), offset);
        if (offset + TILE == Bitmap::SPAN || base + TILE >= segment.end)
          count = Bitmap::append(cta, base - offset, count);
      });
      Bitmap::complete(segment.row, count <= LIST ? count : 0);
    } else {
      each_tile(segment, first,
                [&](const Tile& tile, int) { count = append(cta, tile, threshold.passing(tile), count); });
    }
    __syncthreads();
    guess = {{threshold.score, 0}, smem().ceiling};
    verify(p, scope);
  }

  // A pass that honours the threshold's ties. It holds one tile, since the code around it needs the registers.
  KS_INLINE void run_with_ties(const Params& p, Scope& scope, Cta& cta, const Segment& segment) {
    const TieThreshold threshold(guess.threshold, segment.end);
    count = 0;
#pragma unroll 1
    for (int base = segment.begin; base < segment.end && count <= LIST; base += TILE) {
      const Tile tile(segment.row, base, segment.end);
      count = append(cta, tile, threshold.passing(tile), count);
    }
    __syncthreads();
    verify(p, scope);
  }

  KS_INLINE void verify(const Params& p, Scope& scope) {
    if (count > LIST && threadIdx.x == 0) histogram_add(0, SATURATED);  // tells the whole cluster
    at = build_histogram(scope, Survivors(count <= LIST ? count : 0), bins(), p.k);
  }
};

// This CTA's part of a row.
template <class Scope>
KS_INLINE Segment segment_of(const Scope& scope, const Row& row) {
  if (Scope::SIZE == 1) return {row, 0, row.length};
  const int span = (u32(row.length) + Scope::SIZE * WARP_SPAN - 1) / (Scope::SIZE * WARP_SPAN) * WARP_SPAN;
  const int begin = scope.rank() * span;
  return {row, begin, max(begin, min(begin + span, row.length))};
}

// After a failed guess: a second one, which ties cannot spoil and whose rank is `fifths` / 5 of the first's.
// Failing that, the full radix select over the row gives a threshold that cannot be wrong.
template <class Scope>
KS_INLINE Pass<Scope> recover(const Params& p, Scope& scope, Cta& cta, int index, int fifths) {
  Pass<Scope> pass;
#pragma unroll 1
  for (bool guessing = GUESS;; guessing = false) {
    const Row row(p, ptx::opaque(index));  // derived anew, so that the usual path keeps nothing alive for this one
    const Segment segment = segment_of(scope, row);
    const Sample sample(row, p.k);
    const Extent extent = extent_of(cta, sample);
    if (guessing) {
      pass.guess =
          guess_exactly(cta, sample, extent, min((sample.threshold_rank(p.k) * fifths + 4) / 5, sample.size()));
    } else {
      pass.guess = guess_exactly(scope, segment, extent, p.k);
    }
    pass.run_with_ties(p, scope, cta, segment);
    if (pass.holds_the_best(p.k)) return pass;
  }
}

// `pass` counts only if a guess was `tried`.
template <class Scope>
KS_INLINE void finish_or_recover(const Params& p, Scope& scope, Cta& cta, const Row& row, Pass<Scope>& pass,
                                 bool tried) {
  if (__builtin_expect(!tried || !pass.holds_the_best(p.k), 0)) {
    constexpr int SAME = 5, LOOSER = 10, TIGHTER = 3;  // fifths
    pass = recover(p, scope, cta, row.index, !tried ? SAME : pass.too_few(p.k) ? LOOSER : TIGHTER);
  }
  Survivors(pass.count).finish(Outputs(p, row), scope, cta, pass.bins(), pass.at);
}

template <class Scope>
KS_INLINE void select_streamed(const Params& p, Scope& scope, Cta& cta, const Row& row) {
  Pass<Scope> pass;
  bool tried = false;
  if constexpr (GUESS) {
    const Segment segment = segment_of(scope, row);
    const Sample sample(row, p.k);
    const Drawn drawn(sample);
    const HintRun hint(p, sample);
    // The first tile is in flight while the threshold is guessed. A cluster, short of time rather than
    // bandwidth, lets the sample arrive first.
    Extent extent;
    if constexpr (Scope::SIZE > 1) extent = extent_of(cta, drawn);
    const Tile first(row, segment.begin, segment.end);
    if constexpr (Scope::SIZE == 1) extent = extent_of(cta, drawn);
    tried = guess_by_bins(p, cta, drawn, hint, extent, sample.threshold_rank(p.k), pass.guess);
    if (__builtin_expect(tried, 1)) pass.run(p, scope, cta, segment, first);
  }
  finish_or_recover(p, scope, cta, row, pass, tried);
}
