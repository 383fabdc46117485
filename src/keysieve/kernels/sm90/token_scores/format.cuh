// How the token scorer's keys and queries are stored.
#pragma once
#include "kernels/sm90/token_scores/params.cuh"

// Keys are e4m3 with a scale each; or an ordinary tensor's, with one scale for all; or MXFP4, which is upcast.
enum class Stored { scaled, plain, mxfp4 };

constexpr bool FP8 = INPUT == ptx::Input::e4m3;
constexpr bool PACKED = Stored::KS_STORED == Stored::scaled, MXFP4 = Stored::KS_STORED == Stored::mxfp4;
constexpr int KEY_BYTES = MXFP4 ? 64 : KS_KEY_BYTES;
constexpr int SCALES_AT = KEY_BYTES * PAGE_SIZE;                      // within a page
constexpr int GIVEN_HEADS = KS_GIVEN_HEADS ? KS_GIVEN_HEADS : HEADS;  // the others are zeros

constexpr u32 NO_KEY = 0xffffffffu;  // in place of a key's scale, where its page is not in the cache

KS_INLINE float plain_scale(const Params& p, bool present) {
  return !present ? __uint_as_float(NO_KEY) : FP8 ? float(p.scale) : 1.0f;
}
