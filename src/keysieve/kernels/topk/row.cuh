// One row of scores in global memory, and the ways to read it.
#pragma once
#include "kernels/topk/order.cuh"

constexpr Bits MINUS_INFINITY_BITS = FORMAT == Format::fp32   ? Bits(0xff800000u)
                                     : FORMAT == Format::bf16 ? 0xff80
                                                              : 0xfc00;

KS_INLINE float decode(u32 bits) {
  if constexpr (FORMAT == Format::fp32) return __uint_as_float(bits);
  if constexpr (FORMAT == Format::bf16) return __uint_as_float(bits << 16);
  return ptx::half_to_float(u16(bits));
}

KS_INLINE float element(const uint4& v, int i) { return decode(i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w); }
KS_INLINE float element(const uint2& v, int i) { return decode((i < 2 ? v.x : v.y) >> (i % 2 * 16)); }
KS_INLINE void pack(uint4& v, const u32 (&bits)[4]) { v = {bits[0], bits[1], bits[2], bits[3]}; }
KS_INLINE void pack(uint2& v, const u32 (&bits)[4]) { v = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16}; }

// Up to four scores from any address, followed by -inf.
KS_INLINE Vector load_some(const Bits* from, int count) {
  u32 bits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = i < count ? from[i] : MINUS_INFINITY_BITS;
  Vector v;
  pack(v, bits);
  return v;
}

// One of four values, by the low two bits of `index`.
template <class T>
KS_INLINE T pick(int index, T a, T b, T c, T d) {
  const T low = index & 1 ? b : a, high = index & 1 ? d : c;
  return index & 2 ? high : low;
}

struct Row {
  const Bits* scores;
  int index, request, length;

  KS_INLINE Row(const Params& p, int row) : index(row) {
    const int wanted = PLAIN_ROWS ? p.lengths.as<int>(row, p.width) : p.lengths.at(row, p.width);
    const int start = PLAIN_ROWS ? 0 : max(0, min(p.starts.at(row, 0), int(p.width)));
    const int table_row = PLAIN_ROWS ? p.requests.as(row, row) : p.requests.at(row, row);
    const bool has_request = p.table_rows == 0 || u32(table_row) < u32(p.table_rows);
    scores = ptx::pinned(p.scores.row_ptr(SHARE == Share::fallback ? ptx::cluster_index() : row) + start);
    request = has_request ? table_row : 0;
    length = has_request ? max(0, min(wanted, min(int(p.capacity), p.width - start))) : 0;
  }

  KS_INLINE bool aligned() const { return reinterpret_cast<u64>(scores) % sizeof(Vector) == 0; }

  // The four scores from `position`, a multiple of 4. All must be live.
  KS_INLINE Vector vector(int position) const {
    return aligned() ? *reinterpret_cast<const Vector*>(scores + position) : load_some(scores + position, 4);
  }

  template <class Visit>
  KS_INLINE void each_in_vector(int position, int end, Visit visit) const {
    const Vector v = position + 4 <= end ? vector(position) : load_some(scores + position, end - position);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (position + i < end) visit(element(v, i), position + i);
    }
  }
};

// Part of a row, read from memory on every visit.
struct Segment {
  const Row& row;
  int begin, end;

  template <class Visit>
  KS_INLINE void each(Visit visit) const {
#pragma unroll 1
    for (int position = begin + 4 * threadIdx.x; position < end; position += 4 * THREADS) {
      row.each_in_vector(position, end, visit);
    }
  }
};

// A mask over a thread's 16 scores has bit 8 j + i for score i of vector j: a byte for each vector.
// This gathers one from the top bit of each `word(j, i)`, with a single shift each.
template <class WordOf>
KS_INLINE u32 mask_of_signs(WordOf word) {
  u32 mask = 0;
#pragma unroll
  for (int n = 15; n >= 0; --n) mask = __funnelshift_l(word(n / 4, n % 4), mask, n % 4 == 0 && n > 0 ? 5 : 1);
  return mask & 0x0f0f0f0fu;
}

// A thread's 16 scores of the TILE that starts at `base`. From `end` on they read as -inf, so they rank
// after every real entry: a real -inf has a lower position.
struct Tile {
  Vector vectors[4];
  int first;

  KS_INLINE Tile(const Row& row, int base, int end) {
    first = base + warp::index() * WARP_SPAN + 4 * warp::lane();
    const Bits* from = row.scores + first;
    if (__builtin_expect(row.aligned() && (first | (WARP_SPAN - 1)) < end, 1)) {
#pragma unroll
      for (int j = 0; j < 4; ++j) vectors[j] = ptx::load<EVICT_FIRST>(reinterpret_cast<const Vector*>(from) + 32 * j);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) vectors[j] = load_some(from + 128 * j, end - first - 128 * j);
    }
  }

  KS_INLINE float score(int j, int i) const { return element(vectors[j], i); }
  KS_INLINE int position(int j, int i) const { return first + 128 * j + i; }
  KS_INLINE bool warp_reaches(int end) const { return (first & -WARP_SPAN) < end; }

  // Calls `visit(score, position, bit)` for each bit of a sparse mask.
  template <class Visit>
  KS_INLINE void each_of(u32 mask, Visit visit) const {
#pragma unroll 1
    while (mask) {
      const int bit = 31 - __clz(mask);
      float of_vector[4];  // by selects, since registers cannot be indexed
#pragma unroll
      for (int j = 0; j < 4; ++j) of_vector[j] = pick(bit, score(j, 0), score(j, 1), score(j, 2), score(j, 3));
      visit(pick(bit >> 3, of_vector[0], of_vector[1], of_vector[2], of_vector[3]), position(bit >> 3, bit & 3), bit);
      mask ^= 1u << bit;
    }
  }
};
