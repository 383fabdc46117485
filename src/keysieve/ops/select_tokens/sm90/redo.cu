// Rows whose gate proved wrong. A cluster scores one into a line of its own, selects from that, and takes the next.
// So one launch serves any number of them, in a few lines of scratch.
#include "batch/batch.cuh"
#include "runtime/pipeline.cuh"

namespace scorer {
#include "ops/token_scores/sm90/roles.cuh"
}

namespace selector {
#include "ops/topk/cuda/streamed.cuh"
}

using selector::CLUSTER;

struct Params {
  KS_REDO_FIELDS
};

static_assert(sizeof(Params) == KS_REDO_BYTES, "a field's type has another size than redo.py packs");
static_assert(selector::THREADS >= scorer::THREADS && !scorer::MOVES_REGISTERS, "all warps take part in selecting");

// This block's tiles of a row.
struct Part {
  scorer::Item item;
  u32 first_turn;

  KS_INLINE Part(const Params& p, const selector::Row& row, u32 turn) : first_turn(turn) {
    scorer::Group& group = item.group;
    group.request = row.request, group.first_row = p.score.offset + row.index, group.rows = 1, group.keys = row.length;
    const u32 tiles = (u32(row.length) + KEYS - 1) / KEYS, rank = blockIdx.x % CLUSTER;
    item.begin = tiles * rank / CLUSTER, item.end = tiles * (rank + 1) / CLUSTER;
  }

  KS_INLINE bool next(const scorer::Params&, scorer::Item& to) {
    to = item, item.begin = item.end;
    return to.begin < to.end;
  }
};

extern "C" __global__ void __launch_bounds__(selector::THREADS, 1) keysieve_redo(const __grid_constant__ Params p) {
  scorer::init_pipeline();
  selector::clear_histogram();
  touch(p.select, selector::shared().unused);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const auto failed = [&](int row) { return p.select.lengths.as(row, 0) > 0; };
  u32 any = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < p.select.rows; row += selector::THREADS) any |= failed(row);
  selector::Block block;
  if (block.sum_warps(warp::sum(any)).total == 0) return;

  selector::Cluster cluster{block};
  u32 turn = 0;
  selector::deal_out(p.select, failed, [&](int index) {
    const selector::Row row(p.select, index);
    const Part part(p, row, turn);
    scorer::score_items(p.score, part);
    turn += part.item.end - part.item.begin;
    ptx::cluster_sync();
    if (cluster.exchanges == 0) cluster.init_mbarriers();
    selector::select_streamed(p.select, cluster, block, row);
    ptx::cluster_sync();
  });
}
