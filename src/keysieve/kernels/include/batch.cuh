// A `Batch` as CUDA kernels read it: each row's request and keys, as `reference.rows_of` defines them.
// parameter.py declares its fields.
#pragma once
#include "kernels/include/params.cuh"

using Integer = KS_INTEGER;  // for all of the caller's integer tensors

struct Batch {
  static constexpr int COMPRESSION = KS_COMPRESSION;

  KS_BATCH_FIELDS

  // KS_EVEN_ROWS promises that there are neither `starts` nor `visible`.
  KS_INLINE bool has_starts() const { return !KS_EVEN_ROWS && starts.data; }
  KS_INLINE bool has_visible() const { return !KS_EVEN_ROWS && visible.data; }

  static KS_INLINE Integer clamp(Integer value, Integer most) { return max(Integer(0), min(value, most)); }

  // The first row of a request, or the end of the last.
  KS_INLINE Integer start_of(int request) const { return has_starts() ? starts(request) : request * rows_each; }

  // The last of [low, high] for which `reached` holds, or `low`.
  template <class Reached>
  static KS_INLINE int last_where(int low, int high, Reached reached) {
#pragma unroll 1
    while (low < high) {
      const int middle = low + (high - low + 1) / 2;
      reached(middle) ? low = middle : high = middle - 1;
    }
    return low;
  }

  // -1 if no request owns the row.
  KS_INLINE int request_of(int row) const {
    if (!has_starts()) return u32(row) / u32(rows_each);
    const int request = last_where(-1, requests, [&](int r) { return starts(r) <= row; });
    return request < requests ? request : -1;
  }

  KS_INLINE int keys_seen(int row, int request) const {
    if (!KS_EVEN_ROWS && request < 0) return 0;
    if (has_visible()) return clamp(visible(row), capacity);
    const Integer most = min((capacity + i64(1)) * COMPRESSION - 1, i64(~0ull >> (65 - 8 * sizeof(Integer))));
    const Integer later = max(start_of(request + 1), Integer(row + 1)) - (row + 1);
    return max(clamp(lengths(request), most) - later, Integer(0)) / u32(COMPRESSION);
  }
};
