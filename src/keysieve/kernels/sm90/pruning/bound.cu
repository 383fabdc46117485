// Lists the keys whose score may reach a row's threshold. With x = column · key for the row's 8 columns (fold.cu):
//   bound[row, key] = scale[key] · (|x₀| + … + |x₅| + x₆ + x₇ + margin[row] · ‖key‖)
//   Consumer warpgroups 0, 1: the WGMMAs for 32 rows each, of which a lane holds 8.
//   Producer warps, the first two of warpgroup 2: the scorer's.
//   Relay warps, its last two: find the keys' norms.
#include "kernels/sm90/pruning/lists.cuh"
#include "kernels/sm90/pruning/vectors.cuh"
#include "kernels/sm90/token_scores/queries.cuh"

constexpr int FOLDED = HEADS - 2, PARTS = 2, PART_ROWS = LANE_ROWS / PARTS, LANE_LISTS = LANE_ROWS / LIST_ROWS;
constexpr int ROUND = 16;  // tiles, for each of which a thread has two bits

struct alignas(8) KeySize {
  float scale, norm;
};

KS_INLINE KeySize* sizes(u32 stage) { return reinterpret_cast<KeySize*>(&smem() + 1) + stage * KEYS; }

KS_INLINE float norm_of(u32 stage, int key) {
  Squares<INPUT> squares;
#pragma unroll 4
  for (int chunk = 0; chunk < 8 * ATOMS; ++chunk)
    squares.add(smem().keys[stage][chunk / 8].at<uint4>(SwizzleAtom<KEYS>::offset(key, chunk % 8)));
  return root(squares.total());
}

// A negative scale would need a lower bound, so its key always passes. So does one whose products may overflow.
KS_INLINE void measure_keys(u32 stage) {
#pragma unroll 1
  for (int key = warp::lane(); key < KEYS; key += 32) {
    const float scale = smem().scales[stage][key], norm = norm_of(stage, key);
    sizes(stage)[key] =
        scale < 0.0f || !(FP8 || norm < SAFE_SIZE) ? KeySize{1.0f, -minus_infinity()} : KeySize{scale, norm};
  }
}

// A thread's part of one list. It claims room for a round's keys, and writes them while the next MMA runs.
struct ListWriter {
  u32 passed = 0, waiting = 0, place = 0, room;

  KS_INLINE void claim(const Params& p, int first_row) {
    waiting = room ? passed : 0, passed = 0;
    ptx::claim_if(waiting, place, &p.bounds[first_row].listed, __popc(waiting));
  }

  KS_INLINE void write(const Params& p, int first_row, u32 first_position) {
    if (place + __popc(waiting) > room) waiting = 0;
#pragma unroll 1
    for (; waiting; waiting &= waiting - 1) {
      const u32 bit = __ffs(waiting) - 1;
      *list_entry(p, first_row, place++) = first_position + bit / 2 * KEYS + bit % 2 * 8;
    }
  }
};

struct Consumer {
  const Params& p;
  const Fragment at;
  const int index = uniform(threadIdx.x / WARPGROUP);
  int first_row;  // of this lane
  float margins[LANE_ROWS], thresholds[LANE_ROWS];
  ListWriter lists[LANE_LISTS];

  KS_INLINE Consumer(const Params& p_) : p(p_) {}

  // A list that lacks a row, or has one without a bound, stays empty. Those rows are then scored in full.
  KS_INLINE bool open(const Group& group) {
    const int rows = group.rows - index * ROWS, first = group.first_row + index * ROWS - p.offset;
    if (rows <= 0) return false;
    first_row = first + at.quad_lane * LANE_ROWS;
    load_queries(p, index, first, rows, [&] {
#pragma unroll
      for (int n = 0; n < LANE_ROWS; ++n) {
        const RowBound own = first_row + n < first + rows ? p.bounds[first_row + n] : RowBound{};
        u32& room = lists[n / LIST_ROWS].room;
        margins[n] = own.margin, thresholds[n] = own.threshold;
        room = n % LIST_ROWS == 0 || own.room == 0 ? own.room : room;
      }
    });
    return true;
  }

  // A NaN is dropped. With FP8 the key's scores are then NaN or -inf too, and with bf16 its norm is infinite.
  template <int PART>
  KS_INLINE void compare(float (&x)[2 * PART_ROWS * HEADS], const KeySize (&keys)[2], int bit) {
    ptx::pin(x);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float best = !FP8 && keys[half].norm > SAFE_SIZE ? 0.0f : minus_infinity();
#pragma unroll
      for (int n = 0; n < PART_ROWS; ++n) {
        const auto of = [&](int column) { return x[2 * n * HEADS + column / 2 * 4 + 2 * half + column % 2]; };
        const int row = PART * PART_ROWS + n;
        float sum = fmaf(margins[row], keys[half].norm, of(FOLDED) + of(FOLDED + 1));
#pragma unroll
        for (int column = 0; column < FOLDED; ++column) sum += fabsf(of(column));
        best = fmaxf(best, fmaf(sum, keys[half].scale, -thresholds[row]));
      }
      lists[PART * PART_ROWS / LIST_ROWS].passed |= u32(best >= 0.0f) << (bit + half);
    }
  }

  template <class Meanwhile>
  KS_INLINE void bound_tile(u32 iter, int bit, Meanwhile meanwhile) {
    SharedStorage& s = smem();
    const u32 stage = s.pipeline.stage(iter);
    float x[PARTS][2 * PART_ROWS * HEADS];
    s.pipeline.consumer_wait(iter);
    ptx::wgmma_fence();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) multiply_part<PARTS>(x[part], index, stage, part);
    meanwhile();
    const KeySize own[] = {sizes(stage)[at.row], sizes(stage)[at.row + 8]};
    ptx::wgmma_wait<1>();
    compare<0>(x[0], own, bit);
    ptx::wgmma_wait<0>();
    s.pipeline.consumer_release(iter);
    compare<1>(x[1], own, bit);
  }

  KS_INLINE void claim() {
#pragma unroll
    for (int n = 0; n < LANE_LISTS; ++n) lists[n].claim(p, first_row + n * LIST_ROWS);
  }

  KS_INLINE void write(int first_tile) {
#pragma unroll
    for (int n = 0; n < LANE_LISTS; ++n) lists[n].write(p, first_row + n * LIST_ROWS, first_tile * KEYS + at.row);
  }

  KS_INLINE void run(const TileScheduler& scheduler) {
    each_consumer_tile(p, scheduler, index, smem().pipeline, [&](const WorkTile& work, int first, u32 to_iter) {
      if (!open(work.group)) return false;
#pragma unroll 1
      for (int tile = first; tile < work.end; ++tile) {
        const int turn = u32(tile - first) % ROUND;
        bound_tile(tile + to_iter, 2 * turn, [&] {
          if (turn == 0) write(tile - ROUND);
        });
        if (turn == ROUND - 1 || tile == work.end - 1) claim();
      }
      write(first + (work.end - 1 - first) / ROUND * ROUND);
      return true;
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) keysieve_token_bound(const __grid_constant__ Params p) {
  KeyPipeline& pipeline = smem().pipeline;
  run_warps<Consumer>(p, CONSUMER_THREADS / 32, [&](const TileScheduler& scheduler, int role) {
    if constexpr (WHOLE_TILES) {
      if (role == 0) request_tiles(p, pipeline, scheduler);
    } else {
      if (role < PRODUCER_WARPS) gather_tiles(p, scheduler, role);
    }
    if (role >= 2) relay_tiles(p, pipeline, scheduler, role - 2, [](u32 stage) { measure_keys(stage); });
  });
}
