// Reducing the partial results of a cluster's blocks, in the order of their ranks, and writing them out.
// Each line has an equal share of the cluster's math threads. A lone block is a cluster of one.
#pragma once
#include "ops/attention/sm90/block.cuh"

struct Finisher {
  static constexpr int PER_LINE = CLUSTER * MATH_THREADS / LINES, VECTORS = VALUE_DIM / 4;

  const Params& p;
  const Unit& unit;
  int line, first_vector;
  float sink = minus_infinity();

  KS_INLINE Finisher(const Params& p_, const Unit& unit_) : p(p_), unit(unit_) {
    const u32 thread = u32(unit.split) % CLUSTER * MATH_THREADS + threadIdx.x;
    line = thread / PER_LINE, first_vector = thread % PER_LINE;
    if (p.sinks.data && line < unit.lines) sink = p.sinks.real(unit.first_head + line);
  }

  template <class T>
  static KS_INLINE T read(const T* own, int rank) {
    return CLUSTER > 1 ? ptx::dsmem_load(own, rank) : *own;
  }

  // Finds what each block's sums count for.
  KS_INLINE Ending weigh(float (&factors)[CLUSTER]) const {
    float2 states[CLUSTER];
    float top = minus_infinity(), total = 0.0f;
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) states[rank] = read(shared().partial.states + line, rank);
#pragma unroll
    for (const float2& state : states) top = fmaxf(top, state.x);
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) {
      factors[rank] = CLUSTER == 1 || states[rank].x == top ? 1.0f : ptx::exp2(states[rank].x - top);
      total = fmaf(factors[rank], states[rank].y, total);
    }
    const Ending ending(top, total, sink);
#pragma unroll
    for (float& factor : factors) factor *= ending.factor;
    return ending;
  }

  template <class Store>
  KS_INLINE void each_vector(const float (&factors)[CLUSTER], Store store) const {
    const float4* own = reinterpret_cast<const float4*>(shared().partial.sums[line]);
#pragma unroll 16
    for (int step = 0; step < VECTORS; step += PER_LINE) {
      if (VECTORS % PER_LINE && first_vector + step >= VECTORS) break;
      float4 sum = {};
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank) {
        const float4 v = read(own + first_vector + step, rank);
        const float factor = factors[rank];
        sum = {fmaf(v.x, factor, sum.x), fmaf(v.y, factor, sum.y), fmaf(v.z, factor, sum.z), fmaf(v.w, factor, sum.w)};
      }
      store(first_vector + step, sum);
    }
  }

  KS_INLINE void run() const {
    using ptx::Input;
    const int row = unit.row - p.offset, head = unit.first_head + line, part = u32(unit.split) / CLUSTER;
    char* out = p.out.at(row, head, part);
    CLUSTER > 1 ? ptx::cluster_sync_shared() : math_barrier();
    if (line < unit.lines && first_vector < VECTORS) {
      float factors[CLUSTER];
      const Ending ending = weigh(factors);
      if (first_vector == 0) ending.write(p, unit.row, head, part);
      if (p.out.type == Strided::FP32) {
        each_vector(factors, [&](int i, float4 v) { reinterpret_cast<float4*>(out)[i] = v; });
      } else {
        each_vector(factors, [&, bf16 = p.out.type == Strided::BF16](int i, float4 v) {
          reinterpret_cast<uint2*>(out)[i] = {
              bf16 ? ptx::pack<Input::bf16>(v.x, v.y) : ptx::pack<Input::fp16>(v.x, v.y),
              bf16 ? ptx::pack<Input::bf16>(v.z, v.w) : ptx::pack<Input::fp16>(v.z, v.w)};
        });
      }
    }
    if (CLUSTER > 1) ptx::cluster_arrive(), ptx::cluster_wait();  // no block may exit while another reads it
  }
};
