// Folds a row's heads into 8 e4m3 columns, so that for every key, with x = column · key and in the row's own unit:
//   Σ over heads of weight · relu(q · key)  ≤  |x₀| + … + |x₅| + x₆ + x₇ + margin · ‖key‖
// That holds for both sides as the tensor cores compute them; docs/pruning.md derives it. Each warp takes a row.
// For bf16 keys the columns are stored in bf16, and each head is first brought to the size of e4m3 codes.
#include "kernels/sm90/pruning/probes.cuh"
#include "kernels/sm90/pruning/samples.cuh"

struct Folder : Heads {
  using Heads::Heads;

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
      const bool active = sum_of_quad(x[0] + x[1]) > 0.0f;
      if (lane % 4 == 0) s.active[head] = active;
    });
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
  KS_INLINE float lowered(float threshold) const {
    return (threshold - 0x1p-20f * fabsf(threshold) - TINY) * inverse - TINY;
  }

  KS_INLINE RowBound fold() {
    const Probes probes(p, row);
    float margin = measure();
    const BestSamples samples(p, row);
    const float loose = lowered(samples.worst(p.threshold_rank)), tight = lowered(samples.worst(p.tight_rank));
    if (!(size > 1.0f / SAFE && size < SAFE && fabsf(loose) + fabsf(tight) < -minus_infinity())) return {};
    find_active(probes.sums()), cluster();
    margin += make_columns();
    const Octet columns = Octet::of_codes(s.columns[quad]);
    share_out(columns);
    margin = (margin + spread() + sum_over_lanes<4>(mma_error(columns))) * (1.0f + 0x1p-6f);  // for its own rounding
    if (!(margin < SAFE)) return {};
    const u32 room = min(int(p.list_room), p.row_lengths[row] * SAMPLE_STRIDE / 100 * KS_LIST_PERCENT);
    const bool promising = probes.mostly_fail(columns, margin, tight);
    if (promising) samples.tighten(p);
    return {margin, promising ? tight : loose, room, promising};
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
