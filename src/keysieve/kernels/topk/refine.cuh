// From a histogram's boundary bin to the exact k-th key. A source of entries is anything with `each(visit)`, which
// calls `visit(score, position)` on this thread's share of them.
#pragma once
#include "kernels/topk/scope.cuh"

// The last entry selected, and what the earlier CTAs of a cluster hold.
struct KthKey {
  Cutoff cutoff;
  int winners_earlier;    // selected without being finalists
  int finalists_earlier;  // at the start of the finalists' list; the cutoff says which are selected
};

template <class Scope, class Source>
KS_INLINE Boundary build_histogram(Scope& scope, const Source& source, const Bins<Scope::BINS>& bins, int rank) {
  source.each([&](float score, int) { histogram_add(bins.of(score)); });
  return scope.locate(rank);
}

template <class Source, int COUNT, class Visit>
KS_INLINE void each_in_bin(const Source& source, const Bins<COUNT>& bins, u32 bin, Visit visit) {
  source.each([&](float score, int position) {
    if (bins.of(score) == bin) visit(score, position);
  });
}

// Finds the entry of rank `rank` in `source`, given its survey `at`.
// `each_finalist(visit)` visits the boundary bin's entries, by whatever way is fastest for the source.
//
// A bin too crowded to rank directly is narrowed by a radix select on the keys, which takes its digits
// from the range that the bin's members really span. Keys are unique, so this ends on any input, ties
// included.
template <class Scope, class Source, class EachFinalist>
KS_INLINE KthKey refine(Scope& scope, const Source& source, const Bins<Scope::BINS>& bins, Boundary at, int rank,
                        EachFinalist each_finalist) {
  const u32 first_bin = at.bin;
  int earlier = at.above_earlier;
  rank -= at.above;
  if (__builtin_expect(at.members <= FINALISTS, 1)) {
    each_finalist([&](float score, int position) { scope.add_finalist(key_of(score, position), at); });
  } else {
    Key low = 0, high = ~Key(0);
    const auto each_member = [&](auto visit) {
      each_in_bin(source, bins, first_bin, [&](float score, int position) {
        const Key key = key_of(score, position);
        if (low <= key && key <= high) visit(key);
      });
    };
    do {
      Key least = ~Key(0), most = 0;
      each_member([&](Key key) { least = key < least ? key : least, most = key > most ? key : most; });
      scope.extremes(least, most);
      low = least, high = most;
      const int shift = max(0, __clzll(Scope::BINS - 1) - __clzll(high - low));
      each_member([&](Key key) { histogram_add(int((high - key) >> shift)); });
      at = scope.locate(rank);
      rank -= at.above;
      earlier += at.above_earlier;
      high -= Key(at.bin) << shift;
      if ((high - low) >> shift) low = high - (Key(1) << shift) + 1;
    } while (at.members > FINALISTS);
    each_member([&](Key key) { scope.add_finalist(key, at); });
  }
  return {scope.find_kth(at.members, rank), earlier, int(at.members_earlier)};
}
