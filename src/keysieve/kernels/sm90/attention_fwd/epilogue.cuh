// The epilogue: merging the partial results of a cluster's CTAs through DSMEM, in the order of their ranks.
// Each head has an equal share of the cluster's consumer threads. A lone CTA is a cluster of one.
#pragma once
#include "kernels/sm90/attention_fwd/storage.cuh"

struct Epilogue {
  static constexpr int PER_ROW = CLUSTER * CONSUMER_THREADS / TILE_M, VECTORS = VALUE_DIM / 4;

  const Params& p;
  const WorkTile& work;
  int m, first_vector;
  float sink = minus_infinity();

  KS_INLINE Epilogue(const Params& p_, const WorkTile& work_) : p(p_), work(work_) {
    const u32 thread = u32(work.split) % CLUSTER * CONSUMER_THREADS + threadIdx.x;
    m = thread / PER_ROW, first_vector = thread % PER_ROW;
    if (p.sinks.data && m < work.heads) sink = p.sinks.real(work.first_head + m);
  }

  template <class T>
  static KS_INLINE T read(const T* own, int rank) {
    return CLUSTER > 1 ? ptx::dsmem_load(own, rank) : *own;
  }

  // Finds what each CTA's sums count for.
  KS_INLINE Normalizer merge_stats(float (&factors)[CLUSTER]) const {
    float2 states[CLUSTER];
    float row_max = minus_infinity(), row_sum = 0.0f;
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) states[rank] = read(smem().partial.states + m, rank);
#pragma unroll
    for (const float2& state : states) row_max = fmaxf(row_max, state.x);
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) {
      factors[rank] = CLUSTER == 1 || states[rank].x == row_max ? 1.0f : ptx::exp2(states[rank].x - row_max);
      row_sum = fmaf(factors[rank], states[rank].y, row_sum);
    }
    const Normalizer norm(row_max, row_sum, sink);
#pragma unroll
    for (float& factor : factors) factor *= norm.factor;
    return norm;
  }

  template <class Store>
  KS_INLINE void each_vector(const float (&factors)[CLUSTER], Store store) const {
    const float4* own = reinterpret_cast<const float4*>(smem().partial.acc[m]);
#pragma unroll 16
    for (int step = 0; step < VECTORS; step += PER_ROW) {
      if (VECTORS % PER_ROW && first_vector + step >= VECTORS) break;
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
    const int row = work.row - p.offset, head = work.first_head + m, part = u32(work.split) / CLUSTER;
    char* out = p.out.at(row, head, part);
    CLUSTER > 1 ? ptx::cluster_sync_shared() : consumer_sync();
    if (m < work.heads && first_vector < VECTORS) {
      float factors[CLUSTER];
      const Normalizer norm = merge_stats(factors);
      if (first_vector == 0) norm.write(p, work.row, head, part);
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
    if (CLUSTER > 1) ptx::cluster_arrive(), ptx::cluster_wait();  // no CTA may exit while another reads it
  }
};
