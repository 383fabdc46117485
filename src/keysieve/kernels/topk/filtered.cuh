// Rows that the scorer has already filtered: `Params::scores` holds a count, and then the survivors in any order.
#pragma once
#include "kernels/topk/streamed.cuh"

// Writes the survivors that pass `cutoff` in position order: a counting sort into equal runs of the row, and then a
// comparison of all pairs within each run.
KS_INLINE void write_sorted(const Outputs& outputs, Cta& cta, const Survivors& survivors, Cutoff cutoff) {
  SharedStorage& s = smem();
  u32* ends = reinterpret_cast<u32*>(s.histogram);
  const int shift = max(0, __clz(Cta::BINS - 1) - __clz(outputs.row.length - 1));
  const auto each_winner = [&](auto visit) {
    survivors.each([&](float score, int position) {
      if (cutoff.passes(without_nan(score), position)) visit(score, position);
    });
  };
  each_winner([&](float, int position) { histogram_add(position >> shift); });
  __syncthreads();
  const uint4 counts = s.histogram[threadIdx.x];
  const u32 mine = first_of_four(counts, 4), running = warp::inclusive_scan(mine);
  const u32 before = cta.sum_warps(running).before + running - mine;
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

// Leaves in `to_fallback` 0, or the row's length if its threshold proved wrong and nothing was written.
KS_INLINE void select_filtered(const Params& p, Cta& cta, const Row& row) {
  const Entry* entries = reinterpret_cast<const Entry*>(row.scores);
  const u32 count = __float_as_uint(entries->score), room = p.list_room;
  const bool threshold_held = count >= u32(p.k) && count + 1 < room;
  if (threadIdx.x == 0) p.to_fallback[row.index] = threshold_held ? 0 : row.length;
  if (!threshold_held) return;

  Extent extent;
#pragma unroll 8
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    const Entry entry = entries[1 + i];
    smem().list[i] = entry, extent.add(entry.score);
  }
  extent = cta.extent(extent);
  const Survivors survivors(count);
  write_sorted(Outputs(p, row), cta, survivors, guess_exactly(cta, survivors, extent, p.k).threshold);
}
