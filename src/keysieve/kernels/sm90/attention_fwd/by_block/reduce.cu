// O = Σ exp2(mᵢ - m) accᵢ / Σ exp2(mᵢ - m) lᵢ over a row's picks i, in the order of its list, where m = max mᵢ.
// A thread has four dims of one head.
#include "kernels/sm90/attention_fwd/by_block/picks.cuh"

extern "C" __global__ void __launch_bounds__(KS_REDUCE_THREADS, 2)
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

  float4 sum = {};
#pragma unroll
  for (int base = 0; base < PICKS_PER_HEAD; base += 8) {
    uint4 parts[8] = {};
#pragma unroll
    for (int n = base; n < min(base + 8, PICKS_PER_HEAD); ++n) {
      const float4* from = pass.acc + ((first_pick + n * KV_HEADS) * PICK_VECTORS + vector);
      if (states[n].y != 0.0f) parts[n - base] = ptx::load<true>(reinterpret_cast<const uint4*>(from));
    }
#pragma unroll
    for (int n = base; n < min(base + 8, PICKS_PER_HEAD); ++n) {
      const float factor = states[n].y == 0.0f || states[n].x == row_max ? 1.0f : ptx::exp2(states[n].x - row_max);
      const auto add = [factor](u32 part, float to) { return fmaf(__uint_as_float(part), factor, to); };
      const uint4 v = parts[n - base];
      sum = {add(v.x, sum.x), add(v.y, sum.y), add(v.z, sum.z), add(v.w, sum.w)};
      row_sum = fmaf(states[n].y, factor, row_sum);
    }
  }

  const Normalizer norm(row_max, row_sum, sink);
  if (vector == 4 * member) norm.write(p, p.offset + row, head, 0);
  const auto store = [&, out = p.out.at(row, head)](int pair, float a, float b) {
    a *= norm.factor, b *= norm.factor;
    if (p.out.type == Strided::FP32) {
      reinterpret_cast<float2*>(out)[pair] = {a, b};
    } else {
      reinterpret_cast<u32*>(out)[pair] =
          p.out.type == Strided::BF16 ? ptx::pack<ptx::Input::bf16>(a, b) : ptx::pack<ptx::Input::fp16>(a, b);
    }
  };
  const int pair = vector / (4 * GROUP) * 8 + vector % 4;
  store(pair, sum.x, sum.y), store(pair + 4, sum.z, sum.w);
}
