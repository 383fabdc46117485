// Token scores: score[row, key] = scale[key] · Σ over heads h of weight[row, h] · relu(q[row, h] · key).
//
// Every warp works alone. It keeps its rows' queries in registers as the MMA's N side, and streams keys through the M
// side. Row 8 r + g of a tile's MMA m is key 4 g + 2 m + r, so that after the sum over its quad each lane has its own.
#include "kernels/include/e4m3.cuh"
#include "kernels/include/mxfp4.cuh"
#include "kernels/portable/token_scores/keys.cuh"
#include "kernels/portable/token_scores/scheduler.cuh"

constexpr ptx::Input MMA = TO_FP16 ? ptx::Input::fp16 : INPUT;

// A lane's 16 bytes of a run, as the operands of its MMAs.
KS_INLINE void to_steps(uint4 chunk, NanWatch& watch, uint2 (&steps)[RUN_STEPS]) {
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int step = 0; step < RUN_STEPS; ++step) {
    if constexpr (TO_FP16) {
      watch.see(words[step]), steps[step] = shift_codes<MMA>(words[step]);
    } else {
      steps[step] = {words[2 * step], words[2 * step + 1]};
    }
  }
}

// Upcast queries are 2^7 times their values, so that a logit is half of q · key. For e4m3, whose logits are finite,
// `x + |x|` is then the ReLU, at twice the rate of a maximum.
struct Queries {
  uint2 steps[N_TILES][Q_RUNS][RUN_STEPS];
  float weights[N_TILES][2];

  KS_INLINE Queries(const Params& p, int first_row, int rows, int first_head) {
    const int g = warp::lane() / 4, t = warp::lane() % 4;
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
        weights[n][e] = 2 * t + e < heads ? (KS_FP8_MMA ? 0.5f : 1.0f) * p.weights.real(row, head + 2 * t + e) : 0.0f;
    }
  }
};

// A lane's 16 bytes of a run of its quad's n-th key, in the queries' format.
KS_INLINE uint4 key_chunk(const Stage& stage, int n, int run) {
  const int t = warp::lane() % 4, key = warp::lane() - t + n;
  const uint4 stored = stage.of_quad(n, MXFP4 ? 0 : run);
  if constexpr (!MXFP4) return stored;
  const u32 exponents = stage.scales[key], under = largest_exponent(exponents) - (exponents >> 8 * t & 255);
  const uint2 table = magnitudes[min(under, FARTHEST)];
  const uint2 low = upcast(run ? stored.z : stored.x, table), high = upcast(run ? stored.w : stored.y, table);
  return {low.x, low.y, high.x, high.y};
}

