// Trying a bound on a few keys.
#pragma once
#include "kernels/sm90/pruning/heads.cuh"

constexpr int PROBES = 32;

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
        const float sum = sum_of_quad(warp::lane() % 4 < FOLDED / 2 ? fabsf(a) + fabsf(b) : a + b);
        const float bound = scale * fmaf(margin, root(sum_of_quad(both[n].squares)), sum);
        passed += __popc(warp::ballot(scale < 0.0f || bound >= threshold)) / 4;
      }
    }
    return 100 * passed <= KS_ROW_PERCENT * PROBES;
  }
};
