// One row's heads, as the warp that folds them reads them.
#pragma once
#include "kernels/sm90/pruning/vectors.cuh"
#include "kernels/sm90/token_scores/format.cuh"

constexpr int WARPS = KS_FOLD_WARPS, COLUMNS = 8, FOLDED = COLUMNS - 2;
constexpr int LANE_HEADS = (HEADS + 31) / 32;
constexpr float LARGEST = 448.0f;                  // in e4m3
constexpr float SAFE = 0x1p60f, TINY = 0x1p-120f;  // far from fp32's limits

struct WarpStorage {
  uint4 columns[COLUMNS][8];
  int order[32 * LANE_HEADS];  // the given heads, those of positive weight first. All else follows that order.
  float units[32 * LANE_HEADS], norms[32 * LANE_HEADS];
  float along[32 *
              LANE_HEADS];  // a head's product with its seed's direction, then with its column, then its share of that
  int owners[32 * LANE_HEADS];  // its column
  int active[32 * LANE_HEADS];
  float halves[32 * LANE_HEADS];  // of its weight, if that is positive
  int vote;
};

using SharedStorage = WarpStorage[WARPS];
static_assert(sizeof(SharedStorage) == KS_FOLD_BYTES, "the plan has another shared memory layout");

KS_INLINE Octet as_stored(const void* vector) { return FP8 ? Octet::of_codes(vector) : Octet::of_bf16(vector); }

// The most that the scorer's product of a quad's vector with a key is off by, over the key's norm. An FP8 MMA truncates
// 32 products and the sum so far to 13 bits of the largest, and then its result. The last term covers fp32's rounding,
// and alone it is more than the MMAs in bf16 lose.
KS_INLINE float mma_error(const Octet& vectors) {
  const float own = vectors.squares, other = shfl_xor(own, 1), far = shfl_xor(own + other, 2);
  const float before = (warp::lane() & 1 ? other : 0.0f) + (warp::lane() & 2 ? far : 0.0f);
  const float largest = root(fmaxf(before, fminf(own, LARGEST * LARGEST)));
  return 0x1p-13f * ((FP8 ? 33.0f * sum_of_quad(largest) : 0.0f) + 5.0f * root(own + other + far));
}

struct Heads {
  const Params& p;
  const int row, lane = warp::lane(), quad = lane / 4;
  WarpStorage& s = ptx::shared_memory<SharedStorage>()[warp::index()];
  float weights[LANE_HEADS];  // of heads `lane` and `lane + 32`
  float size, inverse;        // of the row's unit
  int positives = 0, end;     // the latter rounds them up to a whole MMA

  KS_INLINE Heads(const Params& p_, int row_) : p(p_), row(row_) {}

  // Heads that are not given repeat the last, with no weight.
  KS_INLINE const char* query(int head) const { return p.q.at(row, min(s.order[head], GIVEN_HEADS - 1)); }
  KS_INLINE Octet heads(int first) const { return as_stored(query(first + quad)); }

  KS_INLINE float given_weight(int given) const {
    return given < GIVEN_HEADS ? reinterpret_cast<const float*>(p.weights.at(row))[given] : 0.0f;
  }

  // Returns whether a few of the positive heads stand out by their weights.
  KS_INLINE bool sort_heads() {
    float sum = 0.0f, largest = 0.0f;
#pragma unroll
    for (int n = 0, others = 0; n < LANE_HEADS; ++n) {
      const float weight = given_weight(32 * n + lane);
      const u32 votes = warp::ballot(weight > 0.0f), below = __popc(votes & ((1u << lane) - 1));
      const int last = min(HEADS, 32 * LANE_HEADS) - 1, given = 32 * n + lane;
      s.order[given > last ? given : weight > 0.0f ? positives + below : last - others - (lane - below)] = given;
      positives += __popc(votes), others += 32 - __popc(votes);
      sum += fmaxf(weight, 0.0f), largest = fmaxf(largest, weight);
    }
    end = (positives + 15) & -16;
    __syncwarp();
    return positives <= 8 || warp::ballot(3.0f * largest > sum_over_lanes(sum));
  }

