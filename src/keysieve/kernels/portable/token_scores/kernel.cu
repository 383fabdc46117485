// Token scores: score[row, key] = scale[key] · Σ over heads h of weight[row, h] · relu(q[row, h] · key).
//
// A warp keeps its rows' queries in registers as the MMA's N side, and streams keys through the M side. Each warp of a
// team copies and upcasts a tile, and then scores the whole team's. A team of one needs no barrier.
#include "kernels/portable/token_scores/keys.cuh"
#include "kernels/portable/token_scores/scheduler.cuh"

// Upcast queries are 2^7 times their values, so that a logit is half of q · key. For e4m3, whose logits are finite,
// `x + |x|` is then the ReLU, at twice the rate of a maximum.
struct Queries {
  uint2 steps[N_TILES][Q_RUNS][RUN_STEPS];
  float weights[N_TILES][2];

  KS_INLINE Queries(const Params& p, int first_row, int rows, int first_head) {
    const int g = warp::lane() / 4, t = warp::lane() % 4;
    Strided given = p.weights;
    given.type.value = Strided::KS_WEIGHTS;  // a branch at each load would make them wait for each other
#pragma unroll
    for (int n = 0; n < N_TILES; ++n) {
      const int row = first_row + n / ROW_TILES, head = first_head + n % ROW_TILES * 8;
      const int heads = n / ROW_TILES >= rows ? 0 : HEADS % HEAD_BLOCK ? HEADS - head : 8;
      NanWatch watch;
#pragma unroll
      for (int run = 0; run < Q_RUNS; ++run) {
        const int chunk = MXFP4 ? 2 * t + run : 4 * run + t, bytes = g < heads ? Q_BYTES - 16 * chunk : 0;
        const uint4 own = load_chunk<Access::KS_Q_ACCESS, SIZE>(p.q.at(row, head + g), p.q.strides[2], chunk, bytes);
        to_steps(own, watch, steps[n][run]);
#pragma unroll
        for (uint2& step : steps[n][run]) {
          constexpr u32 TWO_TO_THE_15 = 0x78007800;
          if (TO_FP16) step = {ptx::fma_fp16(step.x, TWO_TO_THE_15, 0), ptx::fma_fp16(step.y, TWO_TO_THE_15, 0)};
        }
      }
      steps[n][0][0].x = watch.spoil(steps[n][0][0].x);
#pragma unroll
      for (int e = 0; e < 2; ++e)
        weights[n][e] = 2 * t + e < heads ? (KS_FP8_MMA ? 0.5f : 1.0f) * given.real(row, head + 2 * t + e) : 0.0f;
    }
  }
};

// For each row, this lane's heads' part of the sums of its two keys in half m of a tile.
template <class Tile>
KS_INLINE void score_half(const Queries& q, const Tile& tile, int m, float (&sums)[ROWS][2]) {
  float logits[N_TILES][4] = {};
  tile.each_step(m, [&](int step, const uint4& keys) {
#pragma unroll
    for (int n = 0; n < N_TILES; ++n) ptx::mma<MMA>(logits[n], keys, q.steps[n][step / RUN_STEPS][step % RUN_STEPS]);
  });
#pragma unroll
  for (int i = 0; i < 4 * N_TILES; ++i) {
    const float x = logits[i / 4][i % 4];
    float& sum = sums[i / 4 / ROW_TILES][i / 2 % 2];
    sum = fmaf(FP8 ? __fadd_rn(x, fabsf(x)) : ptx::relu(x), q.weights[i / 4][i % 2], sum);
  }
}

// Lane t of a quad gets the quad's sum of the t-th of four values, which is that of its own key. The order changes no
// bit, as addition commutes.
KS_INLINE float transposing_sum(const float (&low)[2], const float (&high)[2]) {
  const bool odd = warp::lane() & 1, upper = warp::lane() & 2;
  const auto keep = [](bool second, float a, float b, int mask) {
    return __fadd_rn(second ? b : a, shfl_xor(second ? a : b, mask));
  };
  return keep(upper, keep(odd, low[0], low[1], 1), keep(odd, high[0], high[1], 1), 2);
}

KS_INLINE float* score_at(const Params& p, u32 row, u32 column) {
  return reinterpret_cast<float*>(p.out.data + row * p.out.strides[0] + column * KS_OUT_STRIDE);
}

KS_INLINE void team_sync() {
  TEAM == WARPS ? __syncthreads() : ptx::named_barrier(1 + warp::index() / TEAM, 32 * TEAM);
}

