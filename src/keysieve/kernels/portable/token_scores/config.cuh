// What plan.py fixes at compile time, the parameters that launch.py declares, and a warp's rows.
#pragma once
#include "kernels/include/batch.cuh"
#include "kernels/include/chunks.cuh"
#include "kernels/include/lanes.cuh"

// Keys are e4m3 with a scale each; or an ordinary tensor's, with one scale for all; or MXFP4, which is upcast.
enum class Stored { scaled, plain, mxfp4 };

constexpr Stored STORED = Stored::KS_STORED;
constexpr ptx::Input INPUT = ptx::Input::KS_INPUT;  // of the queries, and of all but MXFP4 keys
constexpr bool FP8 = INPUT == ptx::Input::e4m3, MXFP4 = STORED == Stored::mxfp4;
constexpr bool TO_FP16 = FP8 && !KS_FP8_MMA;  // whether the codes are upcast in registers
constexpr int SIZE = FP8 ? 1 : 2, Q_BYTES = KS_DIM * SIZE, KEY_BYTES = MXFP4 ? Q_BYTES / 2 : Q_BYTES;

// Each lane of a quad has 16 bytes of every run of 64. That permutes the dims, alike for queries and keys.
constexpr int Q_RUNS = (Q_BYTES + 63) / 64, KEY_RUNS = (KEY_BYTES + 63) / 64;
constexpr int RUN_STEPS = TO_FP16 ? 4 : 2, STEPS = Q_RUNS * RUN_STEPS;  // MMAs

constexpr int HEADS = KS_HEADS, HEAD_BLOCK = KS_HEAD_BLOCK;  // a warp sweeps its keys once for each block of heads
constexpr int ROWS = KS_ROWS;                                // of a warp
constexpr int ROW_TILES = HEAD_BLOCK / 8, N_TILES = ROWS * ROW_TILES;
constexpr int KEYS = 32, STAGES = KS_STAGES, WARPS = KS_WARPS;
constexpr int TEAM = KS_TEAM;  // warps whose rows have the same keys

constexpr bool SPANS = KS_SPANS;  // whether each row has its own span of unpaged keys, whose end is in `visible`
constexpr u32 PAGE_SIZE = KS_PAGE_SIZE, ENTRY_KEYS = KS_ENTRY_KEYS;  // as `PagedBatch` in batch/parameter.py has them

// A launch takes rows [offset, offset + count) of the batch. All tensors but the batch's hold only those.
KS_HOST_STRUCT(Params, SCORE);

// It sees `seen` keys from `first_key` on, whose scores start at `first_column`.
struct Row {
  int request = 0, seen = 0, first_key = 0, first_column = 0;

  Row() = default;

  KS_INLINE Row(const Params& p, int index) {
    request = p.batch.request_of(p.offset + index), seen = p.batch.keys_seen(p.offset + index, request);
    if constexpr (SPANS) {
      first_key = Batch::clamp(p.span_starts(index), p.batch.capacity);
      first_column = p.from_start ? 0 : min(first_key, int(p.width));
      seen = max(0, min(seen - first_key, p.width - first_column));
    }
  }

  KS_INLINE int to_score(const Params& p) const { return seen > p.skip_up_to ? seen : 0; }
};
