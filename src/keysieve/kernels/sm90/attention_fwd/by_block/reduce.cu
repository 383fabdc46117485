// O = Σ exp2(mᵢ - m) accᵢ / Σ exp2(mᵢ - m) lᵢ over a row's picks i, in the order of its list, where m = max mᵢ.
// A thread has one vector of one head.
#include "kernels/sm90/attention_fwd/by_block/picks.cuh"

extern "C" __global__ void __launch_bounds__(KS_REDUCE_THREADS, HALF_SUMS&& PICKS_PER_HEAD <= 16 ? 3 : 2)
    keysieve_reduce_picks(const __grid_constant__ Pass pass) {
  const Params& p = pass.attention;
  const u32 thread = blockIdx.x * KS_REDUCE_THREADS + threadIdx.x, vector = thread % PICK_VECTORS;
  const int row = thread / PICK_VECTORS / KV_HEADS, kv_head = thread / PICK_VECTORS % KV_HEADS;
  const int member = vector / 4 % GROUP, head = kv_head * GROUP + member;
  const int first_pick = row * PICKS_PER_HEAD * KV_HEADS + kv_head;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (row >= p.rows) return;

  float2 states[PICKS_PER_HEAD];  // a pick without keys has a total of 0, and nothing else is written
  float row_max = minus_infinity(), row_sum = 0.0f;
#pragma unroll
  for (int n = 0; n < PICKS_PER_HEAD; ++n) states[n] = pass.states[(first_pick + n * KV_HEADS) * GROUP + member];
  const float sink = p.sinks.data ? p.sinks.real(head) : minus_infinity();
#pragma unroll
  for (const float2& state : states) row_max = state.y == 0.0f ? row_max : fmaxf(row_max, state.x);

  float sums[2 * PAIRS] = {};
#pragma unroll
  for (int base = 0; base < PICKS_PER_HEAD; base += 8) {
    uint4 parts[8] = {};
    float units[8] = {};
#pragma unroll
    for (int n = base; n < min(base + 8, PICKS_PER_HEAD); ++n) {
      const int pick = first_pick + n * KV_HEADS;
      if (states[n].y == 0.0f) continue;
      parts[n - base] = ptx::load<true>(pass.acc + (pick * PICK_VECTORS + vector));
      if (HALF_SUMS) units[n - base] = pass.units[pick * GROUP + member];
    }
#pragma unroll
    for (int n = base; n < min(base + 8, PICKS_PER_HEAD); ++n) {
      const float weight = states[n].y == 0.0f || states[n].x == row_max ? 1.0f : ptx::exp2(states[n].x - row_max);
      const float factor = HALF_SUMS ? weight * units[n - base] : weight;
      const uint4 v = parts[n - base];
      const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; ++i) {
        const float part = HALF_SUMS ? ptx::half_to_float(words[i / 2] >> i % 2 * 16) : __uint_as_float(words[i % 4]);
        sums[i] = fmaf(part, factor, sums[i]);
      }
      row_sum = fmaf(states[n].y, weight, row_sum);
    }
  }

  const Normalizer norm(row_max, row_sum, sink);
  if (vector == 4 * member) norm.write(p, p.offset + row, head, 0);
  const float to_output = norm.factor * float(pass.value_scale);
  char* out = p.out.at(row, head);
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) {
    const int pair = (vector / (4 * GROUP) * PAIRS + i) * 4 + vector % 4;
    const float a = sums[2 * i] * to_output, b = sums[2 * i + 1] * to_output;
    if (p.out.type == Strided::FP32) {
      reinterpret_cast<float2*>(out)[pair] = {a, b};
    } else {
      reinterpret_cast<u32*>(out)[pair] =
          p.out.type == Strided::BF16 ? ptx::pack<ptx::Input::bf16>(a, b) : ptx::pack<ptx::Input::fp16>(a, b);
    }
  }
}
