// What the three launches tell each other about a bundle of rows.
#pragma once
#include "runtime/warp.cuh"

struct alignas(16) Verdict {
  u32 tiles;                // of the rows' union, or 0 if they are better taken one by one
  u32 worth;                // the most keys that it could have had
  unsigned char summed[8];  // by each summing warp: 1 if it has stored finite sums

  KS_INLINE bool done() const { return *reinterpret_cast<const u64*>(summed) == 0x0101010101010101; }
};
