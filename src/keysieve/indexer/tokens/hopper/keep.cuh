// What becomes of scores. A thread has two of each tile for a row: those at `position` and `position + 8`.
#pragma once
#include "work.cuh"

// Writes them all.
struct RowWriter {
  char* line;

  KS_INLINE void open(const Params& p, int row, bool) { line = p.out.at(row); }
  KS_INLINE void close(const Params&) {}

  KS_INLINE void keep(const Params& p, int position, int limit, float first, float second) {
    float* to = reinterpret_cast<float*>(line) + position;
    if (position < limit) to[0] = first;
    if (position + 8 < limit) to[8] = second;
  }
};

// Appends those that reach the row's gate to its candidates, in any order. The room for one tile's scores is
// claimed then, but filled only after the next tile, so that nothing waits for the claim.
struct RowGate {
  int row;
  float gate, held[2];
  u32 held_position, place;  // bit 30 + i of `held_position` says whether held[i] passed

  // The eight lanes that share a row look at an eighth of its entries each.
  KS_INLINE void open(const Params& p, int row_, bool real) {
    row = row_, held_position = 0, gate = -minus_infinity();
#pragma unroll 4
    for (int i = warp::lane() / 4; real && i < p.gate_rank; i += 8)
      gate = fminf(gate, fmaxf(p.gates.line(row)[i], minus_infinity()));
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) gate = fminf(gate, across_lanes(gate, mask));
  }

  KS_INLINE void close(const Params& p) {
    const int position = held_position & 0x3fffffff, both = held_position >> 30 == 3;
    Candidate* to = p.candidates.line(row) + 1 + place;
    const bool fits = place + 2 < u32(p.room);
    if (fits && held_position >> 30 & 1) to[0] = {held[0], position};
    if (fits && held_position >> 31) to[both] = {held[1], position + 8};
  }

  KS_INLINE void keep(const Params& p, int position, int limit, float first, float second) {
    if (first < gate && second < gate && held_position >> 30 == 0) return;
    close(p);
    held[0] = fmaxf(first, minus_infinity()), held[1] = fmaxf(second, minus_infinity());
    const u32 a = held[0] >= gate && position < limit, b = held[1] >= gate && position + 8 < limit;
    held_position = position | a << 30 | b << 31;
    ptx::claim_if(a | b, place, reinterpret_cast<u32*>(p.candidates.line(row)), a + b);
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
