// Reducing over heads, where keys take WGMMA's M side: a quad of threads holds all of a row's heads for two keys.
#pragma once
#include "kernels/include/params.cuh"
#include "kernels/include/wgmma.cuh"

// Calls `visit(value, head)` on this thread's sums for one of its two keys. `head` counts from the thread's first.
template <int HEADS, class Visit>
KS_INLINE void each_head(const float* sums, int half, Visit visit) {
#pragma unroll
  for (int n = 0; n < HEADS / 4; ++n) visit(sums[n / 2 * 4 + 2 * half + n % 2], n / 2 * 8 + n % 2);
}

// ln Σ over heads of 2^logit. It is shifted by the largest, since a row's mass on these keys may underflow.
template <int HEADS>
KS_INLINE float log_sum_of_heads(const float* logits, int half) {
  float top = minus_infinity(), sum = 0.0f;
  each_head<HEADS>(logits, half, [&](float logit, int) { top = fmaxf(top, logit); });
  top = fmaxf(top, shfl_xor(top, 1)), top = fmaxf(top, shfl_xor(top, 2));
  top = top == minus_infinity() ? 0.0f : top;
  each_head<HEADS>(logits, half, [&](float logit, int) { sum += ptx::exp2(logit - top); });
  return fmaf(top, LN_2, __logf(sum_of_quad(sum)));
}

KS_INLINE float head_factor(const Strided& factors, int row, int head) {
  Strided own = factors;
  own.data = factors.at(row), own.strides[0] = factors.strides[1];
  return own.real(head);
}
