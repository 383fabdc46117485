// Rows of at most one tile: one CTA reads the row into its registers and selects there.
#pragma once
#include "kernels/topk/outputs.cuh"
#include "kernels/topk/refine.cuh"

KS_INLINE void select_resident(const Params& p, Cta& cta, const Row& row) {
  const int k = p.k;
  const Tile tile(row, 0, row.length);

  Extent extent;  // of a quarter of the scores: the end bins take the rest
#pragma unroll
  for (int j = 0; j < 4; ++j) extent.add(tile.score(j, j));
  extent = cta.extent(extent);
  const Bins<Cta::BINS> bins(extent.low, extent.high);

  // The last live warp's padding counts as entries, which rank after all real ones.
  const bool live = tile.warp_reaches(row.length);
  if (live) {
#pragma unroll
    for (int n = 0; n < 16; ++n) histogram_add(bins.of(tile.score(n / 4, n % 4)));
  }
  const Boundary at = cta.locate(k);

  const auto before_bin = [&](u32 bin) {
    return mask_of_signs([&](int j, int i) { return bins.of(tile.score(j, i)) - bin; });
  };
  u32 winning = 0, undecided = 0;
  if (live) winning = before_bin(at.bin), undecided = before_bin(at.bin + 1) ^ winning;
  const auto each_finalist = [&](auto visit) {
    tile.each_of(undecided, [&](float score, int position, int) { visit(score, position); });
  };
  const Cutoff cutoff = refine(cta, Segment{row, 0, row.length}, bins, at, k, each_finalist).cutoff;
  tile.each_of(undecided, [&](float score, int position, int bit) {
    winning |= u32(cutoff.passes(without_nan(score), position)) << bit;
  });
  Outputs::note_selected();

  int* winners = smem().winners();
  cta.place(winning).fill(
      winners, [&](u32 wanted, u32& address, int j, int i) { ptx::push_if(wanted, address, tile.position(j, i)); });
  __syncthreads();
  Outputs(p, row).write_all(0, k, [&](int i) { return winners[i]; });
}
