// What plan.py fixes at compile time, and the types of the parameters that launch.py declares.
#pragma once
#include "kernels/include/params.cuh"

enum class Format { fp32, bf16, fp16 };

// The rows that a launch takes. Outliers are rows so much longer than the rest that they would finish last.
// After a filtering scorer, long rows come as lists of survivors, and those that fall back lie in a cluster's buffer.
// Without clusters, one launch has several CTAs `marking` what passes in each long row, and the next finds it `marked`.
enum class Share { all, outliers, others, filtered, fallback, marking, marked };

constexpr Format FORMAT = Format::KS_FORMAT;
constexpr int THREADS = KS_THREADS;
constexpr int CLUSTER = KS_CLUSTER;  // CTAs that can work on one row together
constexpr Share SHARE = Share::KS_SHARE;
constexpr int LIST = KS_LIST;               // survivors that a CTA can hold; 0 if no row is longer than a tile
constexpr int SAMPLE_VECTORS = KS_SAMPLE;   // the most vectors that a thread samples
constexpr bool GUESS = KS_GUESS;            // without it, every long row takes the full radix select
constexpr bool PLAIN_ROWS = KS_PLAIN_ROWS;  // no `starts`, and `lengths` and `requests` are int32 if given
constexpr int ROOM_PER_SAMPLE = KS_ROOM_PER_SAMPLE;
constexpr bool HINTED = KS_HINTED;
constexpr int HINT_FROM_LENGTH_PER_K = KS_HINT_FROM_LENGTH_PER_K;
constexpr bool EVICT_FIRST = KS_EVICT_FIRST;  // for scores too many to be in L2
constexpr bool PDL = KS_PDL;
constexpr bool RELEASE_WHEN_SELECTED = KS_RELEASE_WHEN_SELECTED;  // the next kernel may start once the cutoff is known
constexpr bool WRITE_POSITIONS = KS_POSITIONS;
constexpr bool OFFSETS = KS_OFFSETS;  // an int32 for each row, added to its positions
constexpr bool WRITE_SLOTS = KS_SLOTS;
constexpr bool WRITE_SCORES = KS_SCORES;
using PageId = KS_PAGE_ID;

constexpr int WARPS = THREADS / 32;
constexpr int WARP_SPAN = 512;  // a warp holds this many consecutive scores: 4 vectors of 4 in each lane
constexpr int TILE = WARPS * WARP_SPAN;
constexpr int FINALISTS = THREADS < 256 ? THREADS : 256;  // the most entries ranked by comparing all pairs

// An optional int32 or int64 value for each row.
struct PerRow {
  const char* data;
  i64 stride_bytes;
  i64 wide;

  template <class T>
  KS_INLINE T as(u32 row, T absent) const {
    return data ? *reinterpret_cast<const T*>(data + row * stride_bytes) : absent;
  }

  // An int64 value saturates.
  KS_INLINE int at(u32 row, int absent) const {
    if (!wide) return as(row, absent);
    const i64 value = as<i64>(row, absent);
    return value == int(value) ? int(value) : int(value >> 63) ^ 0x7fffffff;
  }
};

template <Format>
struct Storage {
  using Bits = u16;
  using Vector = uint2;
};

template <>
struct Storage<Format::fp32> {
  using Bits = u32;
  using Vector = uint4;
};

using Bits = Storage<FORMAT>::Bits;      // one score
using Vector = Storage<FORMAT>::Vector;  // four scores

KS_HOST_STRUCT(Params, TOPK);
