// Pieces of a kernel's parameters. Every field is 8 bytes wide, so the host packs them without padding rules.
#pragma once
#include "kernels/include/warp.cuh"

// Declares the struct whose fields and size a `params.Struct` of the name HOST gives.
#define KS_HOST_STRUCT(Name, HOST) \
  struct Name {                    \
    KS_##HOST##_FIELDS             \
  };                               \
  static_assert(sizeof(Name) == KS_##HOST##_BYTES, "the host packs another size")

// A 32-bit value in a field of its own.
struct alignas(8) Word {
  int value;

  KS_INLINE operator int() const { return value; }
};

// A matrix with unit column stride.
template <class T>
struct Matrix {
  T* data;
  i64 stride;

  KS_INLINE T* row_ptr(u32 row) const { return data + row * stride; }
};

// An optional tensor of up to three axes, with strides in bytes; params.py packs it.
struct Strided {
  char* data;
  i64 strides[3];
  Word type;

  enum { INT32, INT64, FP32, BF16, FP16 };

  KS_INLINE char* at(int i, int j = 0, int k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }

  KS_INLINE float real(int i, int j = 0) const {
    if (type == FP32) return *reinterpret_cast<const float*>(at(i, j));
    const u16 bits = *reinterpret_cast<const u16*>(at(i, j));
    return type == BF16 ? __uint_as_float(u32(bits) << 16) : ptx::half_to_float(bits);
  }
};

// Reads an integer tensor of AXES axes. An `Integer` of int promises that it is int32 and dense along its last axis.
template <class Integer, int AXES>
struct Integers : Strided {
  KS_INLINE Integer operator()(u32 last) const { return in_row(data, last); }
  KS_INLINE Integer operator()(int i, u32 last) const { return in_row(at(i), last); }
  KS_INLINE Integer operator()(int i, int j, u32 last) const { return in_row(at(i, j), last); }

  KS_INLINE Integer in_row(const char* row, u32 last) const {
    if (sizeof(Integer) == sizeof(int)) return reinterpret_cast<const int*>(row)[last];
    const char* from = row + last * strides[AXES - 1];
    return type == INT64 ? *reinterpret_cast<const i64*>(from) : *reinterpret_cast<const int*>(from);
  }
};

// Whether `value` is in [0, count). `count` is at most 2^31.
KS_INLINE bool is_below(int value, u32 count) { return u32(value) < count; }
KS_INLINE bool is_below(i64 value, u32 count) { return u64(value) < count; }

KS_INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;
constexpr u32 GOLDEN_RATIO = 0x9e3779b1u;  // its fraction, in 32 bits

// A fixed, well-mixed hash: a multiply by the golden ratio, a shift, and a multiply from MurmurHash3's finaliser.
KS_INLINE u32 hash_of(u32 index) {
  constexpr u32 MURMUR = 0x85ebca6bu;
  const u32 mixed = (index + 1) * GOLDEN_RATIO;
  return (mixed ^ mixed >> 15) * MURMUR;
}

// The parameters' first reads miss the constant cache. This takes that wait while the earlier kernel still runs.
template <class Params>
KS_INLINE void prefetch_params(const Params& p, u32& unused) {
  constexpr int STEP = 14;  // words: under a cache line of 16, so that none is skipped
  u32 sum = 0;
#pragma unroll
  for (int word = 0; word < int(sizeof(Params) / sizeof(u32)); word += STEP)
    sum += reinterpret_cast<const u32*>(&p)[word];
  if (threadIdx.x == 0) unused = sum;
}
