// The epilogues. A thread has two scores of each tile for each of its LANE_ROWS rows: at `position` and `position + 8`.
#pragma once
#include "kernels/sm90/token_scores/storage.cuh"

KS_INLINE void store_pair(void* out, int position, int limit, float first, float second) {
  float* to = static_cast<float*>(out) + position;
  if (position < limit) to[0] = first;
  if (position + 8 < limit) to[8] = second;
}

// Writes them all.
struct StoreScores {
  char* outs[LANE_ROWS];

  KS_INLINE void open(const Params& p, int n, int row, int) {
    outs[n] = p.out.at(MODE == Mode::fallback ? ptx::cluster_index() : row);
  }

  KS_INLINE void store(const Params&, int n, int position, int limit, float first, float second) {
    store_pair(outs[n], position, limit, first, second);
  }

  KS_INLINE void set_period(const Params&, int) {}
  KS_INLINE void note_tile(u32, int) {}
  KS_INLINE void flush_if_due(const Params&, int) {}
  KS_INLINE void flush(const Params&) {}
};

// Writes each row's span, where it lies or from column 0.
struct StoreSpans : StoreScores {
  int firsts[LANE_ROWS];

  KS_INLINE void open(const Params& p, int n, int row, int) {
    firsts[n] = first_key(p, row), outs[n] = p.out.at(row) - (p.from_start ? sizeof(float) * firsts[n] : 0);
  }

  KS_INLINE void store(const Params&, int n, int position, int limit, float first, float second) {
    float* to = reinterpret_cast<float*>(outs[n]) + position;
    if (position >= firsts[n] && position < limit) to[0] = first;
    if (position + 8 >= firsts[n] && position + 8 < limit) to[8] = second;
  }
};

// A score equal to the threshold's passes up to the end of that sample's stratum. So what passes is the head of the
// row's order, and ties cannot flood the list.
struct Threshold {
  float score;
  int ties_end;

  KS_INLINE void lower_to(float other, int end) {
    if (other < score || (other == score && end > ties_end)) score = other, ties_end = end;
  }

  // The eight lanes that share a row look at an eighth of its best samples each.
  KS_INLINE void read(const Params& p, int row, bool wanted) {
    score = -minus_infinity(), ties_end = 0;
#pragma unroll 4
    for (int i = warp::lane() / 4; wanted && i < p.threshold_rank; i += 8)
      lower_to(fmaxf(p.best_samples.row_ptr(row)[i], minus_infinity()),
               (p.best_strata.row_ptr(row)[i] + 1) * SAMPLE_STRIDE);
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) lower_to(shfl_xor(score, mask), warp::shfl(ties_end, warp::lane() ^ mask));
  }

  KS_INLINE bool passes(float value, int position) const {
    return (value > score) | ((fmaxf(value, minus_infinity()) == score) & (position < ties_end));
  }
};

// Writes short rows whole. Of a long one it appends what passes the threshold to the candidates, in any order. A thread
// collects those in its own staging buffer in shared memory, so that it seldom waits for the atomic that claims room.
struct ThresholdFilter {
  int first_row;
  Threshold thresholds[LANE_ROWS];
  u32 ends[LANE_ROWS];  // the shared address behind each staging buffer's last entry
  int period_mask;

  KS_INLINE Candidate* candidates_of(const Params& p, int n) const { return p.candidates.row_ptr(first_row + n); }
  static KS_INLINE Candidate* staging(int n) {
    return smem().staging_buffers() + (n * CONSUMER_THREADS + threadIdx.x) * STAGED;
  }
  KS_INLINE u32 count(int n) const { return (ends[n] - ptx::shared_address(staging(n))) / u32(sizeof(Candidate)); }

  KS_INLINE void open(const Params& p, int n, int row, int limit) {
    if (n == 0) first_row = row;
    ends[n] = ptx::shared_address(staging(n));
    thresholds[n].read(p, row, limit > p.longest_whole);
  }

  // A warp that flushes its staging buffers holds up its warpgroup, so all four flush at the same tile, before those
  // should be a quarter full. One in keys / (SAMPLE_STRIDE × rank) scores should pass.
  KS_INLINE void set_period(const Params& p, int keys) {
    const u32 period = u32(max(keys, int(p.longest_whole))) * STAGED / (8 * p.threshold_rank);
    period_mask = ((1 << (31 - __clz(period))) - 1) & -KEYS;
  }

