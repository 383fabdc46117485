// Guessing a threshold that a little over k entries of a long row pass, from a sample and a hint.
// A guess is verified afterwards, so nothing here can change a result.
#pragma once
#include "kernels/topk/refine.cuh"

// The survivors that a guess may plan for. In a cluster they seldom all fall to one CTA.
constexpr int ROOM = CLUSTER > 1 ? 2 * LIST : LIST;

// The row is cutoff into equal strata, and one vector is drawn from each. Its place in the stratum is a
// fixed hash, so that periodic rows do not fool it and every CTA of a cluster draws the same sample.
struct Sample {
  const Row& row;
  int per_thread_log2 = 0;

  KS_INLINE Sample(const Row& row_, int k) : row(row_) {
    // Sample densely enough that the guess's error fits in the room beyond k.
    const int sparsest = (ROOM - k) / ROOM_PER_SAMPLE * 4 * THREADS;
    if (SAMPLE_VECTORS > 1 && row.length > sparsest) per_thread_log2 = 1;
    if (SAMPLE_VECTORS > 2 && row.length > 2 * sparsest) per_thread_log2 = 2;
  }

  KS_INLINE int per_thread() const { return 1 << per_thread_log2; }
  KS_INLINE u32 strata() const { return THREADS << per_thread_log2; }
  KS_INLINE int size() const { return 4 * strata(); }
  KS_INLINE u32 stratum(int j) const { return threadIdx.x + j * THREADS; }

  KS_INLINE int position(u32 stratum) const {
    const u32 vectors = row.length / 4;
    const u32 hash = hash_of(stratum);
    return 4 *
           ((stratum * vectors / THREADS >> per_thread_log2) + __umulhi(hash, vectors / THREADS >> per_thread_log2));
  }

  KS_INLINE u32 stratum_of(int position) const { return ((position / 4 + 1) * strata() - 1) / u32(row.length / 4); }

  template <class Visit>
  KS_INLINE void each(Visit visit) const {
#pragma unroll 1
    for (int j = 0; j < per_thread(); ++j) row.each_in_vector(position(stratum(j)), row.length, visit);
  }

  KS_INLINE float expected_winners(int k) const { return __fdividef(float(k) * size(), row.length); }

  // The sample's rank to threshold at: four standard deviations past the winners that it should hold,
  // or half way to the room's end if that is nearer.
  KS_INLINE int threshold_rank(int k) const {
    constexpr float DEVIATIONS = 4.0f, SPARE = 3.0f, NEARLY_HALF = 0.48f;
    const float mean = expected_winners(k);
    return int(
        fminf(mean + DEVIATIONS * mean * rsqrtf(mean) + SPARE, __fdividef(mean * NEARLY_HALF * (k + ROOM), k) + 1.0f));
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
KS_INLINE Extent extent_of(Cta& cta, const Source& source) {
  Extent mine;
  source.each([&](float score, int) { mine.add(score); });
  return cta.extent(mine);
}

struct Guess {
  Cutoff threshold;
  float ceiling;  // a score that the k-th best is unlikely to exceed
};

// A thread's run of the hint. Scattered reads are slow, so one score stands for the whole run.
//
// Counting these, with the sampled scores that the hint does not name, estimates the row's histogram whatever the hint
// holds. The more winners the hint names, the less is left to chance.
struct HintRun {
  u32 count = 0;
  Bits score = 0;

  // Also marks the sampled scores that the run names. A barrier must come before `names`.
  KS_INLINE HintRun(const Params& p, const Sample& sample) {
    if (!HINTED) return;
    const Row& row = sample.row;
    const u32 hint_row = p.rows_per_hint ? row.index / u32(p.rows_per_hint) : row.request;
    const bool worth_reading = hint_row < u32(p.hint_rows) && row.length >= HINT_FROM_LENGTH_PER_K * p.k;
    const u32 size = worth_reading ? p.k : 0, run = (size + THREADS - 1) / THREADS;
    const u32 shift = p.hint_shifts.at(row.index, p.hint_shift);
    const int* hint = p.hint.row_ptr(hint_row);
    int previous = -1;
#pragma unroll 1
    for (u32 i = threadIdx.x * run; i < min((threadIdx.x + 1) * run, size); ++i) {
      const int entry = ptx::load_once(hint + i);  // another row may be overwriting it
      const u32 position = entry + shift;
      if (entry <= previous || position >= u32(row.length)) continue;  // padding, repeats and strays
      previous = entry;
      if (count++ == 0) score = row.scores[position];
      const u32 stratum = sample.stratum_of(position), within = position - sample.position(stratum);
      if (stratum < sample.strata() && within < 4)
        atomicOr(smem().hinted + stratum / 8, 1u << (stratum % 8 * 4 + within));
    }
  }

  static KS_INLINE bool names(int index) { return HINTED && smem().hinted[index / 32] >> index % 32 & 1; }
};

// Guesses the threshold that `rank` of the sampled scores pass, as the lower edge of a histogram bin.
// Returns false if that bin is too crowded for its edge to do.
KS_INLINE bool guess_by_bins(const Params& p, Cta& cta, const Drawn& drawn, const HintRun& hint, Extent extent,
                             int rank, Guess& guess) {
  const Sample& sample = drawn.sample;
  const Bins<Cta::BINS> bins(extent.low, extent.high);
  const u32 weight = HINTED ? (sample.row.length + sample.size() / 2) / sample.size() : 1;
  if (hint.count) histogram_add(bins.of(decode(hint.score)), hint.count);
  drawn.each([&](float score, int index) {
    if (!HintRun::names(index)) histogram_add(bins.of(score), weight);
  });
  const float winners = sample.expected_winners(p.k);
  const Boundary at = cta.locate(rank * weight, max(1, min(int(winners) / 4, rank)) * weight);
  if (at.total < rank * weight || at.members > (rank / 8 + 2) * weight || at.bin == Cta::BINS - 1) return false;
  const float threshold = bins.score_at(at.bin + 0.55f), sure = bins.score_at(smem().marked_bin - 0.5f);
  guess = {{threshold, sample.row.length}, winners < 8.0f ? fmaf(sure - threshold, 0.5f, sure) : sure};
  return true;
}

// The exact cutoff of rank `rank` in a source, through bins that span `extent`.
template <class Scope, class Source>
KS_INLINE Guess guess_exactly(Scope& scope, const Source& source, Extent extent, int rank) {
  const Bins<Scope::BINS> bins(extent.low, extent.high);
  const Boundary at = build_histogram(scope, source, bins, rank);
  const auto each_finalist = [&](auto visit) { each_in_bin(source, bins, at.bin, visit); };
  return {refine(scope, source, bins, at, rank, each_finalist).cutoff, extent.high};
}
