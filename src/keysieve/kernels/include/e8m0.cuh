// Scales that are stored as exponents.
#pragma once
#include "kernels/include/warp.cuh"

// The fp32 bits of 2^(exponent - 127), of which the least is subnormal.
KS_INLINE u32 scale_bits(u32 exponent) { return max(exponent << 23, 1u << 22); }
