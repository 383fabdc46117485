// Sharing a long row among CTAs that form no cluster. In one launch they all guess the same threshold, and each marks
// what passes in some of the tiles. In the next, one CTA selects among the marked scores, or finds the guess wrong.
#pragma once
#include "kernels/topk/streamed.cuh"

// A row's part of `Params::marks`.
struct Marks {
  u32 guessed;
  float threshold, ceiling;
  uint4 bits[1];  // a `Bitmap` of the row's whole tiles

  static KS_INLINE Marks& of(const Params& p, const Row& row) {
    return *reinterpret_cast<Marks*>(p.marks.row_ptr(row.index));
  }
};

KS_INLINE void mark_segment(const Params& p, Cta& cta, const Row& row, int segment) {
  const Sample sample(row, p.k);
  const Drawn drawn(sample);
  Tile tile(row, segment * TILE, row.length);
  Guess guess = {};
  const bool guessed =
      guess_by_bins(p, cta, drawn, HintRun(p, sample), extent_of(cta, drawn), sample.threshold_rank(p.k), guess);
  const PlainThreshold threshold(guess.threshold);
  Marks& marks = Marks::of(p, row);
  if (segment == 0 && threadIdx.x == 0)
    marks.guessed = guessed, marks.threshold = threshold.score, marks.ceiling = guess.ceiling;
#pragma unroll 1
  for (int base = segment * TILE; guessed && base < row.length; base += p.segments * TILE) {
    const u32 passing = threshold.passing(tile);
    if (base + p.segments * TILE < row.length) tile = Tile(row, base + p.segments * TILE, row.length);
    Bitmap::mark(passing, base, marks.bits);
  }
}

KS_INLINE void select_marked(const Params& p, Cta& cta, const Row& row) {
  const Marks& marks = Marks::of(p, row);
  const auto bits_at = [&](int first) {
    const int own = first / Bitmap::THREAD_BITS + threadIdx.x;
    return own * Bitmap::THREAD_BITS < row.length ? (marks.bits + own)[0] : uint4{};
  };
  uint4 bits = bits_at(0);
  const bool guessed = marks.guessed;
  Pass<Cta> pass = {{{marks.threshold, 0}, marks.ceiling}, 0};
  if (guessed) {
#pragma unroll 1
    for (int first = 0; first < row.length && pass.count <= LIST; first += Bitmap::SPAN) {
      const uint4 next = bits_at(first + Bitmap::SPAN);
      pass.count = Bitmap::append(cta, first, pass.count, bits), bits = next;
    }
    Bitmap::complete(row, pass.count <= LIST ? pass.count : 0);
    __syncthreads();
    pass.verify(p, cta);
  }
  finish_or_recover(p, cta, cta, row, pass, guessed);
}
