// Folds a row's heads into 8 e4m3 columns, so that for every key, with x = column · key and in the row's own unit:
//   Σ over heads of weight · relu(q · key)  ≤  |x₀| + … + |x₅| + x₆ + x₇ + margin · ‖key‖
// That holds for both sides as the tensor cores compute them; docs/pruning.md derives it. Each warp takes a row.
// For bf16 keys the columns are stored in bf16, and each head is first brought to the size of e4m3 codes.
#include "kernels/sm90/pruning/vectors.cuh"
#include "kernels/sm90/token_scores/format.cuh"

constexpr int WARPS = KS_FOLD_WARPS, COLUMNS = 8, FOLDED = COLUMNS - 2, PROBES = 32;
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
  return 0x1p-13f * ((FP8 ? 33.0f * quad_sum(largest) : 0.0f) + 5.0f * root(own + other + far));
}

// Some keys from all over a row, 8 at a time. They guide the bound, which holds whatever they are.
struct Probes {
  const char* keys[PROBES / 8];
  float scales[PROBES / 8];

  KS_INLINE Probes(const Params& p, int row) {
#pragma unroll
    for (int n = 0; n < PROBES / 8; ++n) {
      const u32 probe = 8 * n + warp::lane() / 4, stratum = (2 * probe + 1) * p.row_lengths[row] / (2 * PROBES);
      const u32 position = stratum * SAMPLE_STRIDE + hash_of(row + probe) % SAMPLE_STRIDE, token = position % PAGE_SIZE;
      const Integer id = p.batch.table(p.row_requests[row], position / PAGE_SIZE);
      const char* page = p.cache.row_ptr(is_below(id, p.pages) ? id : 0);
      keys[n] = page + KEY_BYTES * token;
      scales[n] = PACKED ? reinterpret_cast<const float*>(page + SCALES_AT)[token] : plain_scale(p, true);
    }
  }

  KS_INLINE Octet sums() const {
    Octet total;
#pragma unroll
    for (const char* key : keys) total.add(1.0f, as_stored(key));
    return total;
  }

  KS_INLINE bool mostly_fail(const Octet& columns, float margin, float threshold) const {
    int passed = 0;
#pragma unroll
    for (int first = 0; first < PROBES / 8; first += 2) {
      const Octet both[] = {as_stored(keys[first]), as_stored(keys[first + 1])};
      const Products x(both, columns);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const float a = x.with[n][0], b = x.with[n][1], scale = scales[first + n] * both[n].unit;
        const float sum = quad_sum(warp::lane() % 4 < FOLDED / 2 ? fabsf(a) + fabsf(b) : a + b);
        const float bound = scale * fmaf(margin, root(quad_sum(both[n].squares)), sum);
        passed += __popc(warp::ballot(scale < 0.0f || bound >= threshold)) / 4;
      }
    }
    return 100 * passed <= KS_ROW_PERCENT * PROBES;
  }
};

struct Folder {
  const Params& p;
  const int row, lane = warp::lane(), quad = lane / 4;
  WarpStorage& s = ptx::shared_memory<SharedStorage>()[warp::index()];
  float weights[LANE_HEADS];  // of heads `lane` and `lane + 32`
  float size, inverse;        // of the row's unit
  int positives = 0, end;     // the latter rounds them up to a whole MMA

  KS_INLINE Folder(const Params& p_, int row_) : p(p_), row(row_) {}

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
    const float squares[] = {quad_sum(both[0].squares), quad_sum(both[1].squares)};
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
      const float weight = fabsf(given_weight(s.order[first + quad])) * own.unit, norm = root(quad_sum(own.squares));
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

  // Each column's seed is the head that the earlier ones serve worst. A head joins the nearest seed, up to its sign.
  KS_INLINE void cluster() {
#pragma unroll 1
    for (int column = 0; column < FOLDED; ++column) {
      u32 worst = 0;
#pragma unroll
      for (int head = lane; head < HEADS; head += 32) {
        if (head >= end) break;
        const float left = s.halves[head] * (s.norms[head] - (column ? fabsf(s.along[head]) : 0.0f));
        worst = max(worst, __float_as_uint(left) & 0x80000000u - HEADS | head);
      }
      const int seed = warp::reduce_max(worst) % HEADS;
      const float factor = __fdividef(1.0f, s.norms[seed]);
      __syncwarp();
      each_head(0, end, as_stored(query(seed)), [&](int head, const float* x) {
        if (lane % 4 == 0 && (column == 0 || fabsf(x[0] * factor) > fabsf(s.along[head])))
          s.owners[head] = column, s.along[head] = x[0] * factor;
      });
    }
  }

