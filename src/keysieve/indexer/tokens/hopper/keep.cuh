// What becomes of scores. A thread has two of each tile for a row: those at `position` and `position + 8`.
#pragma once
#include "work.cuh"

// Writes them all.
struct RowWriter {
  char* line;

  KS_INLINE void open(const Params& p, int row, int) {
    line = p.out.at(MODE == Mode::redo ? ptx::cluster_index() : row);
  }
  KS_INLINE void close(const Params&) {}

  KS_INLINE void keep(const Params& p, int position, int limit, float first, float second) {
    float* to = reinterpret_cast<float*>(line) + position;
    if (position < limit) to[0] = first;
    if (position + 8 < limit) to[8] = second;
  }
};

// Of a long row, appends those that pass its gate to its candidates, in any order. The room for one tile's scores is
// claimed then, but filled only after the next tile, so that nothing waits for the claim.
//
// A score equal to the gate's passes up to the end of that sample's stratum. So what passes is the head of the row's
// order, and ties cannot flood the list.
struct RowGate {
  RowWriter whole;
  float gate, held[2];
  int ties_end;
  u32 held_position, place;  // bit 30 + i of `held_position` says whether held[i] passed

  KS_INLINE Candidate* candidates() const { return reinterpret_cast<Candidate*>(whole.line); }

  KS_INLINE void lower_to(float score, int end) {
    if (score < gate || (score == gate && end > ties_end)) gate = score, ties_end = end;
  }

  // The eight lanes that share a row look at an eighth of its best samples each.
  KS_INLINE void open(const Params& p, int row, int keys) {
    whole.line = reinterpret_cast<char*>(p.candidates.line(row));
    held_position = 0, gate = -minus_infinity(), ties_end = 0;
#pragma unroll 4
    for (int i = warp::lane() / 4; keys > p.longest_whole && i < p.gate_rank; i += 8)
      lower_to(fmaxf(p.best_samples.line(row)[i], minus_infinity()), (p.best_strata.line(row)[i] + 1) * SAMPLE_STRIDE);
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2)
      lower_to(across_lanes(gate, mask), warp::from_lane(ties_end, warp::lane() ^ mask));
  }

  KS_INLINE void close(const Params& p) {
    const int position = held_position & 0x3fffffff, both = held_position >> 30 == 3;
    Candidate* to = candidates() + 1 + place;
    const bool fits = place + 2 < u32(p.room);
    if (fits && held_position >> 30 & 1) to[0] = {held[0], position};
    if (fits && held_position >> 31) to[both] = {held[1], position + 8};
  }

  KS_INLINE bool passes(float score, int position) const {
    return score > gate || (fmaxf(score, minus_infinity()) == gate && position < ties_end);
  }

  KS_INLINE void keep(const Params& p, int position, int limit, float first, float second) {
    if (limit <= p.longest_whole) return whole.keep(p, position, limit, first, second);
    if (first < gate && second < gate && held_position >> 30 == 0) return;
    close(p);
    held[0] = first, held[1] = second;
    const u32 a = passes(first, position) && position < limit, b = passes(second, position) && position + 8 < limit;
    held_position = position | a << 30 | b << 31;
    ptx::claim_if(a | b, place, reinterpret_cast<u32*>(candidates()), a + b);
  }
};

template <Mode>
struct KeeperOf {
  using Type = RowWriter;
};

template <>
struct KeeperOf<Mode::gated> {
  using Type = RowGate;
};

// Tells the selection about each row, and clears its count for the gated launch that follows a sample.
KS_INLINE void report_rows(const Params& p) {
#pragma unroll 1
  for (int row = blockIdx.x * 32 + warp::lane(); row < p.count; row += gridDim.x * 32) {
    const int request = p.batch.request_of(p.offset + row), seen = p.batch.keys_seen(p.offset + row, request);
    p.row_requests[row] = max(request, 0);
    p.row_lengths[row] = MODE == Mode::sample ? keys_to_score(p, p.offset + row, request) : seen;
    if (MODE == Mode::sample) *p.candidates.line(row) = {};
  }
}

// Writes -inf for the keys that rows do not see. A warp takes a span of one row at a time.
KS_INLINE void fill_unseen(const Params& p) {
  constexpr int SPAN = 4096, WARPS = THREADS / 32;
  const u32 spans = (u32(p.batch.capacity) + SPAN - 1) / SPAN;
#pragma unroll 1
  for (u32 unit = blockIdx.x * WARPS + warp::index(); unit < p.count * spans; unit += gridDim.x * WARPS) {
    const int row = unit / spans, begin = unit % spans * SPAN, end = min(begin + SPAN, int(p.batch.capacity));
    const int seen = p.batch.keys_seen(p.offset + row, p.batch.request_of(p.offset + row));
#pragma unroll 1
    for (int position = max(begin, seen) + warp::lane(); position < end; position += 32)
      reinterpret_cast<float*>(p.out.at(row))[position] = minus_infinity();
  }
}
