// Rows of at most one tile: one block reads the row into its registers and selects there.
#pragma once
#include "ops/topk/cuda/outputs.cuh"
#include "ops/topk/cuda/refine.cuh"

KS_INLINE void select_resident(const Params& p, Block& block, const Row& row) {
  const int k = p.k;
  const Tile tile(row, 0, row.length);

  Extent extent;  // of a quarter of the scores: the end bins take the rest
#pragma unroll
  for (int j = 0; j < 4; ++j) extent.add(tile.score(j, j));
  extent = block.extent(extent);
  const Bins<Block::BINS> bins(extent.low, extent.high);

  // The last live warp's padding counts as entries, which rank after all real ones.
  const bool live = tile.warp_reaches(row.length);
  if (live) {
#pragma unroll
    for (int n = 0; n < 16; ++n) tally(bins.of(tile.score(n / 4, n % 4)));
  }
  const Boundary at = block.locate(k);

  const auto before_bin = [&](u32 bin) {
    return mask_of_signs([&](int j, int i) { return bins.of(tile.score(j, i)) - bin; });
  };
  u32 winning = 0, undecided = 0;
  if (live) winning = before_bin(at.bin), undecided = before_bin(at.bin + 1) ^ winning;
  const auto each_finalist = [&](auto visit) {
    tile.each_of(undecided, [&](float score, int position, int) { visit(score, position); });
  };
  const Cut cut = refine(block, Segment{row, 0, row.length}, bins, at, k, each_finalist).cut;
  tile.each_of(undecided, [&](float score, int position, int bit) {
    winning |= u32(cut.passes(without_nan(score), position)) << bit;
  });
  Outputs::note_selected();

  int* winners = shared().winners();
  block.place(winning).fill(
      winners, [&](u32 wanted, u32& address, int j, int i) { ptx::push_if(wanted, address, tile.position(j, i)); });
  __syncthreads();
  Outputs(p, row).write_all(0, k, [&](int i) { return winners[i]; });
}
