// Rows of at most one tile: one block reads the row into its registers and selects there.
#pragma once
#include "refine.cuh"

// A tile as a source. The last live warp's padding counts as entries, which rank after all real ones.
struct Resident {
  const Tile& tile;
  int end;

  template <class Visit>
  KS_INLINE void each(Visit visit) const {
    if (!tile.warp_reaches(end)) return;
#pragma unroll
    for (int n = 0; n < 16; ++n) visit(tile.score(n / 4, n % 4), tile.position(n / 4, n % 4));
  }
};

// Clears the bits of ties that `Tile::passing` let through behind `cut.last`, in the same vector.
KS_INLINE u32 without_late_ties(u32 mask, const Tile& tile, Cut cut) {
  const u32 distance = cut.last - tile.first;
  if (distance & ~(128u * 3 + 3)) return mask;
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const int j = n / 4, i = n % 4;
    if (i > 0 && !cut.passes(without_nan(tile.score(j, i)), tile.position(j, i))) mask &= ~(1u << (8 * j + i));
  }
  return mask;
}

KS_INLINE void select_resident(const Params& p, Block& block, const Row& row) {
  const int k = p.k;
  const Tile tile(row, 0, row.length);
  const Segment whole{row, 0, row.length};
  whole.prefetch_pages(p);

  Extent extent;  // of a quarter of the scores: the end bins take the rest
#pragma unroll
  for (int j = 0; j < 4; ++j) extent.add(tile.score(j, j));
  extent = block.extent(extent);

  const Bins<Block::BINS> bins(extent.low, extent.high);
  const Resident source{tile, row.length};
  const Cut cut = refine(block, source, whole, bins, survey(block, source, bins, k), k, 0).cut;

  int* winners = shared().winners();
  const u32 mask = without_late_ties(tile.passing(cut), tile, cut);
  block.compact(mask, 0, k, [&](int index, int j, int i) { winners[index] = tile.position(j, i); });
  __syncthreads();
  write_selection(p, row, 0, k, [&](int i) { return winners[i]; });
}