// The team's rows of one request. `longest` is the one that sees most, and `limits` are 0 for other requests' rows.
KS_INLINE void score(const Params& p, const Share& share, int first_row, int rows, const Row& longest,
                     const int (&limits)[ROWS]) {
  const int tiles = (longest.seen + KEYS - 1) / KEYS, first = share.first_of(tiles), end = share.end_of(tiles);
  const int member = warp::index() % TEAM;
#pragma unroll 1
  for (int first_head = 0; first_head < HEADS && first < end; first_head += HEAD_BLOCK) {
    KeyPipeline pipeline(p, longest, first + member, end);
    const Queries q(p, first_row, rows, first_head);
    int position = first * KEYS + warp::lane();
    const auto score_next = [&](const auto& tile, auto own_scale) {
      float sums[2][ROWS][2] = {};
#pragma unroll
      for (int m = 0; m < 2; ++m) score_half(q, tile, m, sums[m]);
      const u32 scale = own_scale();
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const float part = __fmul_rn(transposing_sum(sums[0][row], sums[1][row]), __uint_as_float(scale));
        float* to = score_at(p, first_row + row, longest.first_column + position);
        const bool wanted = position < limits[row];
        const float total = first_head && wanted ? __fadd_rn(*to, part) : part;
        ptx::store_if(wanted, reinterpret_cast<int*>(to), __float_as_uint(scale == NO_KEY ? minus_infinity() : total));
      }
      position += KEYS;
    };
#pragma unroll 1
    for (int left = end - first; left > 0; left -= TEAM) {
      const Stage& stage = pipeline.wait();
      if constexpr (TEAM == 1) {
        score_next(stage, [&] { return pipeline.scale(); });
        pipeline.refill();
      } else {
        Operands& own = operands_of(warp::index());
        team_sync();
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          constexpr int AT_ONCE = STEPS % 8 ? RUN_STEPS : 8;  // loads cannot pass stores, so several come first
          uint4 steps[AT_ONCE];
          stage.each_step(m, [&](int step, const uint4& keys) {
            steps[step % AT_ONCE] = keys;
#pragma unroll
            for (int n = 0; n < AT_ONCE * ((step + 1) % AT_ONCE == 0); ++n)
              own.steps[m][step + 1 - AT_ONCE + n][warp::lane()] = steps[n];
          });
        }
        own.scales[warp::lane()] = pipeline.scale();
        pipeline.refill();
        team_sync();
#pragma unroll 1
        for (int n = 0; n < (rows > 0 ? min(left, TEAM) : 0); ++n) {
          const Operands& tile = operands_of(warp::index() - member + n);
          score_next(tile, [&] { return tile.scales[warp::lane()]; });
        }
      }
    }
  }
}

// -inf for the columns that a row does not see.
KS_INLINE void fill(const Params& p, const Share& share, int index, const Row& row) {
  const int unseen = p.width - row.seen;
  for (int n = share.first_of(unseen) + warp::lane(), end = share.end_of(unseen); n < end; n += 32)
    *score_at(p, index, n < row.first_column ? n : n + row.seen) = minus_infinity();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) keysieve_token_score(const __grid_constant__ Params p) {
  const int within = warp::index() % TEAM * ROWS, lane = warp::lane();
  each_share(p, uniform((blockIdx.x * WARPS + warp::index()) / TEAM), [&](const Share& share) {
    const int group_start = share.group * p.group_rows, group_rows = min(int(p.group_rows), p.count - group_start);
    const int first_row = group_start + within, rows = min(ROWS, group_rows - within);
    if (p.fill) {
#pragma unroll 1
      for (int n = 0; n < rows; ++n) fill(p, share, first_row + n, Row(p, first_row + n));
    }
    u32 done = 0;
#pragma unroll 1
    do {
      const Row own = lane < group_rows ? Row(p, ptx::recompute(group_start + lane)) : Row();
      if (p.row_lengths && share.from == 0 && within == 0 && lane < group_rows)
        p.row_requests[group_start + lane] = own.request, p.row_lengths[group_start + lane] = own.seen;
      const u32 waiting = warp::ballot(own.to_score(p) > 0) & ~done;
      if (!waiting) break;
      Row longest;
      longest.request = warp::shfl(own.request, __ffs(waiting) - 1);
      const int limit = own.request == longest.request ? own.to_score(p) : 0;
      longest.seen = warp::reduce_max(u32(limit));
      if (SPANS) longest.first_key = uniform(own.first_key), longest.first_column = uniform(own.first_column);
      int limits[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) limits[row] = warp::shfl(limit, within + row);
      done |= warp::ballot(limit > 0);
      if (done == (waiting | done)) done = warp::ALL;
      score(p, share, first_row, rows, longest, limits);
    } while (TEAM * ROWS > 1 && done != warp::ALL);
  });
}