  // `in_stratum` is any position in the stratum of `position`.
  KS_INLINE void push(int n, int position, int in_stratum, int limit, float score) {
    ptx::push_if(thresholds[n].passes(score, in_stratum) & (position < limit), ends[n], __float_as_uint(score),
                 position);
  }

  KS_INLINE void store(const Params& p, int n, int position, int limit, float first, float second) {
    if (limit <= p.longest_whole) return store_pair(candidates_of(p, n), position, limit, first, second);
    push(n, position, position, limit, first), push(n, position + 8, position, limit, second);
  }

  KS_INLINE void note_tile(u32, int) {}

  KS_INLINE void flush_if_due(const Params& p, int position) {
    bool due = (position & period_mask) == 0;
#pragma unroll
    for (int n = 0; n < LANE_ROWS; ++n) due |= ends[n] > ptx::shared_address(staging(n) + STAGED - 2);
    if (__builtin_expect(warp::ballot(due) != 0, 0)) flush(p);
  }

  KS_INLINE void flush(const Params& p) {
    u32 places[LANE_ROWS] = {};
#pragma unroll
    for (int n = 0; n < LANE_ROWS; ++n)
      ptx::claim_if(count(n), places[n], reinterpret_cast<u32*>(candidates_of(p, n)), count(n));
#pragma unroll
    for (int n = 0; n < LANE_ROWS; ++n) {
      Candidate* to = candidates_of(p, n) + 1 + places[n];
      const int fitting = places[n] + count(n) < u32(p.room) ? count(n) : 0;
#pragma unroll 2
      for (int i = 0; i < fitting; ++i) to[i] = staging(n)[i];
      ends[n] = ptx::shared_address(staging(n));
    }
  }
};

template <Mode>
struct EpilogueOf {
  using Type = StoreScores;
};

template <>
struct EpilogueOf<Mode::filtered> {
  using Type = ThresholdFilter;
};

template <>
struct EpilogueOf<Mode::unlisted> : EpilogueOf<Mode::filtered> {};

template <>
struct EpilogueOf<Mode::spans> {
  using Type = StoreSpans;
};

// Tells the selection about each row, and clears its count for the filtered launch that follows a sample.
KS_INLINE void report_rows(const Params& p) {
  if (MODE == Mode::sample && p.any_promising && blockIdx.x + warp::lane() == 0) *p.any_promising = 0;
#pragma unroll 1
  for (int row = blockIdx.x * 32 + warp::lane(); row < p.count; row += gridDim.x * 32) {
    const int request = p.batch.request_of(p.offset + row), seen = p.batch.keys_seen(p.offset + row, request);
    p.row_requests[row] = max(request, 0);
    p.row_lengths[row] = MODE == Mode::sample ? keys_to_score(p, p.offset + row, request) : seen;
    if (MODE == Mode::sample) *p.candidates.row_ptr(row) = {};
  }
}

// Writes -inf for the keys that rows do not see. A warp takes a run of one row at a time.
KS_INLINE void fill_unseen(const Params& p) {
  constexpr int RUN = 4096, WARPS = THREADS / 32;
  const int width = SPANS ? p.width : p.batch.capacity;
  const u32 runs = (u32(width) + RUN - 1) / RUN;
#pragma unroll 1
  for (u32 unit = blockIdx.x * WARPS + warp::index(); unit < p.count * runs; unit += gridDim.x * WARPS) {
    const int row = unit / runs, begin = unit % runs * RUN, end = min(begin + RUN, width);
    const int first = first_key(p, row), shift = p.from_start ? first : 0;
    const int seen = p.batch.keys_seen(p.offset + row, p.batch.request_of(p.offset + row));
    const auto fill = [&](int from, int to) {
#pragma unroll 1
      for (int column = from + warp::lane(); column < to; column += 32)
        reinterpret_cast<float*>(p.out.at(row))[column] = minus_infinity();
    };
    if (SPANS) fill(begin, min(end, first - shift));
    fill(max(begin, seen - shift), end);
  }
}