  KS_INLINE void find_active(const Octet& key_sums) {
    each_head(positives & -16, HEADS, key_sums, [&](int head, const float* x) {
      const bool active = quad_sum(x[0] + x[1]) > 0.0f;
      if (lane % 4 == 0) s.active[head] = active;
    });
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

  // Leaves in `sums` what rounding has lost.
  KS_INLINE void store_column(int column, float (&sums)[4]) {
    const u32 codes = ptx::to_e4m3(sums[0], sums[1]) | ptx::to_e4m3(sums[2], sums[3]) << 16;
    reinterpret_cast<u32*>(s.columns[column])[lane] = codes;
    if constexpr (FP8) {
      reinterpret_cast<u32*>(p.out.at(row, column))[lane] = codes;
    } else {
      float v[4] = {};
      add_codes(v, 1.0f, codes);
      reinterpret_cast<uint2*>(p.out.at(row, column))[lane] = {ptx::pack<INPUT>(v[0], v[1]),
                                                               ptx::pack<INPUT>(v[2], v[3])};
    }
    add_codes(sums, -1.0f, codes);
  }

  // Returns the norm of what the last two lack of the linear part.
  KS_INLINE float make_columns() {
#pragma unroll 1
    for (int column = 0; column < FOLDED; ++column) {
      float sums[4] = {};
      combine(sums, [&](int, int head) {
        return s.owners[head] == column ? copysignf(s.halves[head], s.along[head]) : 0.0f;
      });
      store_column(column, sums);
    }
    float sums[4] = {}, lost = TINY;
    combine(sums, [&](int n, int head) { return weights[n] < 0.0f && s.active[head] ? weights[n] : s.halves[head]; });
    store_column(FOLDED, sums), store_column(FOLDED + 1, sums);
    for (float one : sums) lost = fmaf(one, one, lost);
    __syncwarp();
    return root(sum_over_lanes(lost));
  }

  // Σ half · |share| over a column's heads stays at most 1 when the shares are rounded to fp16.
  KS_INLINE void share_out(const Octet& columns) {
    each_head(0, end, columns, [&](int head, const float* x) {
      const int owner = s.owners[head];
      if (owner / 2 == lane % 4) s.along[head] = s.halves[head] == 0.0f ? 0.0f : owner % 2 ? x[1] : x[0];
    });
#pragma unroll 1
    for (int column = 0; column < FOLDED; ++column) {
      float total = TINY;
#pragma unroll
      for (int head = lane; head < HEADS; head += 32)
        total += head < end && s.owners[head] == column ? s.halves[head] * fabsf(s.along[head]) : 0.0f;
      const float factor = __fdividef(1.0f - 0x1p-10f, sum_over_lanes(total));
#pragma unroll
      for (int head = lane; head < HEADS; head += 32) {
        if (head >= end) break;
        const float share = s.along[head] * factor;
        if (s.owners[head] == column)
          s.along[head] = fabsf(share) >= 0x1p-14f && fabsf(share) <= 0x1p15f ? share : 0.0f;
      }
    }
    __syncwarp();
  }

  KS_INLINE Octet remainders(int first) const {
    Octet own = heads(first);
    own.add(-s.along[first + quad], Octet::of_codes(s.columns[s.owners[first + quad]]));
    return own;
  }

  // The most that Σ half · |remainder · key| can be, over the key's norm.
  KS_INLINE float spread() const {
    float sum = TINY;
#pragma unroll 1
    for (int first = 0; first < end; first += 16) {
      const Octet both[] = {remainders(first), remainders(first + 8)};
      const auto add = [&](int other, const Octet& theirs, float times) {
        const Products gram(both, theirs);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const float weight = s.halves[first + n / 2 * 8 + quad] * s.halves[other + 2 * (lane % 4) + n % 2];
          sum = fmaf(times * weight, fabsf(gram.with[n / 2][n % 2]), sum);
        }
      };
      add(first, both[0], 1.0f), add(first + 8, both[1], 1.0f);
#pragma unroll 1
      for (int other = 0; other < first; other += 8) add(other, remainders(other), 2.0f);
    }
    return root(sum_over_lanes(sum));
  }

  // In the row's unit, and lowered by what rounding or underflow may add to a score.
  KS_INLINE float threshold() const {
    float worst = -minus_infinity();
#pragma unroll 1
    for (int n = lane; n < p.threshold_rank; n += 32)
      worst = fminf(worst, fmaxf(p.best_samples.row_ptr(row)[n], minus_infinity()));
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) worst = fminf(worst, shfl_xor(worst, mask));
    return (worst - 0x1p-20f * fabsf(worst) - TINY) * inverse - TINY;
  }

  KS_INLINE RowBound fold() {
    const Probes probes(p, row);
    float margin = measure();
    const float least = threshold();
    if (!(size > 1.0f / SAFE && size < SAFE && fabsf(least) < -minus_infinity())) return {};
    find_active(probes.sums()), cluster();
    margin += make_columns();
    const Octet columns = Octet::of_codes(s.columns[quad]);
    share_out(columns);
    margin = (margin + spread() + sum_over_lanes<4>(mma_error(columns))) * (1.0f + 0x1p-6f);  // for its own rounding
    if (!(margin < SAFE)) return {};
    const u32 room = min(int(p.list_room), p.row_lengths[row] * SAMPLE_STRIDE / 100 * KS_LIST_PERCENT);
    return {margin, least, room, probes.mostly_fail(columns, margin, least)};
  }
};

// A row has a threshold if it has samples. Neighbours share their lists, so a CTA's rows vote on whether to go on.
extern "C" __global__ void __launch_bounds__(32 * WARPS, FP8 ? 4 : 3)
    keysieve_fold_heads(const __grid_constant__ Params p) {
  ptx::pdl_wait();
  const int row = blockIdx.x * WARPS + uniform(warp::index());
  const bool has_threshold = row < p.count && p.row_lengths[row] > 0 && p.pages > 0;
  Folder folder(p, row);
  const int vote = !has_threshold ? 0 : folder.sort_heads() || folder.are_alike() ? 1 : -1;
  if (warp::lane() == 0) folder.s.vote = vote;
  __syncthreads();
  int votes = 0;
  for (const WarpStorage& one : ptx::shared_memory<SharedStorage>()) votes += one.vote;
  const RowBound bound = has_threshold && votes >= 0 ? folder.fold() : RowBound{};
  if (warp::lane() > 0 || row >= p.count) return;
  p.bounds[row] = bound;
  if (bound.promising) *p.any_promising = 1;
}
