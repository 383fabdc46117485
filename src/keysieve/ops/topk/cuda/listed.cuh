// Rows that the gated scorer has already thinned out: `Params::scores` holds an entry that counts each one's
// survivors, and then those, in any order.
#pragma once
#include "ops/topk/cuda/streamed.cuh"

// Writes the survivors that pass `cut` in position order: a counting sort into equal runs of the row, and then a
// comparison of all pairs within each run.
KS_INLINE void write_sorted(const Outputs& outputs, Block& block, const Survivors& survivors, Cut cut) {
  Shared& s = shared();
  u32* ends = reinterpret_cast<u32*>(s.histogram);
  const int shift = max(0, __clz(Block::BINS - 1) - __clz(outputs.row.length - 1));
  const auto each_winner = [&](auto visit) {
    survivors.each([&](float score, int position) {
      if (cut.passes(without_nan(score), position)) visit(score, position);
    });
  };
  each_winner([&](float, int position) { tally(position >> shift); });
  __syncthreads();
  const uint4 counts = s.histogram[threadIdx.x];
  const u32 mine = first_of_four(counts, 4), running = warp::running_sum(mine);
  const u32 before = block.sum_warps(running).before + running - mine;
  s.histogram[threadIdx.x] = {before, before + counts.x, before + first_of_four(counts, 2), before + mine - counts.w};
  __syncthreads();
  each_winner([&](float, int position) { s.winners()[atomicAdd(ends + (position >> shift), 1u)] = position; });
  __syncthreads();

  const auto index_of = [&](int position) {
    const int run = position >> shift, begin = run ? ends[run - 1] : 0, end = ends[run];
    int index = begin;
#pragma unroll 1
    for (int other = begin; other < end; ++other) index += s.winners()[other] < position;
    return index;
  };
  if constexpr (WRITE_SCORES) {  // which only the list has
    each_winner([&](float score, int position) {
      outputs.write_if(true, index_of(position), outputs.look_up(position, __float_as_uint(score)));
    });
  } else {
#pragma unroll 2
    for (int i = threadIdx.x; i < outputs.p.k; i += THREADS) {
      const Outputs::Record record = outputs.look_up(s.winners()[i]);
      outputs.write_if(true, index_of(record.position), record);
    }
  }
}

// Leaves in `to_redo` 0, or the row's length if its gate proved wrong and nothing was written.
KS_INLINE void select_listed(const Params& p, Block& block, const Row& row) {
  const Entry* entries = reinterpret_cast<const Entry*>(row.scores);
  const u32 count = __float_as_uint(entries->score), room = p.list_room;
  const bool gate_held = count >= u32(p.k) && count + 1 < room;
  if (threadIdx.x == 0) p.to_redo[row.index] = gate_held ? 0 : row.length;
  if (!gate_held) return;

  Extent extent;
#pragma unroll 8
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    const Entry entry = entries[1 + i];
    shared().list[i] = entry, extent.add(entry.score);
  }
  extent = block.extent(extent);
  const Survivors survivors(count);
  write_sorted(Outputs(p, row), block, survivors, guess_exactly(block, survivors, extent, p.k).gate);
}