// For each row, this lane's heads' part of the sums of its two keys in the tile's MMA m.
KS_INLINE void score_pair(const Queries& q, const Stage& stage, int m, float (&sums)[ROWS][2]) {
  float logits[N_TILES][4] = {};
  NanWatch watches[2];
#pragma unroll
  for (int run = 0; run < Q_RUNS; ++run) {
    uint2 keys[2][RUN_STEPS];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      to_steps(key_chunk(stage, 2 * m + r, run), watches[r], keys[r]);
      if (!MXFP4 && run == Q_RUNS - 1) keys[r][RUN_STEPS - 1].y = watches[r].spoil(keys[r][RUN_STEPS - 1].y);
    }
#pragma unroll
    for (int step = 0; step < RUN_STEPS; ++step) {
      const uint4 a = {keys[0][step].x, keys[1][step].x, keys[0][step].y, keys[1][step].y};
#pragma unroll
      for (int n = 0; n < N_TILES; ++n) ptx::mma<MMA>(logits[n], a, q.steps[n][run][step]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * N_TILES; ++i) {
    const float x = logits[i / 4][i % 4];
    float& sum = sums[i / 4 / ROW_TILES][i / 2 % 2];
    sum = fmaf(FP8 ? __fadd_rn(x, fabsf(x)) : ptx::relu(x), q.weights[i / 4][i % 2], sum);
  }
}

// Lane t of a quad gets the quad's sum of the t-th of four values. The order changes no bit, as addition commutes.
KS_INLINE float transposing_sum(const float (&low)[2], const float (&high)[2]) {
  const bool odd = warp::lane() & 1, upper = warp::lane() & 2;
  const auto keep = [](bool second, float a, float b, int mask) {
    return __fadd_rn(second ? b : a, shfl_xor(second ? a : b, mask));
  };
  return keep(upper, keep(odd, low[0], low[1], 1), keep(odd, high[0], high[1], 1), 2);
}

KS_INLINE float& score_at(const Params& p, int row, int column) {
  return *reinterpret_cast<float*>(p.out.at(row, column));
}

// The warp's rows of one request. `longest` is the one that sees most, and `limits` are 0 for other requests' rows.
KS_INLINE void score(const Params& p, const Share& share, int first_row, int rows, const Row& longest,
                     const int (&limits)[ROWS]) {
  const int tiles = (longest.seen + KEYS - 1) / KEYS, first = share.first_of(tiles), end = share.end_of(tiles);
#pragma unroll 1
  for (int first_head = 0; first_head < HEADS && first < end; first_head += HEAD_BLOCK) {
    KeyPipeline pipeline(p, longest, first, end);
    const Queries q(p, first_row, rows, first_head);
#pragma unroll 1
    for (int position = first * KEYS + warp::lane(); position - warp::lane() < end * KEYS; position += KEYS) {
      const Stage& stage = pipeline.next();
      float sums[2][ROWS][2] = {};
#pragma unroll
      for (int m = 0; m < 2; ++m) score_pair(q, stage, m, sums[m]);
      float scale = p.scale;
      if constexpr (STORED == Stored::scaled) scale = __uint_as_float(stage.scales[warp::lane()]);
      if constexpr (MXFP4) scale = upcast_scale(largest_exponent(stage.scales[warp::lane()]));
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const float part = __fmul_rn(transposing_sum(sums[0][row], sums[1][row]), scale);
        if (position >= limits[row]) continue;
        float& out = score_at(p, first_row + row, longest.first_column + position);
        out = !pipeline.present() ? minus_infinity() : first_head ? __fadd_rn(out, part) : part;
      }
    }
  }
}

// -inf for the columns that a row does not see.
KS_INLINE void fill(const Params& p, const Share& share, int index, const Row& row) {
  const int unseen = p.width - row.seen;
  for (int n = share.first_of(unseen) + warp::lane(), end = share.end_of(unseen); n < end; n += 32)
    score_at(p, index, n < row.first_column ? n : n + row.seen) = minus_infinity();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) keysieve_token_score(const __grid_constant__ Params p) {
  const u32 id = uniform(blockIdx.x * WARPS + warp::index()), team_warps = (p.group_rows + ROWS - 1) / ROWS;
  const int within = id % team_warps * ROWS, lane = warp::lane();
  each_share(p, id / team_warps, [&](const Share& share) {
    const int first_row = share.group * p.group_rows + within;
    const int rows = min(ROWS, min(p.group_rows - within, p.count - first_row));
    if (p.fill) {
#pragma unroll 1
      for (int n = 0; n < rows; ++n) fill(p, share, first_row + n, Row(p, first_row + n));
    }
    u32 done = 0;
#pragma unroll 1
    do {
      const Row own = lane < rows ? Row(p, ptx::recompute(first_row + lane)) : Row();
      if (p.row_lengths && share.from == 0 && lane < rows)
        p.row_requests[first_row + lane] = own.request, p.row_lengths[first_row + lane] = own.seen;
      const u32 waiting = warp::ballot(own.to_score(p) > 0) & ~done;
      if (!waiting) break;
      Row longest;
      longest.request = warp::shfl(own.request, __ffs(waiting) - 1);
      const int limit = own.request == longest.request ? own.to_score(p) : 0;
      longest.seen = warp::reduce_max(u32(limit));
      if (SPANS) longest.first_key = uniform(own.first_key), longest.first_column = uniform(own.first_column);
      int limits[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) limits[row] = warp::shfl(limit, row);
      done |= warp::ballot(limit > 0);
      if (done == (waiting | done)) done = warp::ALL;
      score(p, share, first_row, rows, longest, limits);
    } while (ROWS > 1 && done != warp::ALL);
  });
}