  // Whether 16 heads point anywhere near another of the first 8. This is all the time that random rows take.
  KS_INLINE bool are_alike() const {
    const Octet both[] = {heads(0), heads(8)};
    const Products x(both, both[0]);
    const float squares[] = {sum_of_quad(both[0].squares), sum_of_quad(both[1].squares)};
    float explained = 0.0f;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float best = 0.0f;
#pragma unroll
      for (int other = 2 * (lane % 4), e = 0; e < 2; ++e, ++other) {
        const float theirs = __uint_as_float(warp::shfl(__float_as_uint(squares[0]), 4 * other));
        if (other != 8 * n + quad) best = fmaxf(best, __fdividef(x.with[n][e] * x.with[n][e], squares[n] * theirs));
      }
      best = fmaxf(best, shfl_xor(best, 1));
      explained += fmaxf(best, shfl_xor(best, 2));
    }
    return 100.0f * sum_over_lanes<4>(explained) >= 16 * KS_ALIKE_PERCENT;
  }

  KS_INLINE float unit_of(int head) const { return FP8 || head >= HEADS ? 1.0f : s.units[head]; }

  // Chooses the unit, in which no column saturates. Returns the scorer's error.
  KS_INLINE float measure() {
    float error = 0.0f, sum = 0.0f;
#pragma unroll(FP8 ? 8 : 2)
    for (int first = 0; first < HEADS; first += 8) {
      const Octet own = heads(first);
      const float weight = fabsf(given_weight(s.order[first + quad])) * own.unit, norm = root(sum_of_quad(own.squares));
      error += weight * mma_error(own), sum += weight * fminf(norm, LARGEST);
      if (lane % 4 == 0) s.units[first + quad] = own.unit, s.norms[first + quad] = norm;
    }
    __syncwarp();
    size = sum_over_lanes<4>(sum);
    inverse = __uint_as_float((254 << 23) - (__float_as_uint(size / LARGEST) + 0x7fffff & 0x7f800000));
#pragma unroll
    for (int n = 0; n < LANE_HEADS; ++n) {
      const int head = 32 * n + lane;
      weights[n] = given_weight(s.order[head]) * unit_of(head) * inverse,
      s.halves[head] = 0.5f * fmaxf(weights[n], 0.0f);
    }
    __syncwarp();
    return sum_over_lanes<4>(error) * inverse;
  }

  // Calls `visit(head, products)` in each quad for an eighth of heads [begin, until), with this lane's two of their
  // products.
  template <class Visit>
  KS_INLINE void each_head(int begin, int until, const Octet& others, Visit visit) const {
#pragma unroll 1
    for (int first = begin; first < until; first += 16) {
      const Octet both[] = {heads(first), heads(first + 8)};
      const Products x(both, others);
      visit(first + quad, x.with[0]), visit(first + 8 + quad, x.with[1]);
    }
    __syncwarp();
  }

  // Σ over heads of `factor(n, head)` · q, of which each lane gets four dims.
  template <class Factor>
  KS_INLINE void combine(float (&sums)[4], Factor factor) const {
#pragma unroll
    for (int n = 0; n < LANE_HEADS; ++n) {
      const float own = factor(n, 32 * n + lane) / unit_of(32 * n + lane);
#pragma unroll 1
      for (u32 left = warp::ballot(own != 0.0f); left; left &= left - 1) {
        const int from = __ffs(left) - 1;
        const float times = __uint_as_float(warp::shfl(__float_as_uint(own), from));
        if constexpr (FP8) {
          add_codes(sums, times, reinterpret_cast<const u32*>(query(32 * n + from))[lane]);
        } else {
          const uint2 pairs = reinterpret_cast<const uint2*>(query(32 * n + from))[lane];
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[i] = fmaf(times, bf16_at(i < 2 ? pairs.x : pairs.y, i % 2), sums[i]);
        }
      }
    }
  }

  static KS_INLINE void add_codes(float (&sums)[4], float factor, u32 codes) {
    const uint2 pairs = ptx::e4m3_to_fp16(codes);
#pragma unroll
    for (int n = 0; n < 4; ++n)
      sums[n] = fmaf(factor, ptx::half_to_float((n < 2 ? pairs.x : pairs.y) >> 16 * (n % 2)), sums[n]);
  }
};
