// A consumer warpgroup: Sᵀ [64 keys, rows × heads] = K Qᵀ by WGMMA, then the ReLU and the sum over the heads.
//
// A row's heads are cut into four chains, which are each summed in order and then added as (a + b) + (c + d), whatever
// ROWS is. That fixes a score's bits. The queries are so placed that each lane of a quad holds ROWS whole chains,
// so from four rows up no lane needs another's sums.
#pragma once
#include "kernels/sm90/token_scores/epilogue.cuh"
#include "kernels/sm90/token_scores/queries.cuh"

constexpr int CHAIN = HEADS / 4;
constexpr int PARTS = COLUMNS > 128 ? 2 : 1;  // MMAs a tile; one part is summed while the next is multiplied
constexpr int PART_COLUMNS = LANE_COLUMNS / PARTS;

// `x + |x|` is twice the ReLU, at twice the rate of a maximum. But only e4m3 keeps a logit far from infinity.
constexpr float WEIGHT_FACTOR = FP8 ? 0.5f : 1.0f;
KS_INLINE float rectified(float x) { return FP8 ? x + fabsf(x) : ptx::relu(x); }

struct Consumer {
  const Params& p;
  const Fragment at;
  const int index;
  float weights[LANE_COLUMNS];
  float sums[LANE_ROWS][2] = {}, scales[2] = {};  // of the last tile
  int limits[LANE_ROWS];
  EpilogueOf<MODE>::Type epilogue;

  KS_INLINE Consumer(const Params& p_) : p(p_), index(uniform(threadIdx.x / WARPGROUP)) {}

  template <int COUNT>
  KS_INLINE void load_weights(float* to, int row, int first_head) const {
    if constexpr (COUNT >= 4 && GIVEN_HEADS == HEADS) {
      const float4* from = reinterpret_cast<const float4*>(p.weights.at(row)) + first_head / 4;
#pragma unroll
      for (int i = 0; i < COUNT; i += 4) {
        const float4 v = from[i / 4];
        to[i] = WEIGHT_FACTOR * v.x, to[i + 1] = WEIGHT_FACTOR * v.y;
        to[i + 2] = WEIGHT_FACTOR * v.z, to[i + 3] = WEIGHT_FACTOR * v.w;
      }
    } else {
      const float* from = reinterpret_cast<const float*>(p.weights.at(row)) + first_head;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) to[i] = first_head + i < GIVEN_HEADS ? WEIGHT_FACTOR * from[i] : 0.0f;
    }
  }

  KS_INLINE void open_rows(const Group& group, int first, int rows) {
#pragma unroll
    for (int n = 0; n < LANE_ROWS; ++n) {
      constexpr int MINE = LANE_COLUMNS / LANE_ROWS;
      const int flat = at.quad_lane * LANE_COLUMNS + n * MINE, row = first + min(flat / HEADS, rows - 1);
      load_weights<MINE>(weights + n * MINE, row, flat % HEADS);
      // With `query_starts` out of order, several groups may claim a row. Only its own request's may have it.
      const bool owned = flat / HEADS < rows && (DECODE || p.batch.request_of(p.offset + row) == group.request);
      limits[n] = owned && at.quad_lane % LANES_PER_ROW == 0 ? keys_to_score(p, p.offset + row, group.request) : 0;
      epilogue.open(p, n, row, limits[n]);
    }
    epilogue.set_period(p, group.keys);
  }

  // Loads this warpgroup's rows of a group. Returns false if it has none.
  KS_INLINE bool open(const Group& group) {
    const int skipped = SHARED_TILES ? index * ROWS : 0, rows = group.rows - skipped;
    const int first = group.first_row + skipped - p.offset;
    if (rows <= 0 || (MODE == Mode::unlisted && p.bounds[first].has_list())) return false;
    load_queries(p, index, first, rows, [&] { open_rows(group, first, rows); });
    return true;
  }

  template <int PART>
  KS_INLINE void add_part(float (&logits)[2 * PART_COLUMNS], float (&chains)[2][ROWS]) const {
    ptx::pin(logits);
#pragma unroll
    for (int i = 0; i < 2 * PART_COLUMNS; ++i) {
      const int column = PART * PART_COLUMNS + i / 4 * 2 + i % 2;
      float& chain = chains[i / 2 % 2][column / CHAIN];
      chain = fmaf(rectified(logits[i]), weights[column], column % CHAIN ? chain : 0.0f);
    }
  }

  static KS_INLINE float sum_chains(const float* chains) {
    float sum = chains[0];
    sum = __fadd_rn(sum, ROWS >= 2 ? chains[1] : shfl_xor(sum, 1));
    return __fadd_rn(sum, ROWS >= 4 ? __fadd_rn(chains[2], chains[3]) : shfl_xor(sum, LANES_PER_ROW / 2));
  }

  KS_INLINE void store(int position) {
#pragma unroll
    for (int n = 0; n < LANE_ROWS; ++n) {
      const auto score = [&](int half) {
        return __float_as_uint(scales[half]) == NO_KEY ? minus_infinity() : __fmul_rn(sums[n][half], scales[half]);
      };
      epilogue.store(p, n, position, limits[n], score(0), score(1));
    }
    epilogue.flush_if_due(p, position);
  }

  // Leaves a tile's `sums` and `scales`. While the tensor cores start on it, the last tile's are kept at `position`.
  KS_INLINE void score_tile(u32 iter, int position) {
    SharedStorage& s = smem();
    const u32 stage = s.pipeline.stage(iter);
    float logits[PARTS][2 * PART_COLUMNS], chains[2][ROWS];
    s.pipeline.consumer_wait(iter);
    ptx::wgmma_fence();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) multiply_part<PARTS>(logits[part], index, stage, part);
    store(position);
    scales[0] = s.scales[stage][at.row], scales[1] = s.scales[stage][at.row + 8];
    epilogue.note_tile(stage, at.row);
    if constexpr (PARTS == 2) {
      ptx::wgmma_wait<1>();
      add_part<0>(logits[0], chains);
    }
    ptx::wgmma_wait<0>();
    s.pipeline.consumer_release(iter);
    add_part<PARTS - 1>(logits[PARTS - 1], chains);
#pragma unroll
    for (int n = 0; n < 2 * LANE_ROWS; ++n) sums[n / 2][n % 2] = sum_chains(chains[n % 2] + n / 2 * 4);
  }

  template <class Scheduler>
  KS_INLINE void run(const Scheduler& scheduler) {
    constexpr int NOWHERE = 1 << 29;
    each_consumer_tile(p, scheduler, index, smem().pipeline, [&](const WorkTile& work, int first, u32 to_iter) {
      if (!open(work.group)) return false;
      int position = NOWHERE;
#pragma unroll 1
      for (int tile = first; tile < work.end; position = tile * KEYS + at.row, tile += TILE_STEP)
        score_tile(tile + to_iter, position);
      store(position);
      epilogue.flush(p);
      return true;
    });
  }
};
