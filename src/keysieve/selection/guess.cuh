// Guessing a gate that a little over k entries of a long row pass, from a sample and a hint.
// A guess is verified afterwards, so nothing here can change a result.
#pragma once
#include "refine.cuh"

// The survivors that a guess may plan for. In a cluster they seldom all fall to one block.
constexpr int ROOM = CLUSTER > 1 && !POOLED ? 2 * LIST : LIST;

// The row is cut into equal strata, and one vector is drawn from each. Its place in the stratum is a
// fixed hash, so that periodic rows do not fool it and every block of a cluster draws the same sample.
struct Sample {
  const Row& row;
  int per_thread_log2 = 0;

  KS_INLINE Sample(const Row& row_, int k) : row(row_) {
    // Sample densely enough that the guess's error fits in the room beyond k.
    const int sparsest = (ROOM - k) / 48 * 4 * THREADS;
    if (SAMPLE_VECTORS > 1 && row.length > sparsest) per_thread_log2 = 1;
    if (SAMPLE_VECTORS > 2 && row.length > 2 * sparsest) per_thread_log2 = 2;
  }

  KS_INLINE int per_thread() const { return 1 << per_thread_log2; }
  KS_INLINE u32 strata() const { return THREADS << per_thread_log2; }
  KS_INLINE int size() const { return 4 * strata(); }
  KS_INLINE u32 stratum(int j) const { return threadIdx.x + j * THREADS; }

  KS_INLINE int position(u32 stratum) const {
    const u32 vectors = row.length / 4;
    u32 hash = (stratum + 1) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return 4 * ((stratum * vectors / THREADS >> per_thread_log2) + __umulhi(hash, vectors / THREADS >> per_thread_log2));
  }

  KS_INLINE u32 stratum_of(int position) const { return ((position / 4 + 1) * strata() - 1) / u32(row.length / 4); }

  template <class Visit>
  KS_INLINE void each(Visit visit) const {
#pragma unroll 1
    for (int j = 0; j < per_thread(); ++j) row.each_in_vector(position(stratum(j)), row.length, visit);
  }

  // The sample's rank to gate at: four standard deviations past the winners that it should hold,
  // or half way to the room's end if that is nearer.
  KS_INLINE float expected_winners(int k) const { return __fdividef(float(k) * size(), row.length); }

  KS_INLINE int gate_rank(int k) const {
    const float mean = expected_winners(k);
    return int(fminf(mean + 4.0f * mean * rsqrtf(mean) + 3.0f, __fdividef(mean * 0.48f * (k + ROOM), k) + 1.0f));
  }
};

// A sample's scores, in registers.
struct Drawn {
  const Sample& sample;
  Vector vectors[SAMPLE_VECTORS];

  KS_INLINE Drawn(const Sample& sample_) : sample(sample_) {
#pragma unroll
    for (int j = 0; j < SAMPLE_VECTORS; ++j) {
      if (j < sample.per_thread()) vectors[j] = sample.row.vector(sample.position(sample.stratum(j)));
    }
  }

  // Calls `visit(score, index in the sample)`.
  template <class Visit>
  KS_INLINE void each(Visit visit) const {
#pragma unroll
    for (int j = 0; j < SAMPLE_VECTORS; ++j) {
      if (j >= sample.per_thread()) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(element(vectors[j], i), 4 * sample.stratum(j) + i);
    }
  }
};

template <class Source>
KS_INLINE Extent extent_of(Block& block, const Source& source) {
  Extent mine;
  source.each([&](float score, int) { mine.add(score); });
  return block.extent(mine);
}

struct Guess {
  Cut gate;
  float ceiling;  // a score that the k-th best is unlikely to exceed
};

// Tallies each hinted score once, and each sampled score that the hint does not name `weight` times.
// That estimates the row's histogram without bias whatever the hint holds, and the more winners the
// hint names, the less is left to chance.
KS_INLINE void tally_with_hint(const Params& p, const Drawn& drawn, const Bins<Block::BINS>& bins, u32 weight) {
  const Sample& sample = drawn.sample;
  const Row& row = sample.row;
  u32* hinted = shared().hinted;
  if (threadIdx.x < THREADS / 2) hinted[threadIdx.x] = 0;
  __syncthreads();
  const u32 line = p.rows_per_hint ? row.index / u32(p.rows_per_hint) : row.request;
  const int count = line < u32(p.hint_lines) ? int(p.k) : 0;
  const u32 shift = u32(p.hint_shifts.at(row.index, p.hint_shift));
  const int* hint = p.hint.line(line);
  constexpr int AT_ONCE = 4;
#pragma unroll 1
  for (int base = threadIdx.x; base < count; base += AT_ONCE * THREADS) {
    u32 positions[AT_ONCE];
    Bits scores[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const int i = min(base + n * THREADS, count - 1), entry = hint[i];
      const bool fresh = base + n * THREADS < count && entry >= 0 && (i == 0 || entry != hint[i - 1]);
      positions[n] = fresh ? entry + shift : ~0u;
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) scores[n] = positions[n] < u32(row.length) ? row.scores[positions[n]] : 0;
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      if (positions[n] >= u32(row.length)) continue;
      tally(bins.of(decode(scores[n])));
      const u32 stratum = sample.stratum_of(positions[n]), i = positions[n] - sample.position(stratum);
      if (stratum < sample.strata() && i < 4) atomicOr(hinted + stratum / 8, 1u << (stratum % 8 * 4 + i));
    }
  }
  __syncthreads();
  drawn.each([&](float score, int index) {
    if (!(hinted[index / 32] >> index % 32 & 1)) tally(bins.of(score), weight);
  });
}

// Guesses the gate that `rank` of the sampled scores pass, as the lower edge of a histogram bin.
// Returns false if that bin is too crowded for its edge to do.
KS_INLINE bool guess_by_bins(const Params& p, Block& block, const Drawn& drawn, int rank, bool use_hint, Guess& guess) {
  const Sample& sample = drawn.sample;
  const Extent extent = extent_of(block, drawn);
  const Bins<Block::BINS> bins(extent.low, extent.high);
  const u32 weight = use_hint ? (sample.row.length + sample.size() / 2) / sample.size() : 1;
  if (use_hint) {
    tally_with_hint(p, drawn, bins, weight);
  } else {
    drawn.each([&](float score, int) { tally(bins.of(score)); });
  }
  const float winners = sample.expected_winners(p.k);
  const Boundary at = block.locate(rank * weight, max(1, min(int(winners) / 4, rank)) * weight);
  if (at.total < rank * weight || at.members > (rank / 8 + 2) * weight || at.bin == Block::BINS - 1) return false;
  const float gate = bins.score_at(at.bin + 0.55f), sure = bins.score_at(shared().marked_bin - 0.5f);
  guess = {{gate, sample.row.length}, winners < 8.0f ? fmaf(sure - gate, 0.5f, sure) : sure};
  return true;
}

// The exact cut of rank `rank` in a source, through bins that span `extent`.
template <class Team, class Source>
KS_INLINE Guess guess_exactly(Team& team, const Source& source, Extent extent, int rank) {
  const Bins<Team::BINS> bins(extent.low, extent.high);
  return {refine(team, source, bins, survey(team, source, bins, rank), rank).cut, extent.high};
}
