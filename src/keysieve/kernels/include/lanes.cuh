// Values as an MMA leaves them in registers, and moving them between a warp's lanes.
#pragma once
#include "kernels/include/warp.cuh"

// The two bf16 values of a word.
KS_INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
KS_INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// A value that a warp's lanes share, in a form from which the compiler knows that they do.
KS_INLINE int uniform(int value) { return warp::shfl(value, 0); }

// The opposite. ptxas 13.0 miscompiles a READ_ONCE copy whose shared address has a uniform term, and this hides
// the terms of an address that differs between lanes. Only constants may be added afterwards.
KS_INLINE u32 per_lane(u32 address) { return warp::shfl(address, warp::lane()); }

KS_INLINE float shfl_xor(float value, int mask) {
  return __uint_as_float(warp::shfl(__float_as_uint(value), warp::lane() ^ mask));
}

KS_INLINE float sum_of_quad(float value) { return value += shfl_xor(value, 1), value + shfl_xor(value, 2); }

KS_INLINE const char* shfl_pointer(const char* pointer, int lane) {
  const u64 bits = reinterpret_cast<u64>(pointer);
  const char* theirs = reinterpret_cast<const char*>(u64(warp::shfl(bits >> 32, lane)) << 32 | warp::shfl(bits, lane));
  return theirs;
}
