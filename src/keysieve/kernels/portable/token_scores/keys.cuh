// A warp's own pipeline of tiles of 32 keys. It is the producer and the consumer, so it needs no barrier but its own.
#pragma once
#include "kernels/portable/token_scores/config.cuh"

struct Stage {
  uint4 chunks[KEYS * KEY_RUNS * 4];
  u32 scales[KEYS];  // or exponents

  // The two halves of 128 bytes change places in every other four keys, as neighbouring quads read keys four apart.
  // This is a lane's chunk of one run of its quad's n-th key. All such lie at constant distances from two addresses.
  KS_INLINE uint4 of_quad(int n, int run) const {
    const int g = warp::lane() / 4, chunk = 4 * (n * KEY_RUNS + run);
    return (chunks + (16 * KEY_RUNS * g + warp::lane() % 4 + ((chunk ^ 4 * g) & 4)))[chunk & ~4];
  }
};

static_assert(sizeof(Stage) * STAGES * WARPS == KS_SHARED_BYTES, "the plan has another shared memory layout");

// Tiles [first, end) of a request's `seen` keys.
class KeyPipeline {
  static constexpr bool ONE_PAGE = !SPANS && ENTRY_KEYS % KEYS == 0;  // for each tile

  const Params& p;
  const Row& row;
  const int end;
  int tile, stage = 0;  // the next to be requested
  u32 presence = 0;     // of this lane's key, for each stage
  Integer entry;        // of the page table, which is read a tile ahead

  KS_INLINE u32 position() const { return tile * KEYS + (ONE_PAGE ? 0 : warp::lane()); }

  KS_INLINE void look_up() {
    const bool seen = tile < end && position() < u32(row.seen);
    entry = !seen ? -1 : SPANS ? 0 : p.batch.table(row.request, position() / ENTRY_KEYS);
  }

  KS_INLINE void copy(Stage& to) {
    constexpr u32 PARTS = PAGE_SIZE / ENTRY_KEYS;
    const bool present = is_below(entry, p.pages * PARTS);
    const int page = u32(entry) / PARTS, lane = warp::lane();
    const int token = SPANS ? row.first_key + position() : u32(entry) % PARTS * ENTRY_KEYS + position() % ENTRY_KEYS;
    presence = presence & ~(1u << stage) | u32(present) << stage;
    if (STORED != Stored::plain && present)
      ptx::cp_async_4(ptx::shared_address(to.scales + lane), p.scales.at(page, token + (ONE_PAGE ? lane : 0)));
    if (ONE_PAGE && !present) return;
    constexpr Access ACCESS = Access::KS_KEY_ACCESS;
    constexpr int CHUNKS = 4 * KEY_RUNS, AT_ONCE = 32 / CHUNKS;  // keys
    const char* own = present ? p.keys.at(page, token) : nullptr;
    const u32 base = ptx::shared_address(to.chunks);
    const u32 even = per_lane(base + 16 * lane), odd = per_lane(base + 16 * (lane ^ 4));
    const auto copy = [&](int n, int key, const char* from, int chunk, int bytes) {
      copy_chunk<ACCESS, SIZE, Reuse::KS_REUSE>((key & 4 ? odd : even) + 512 * n, from, p.keys.strides[2], chunk,
                                                bytes);
    };
    if constexpr (ONE_PAGE && ACCESS == Access::vectors && KEY_BYTES % 64 == 0 && 32 % CHUNKS == 0) {
      // A lane's addresses differ by constants.
      const char* from = ptx::pinned(own + (lane / CHUNKS * i64(KS_KEY_STRIDE) + lane % CHUNKS * 16));
#pragma unroll
      for (int n = 0; n < CHUNKS; ++n)
        copy(n, AT_ONCE > 4 ? lane / CHUNKS : n * AT_ONCE, from + n * AT_ONCE * i64(KS_KEY_STRIDE), 0, 16);
    } else {
#pragma unroll 2
      for (int n = 0; n < CHUNKS; ++n) {
        const int key = u32(32 * n + lane) / CHUNKS, chunk = u32(32 * n + lane) % CHUNKS;
        const char* from = ONE_PAGE ? own + key * i64(KS_KEY_STRIDE) : shfl_pointer(own, key);
        copy(n, key, from, chunk, ONE_PAGE || from ? KEY_BYTES - 16 * chunk : 0);
      }
    }
  }

  KS_INLINE Stage& at(int index) const { return shared_at<Stage>((warp::index() * STAGES + index) * sizeof(Stage)); }

  KS_INLINE void request() {
    __syncwarp();
    if (tile < end) copy(at(stage));
    ptx::cp_async_commit();
    ++tile, stage = stage + 1 < STAGES ? stage + 1 : 0;
    look_up();
  }

 public:
  KS_INLINE KeyPipeline(const Params& p_, const Row& row_, int first, int end_)
      : p(p_), row(row_), end(end_), tile(first) {
    look_up();
#pragma unroll 1
    for (int n = 0; n < STAGES - 1; ++n) request();
  }

  // The tile before it is released. Keys that are not `present` may hold anything.
  KS_INLINE const Stage& next() {
    request();
    ptx::cp_async_wait<STAGES - 1>();
    __syncwarp();
    return at(stage);
  }

  // Whether the page of this lane's key of that tile is in the cache.
  KS_INLINE bool present() const { return presence >> stage & 1; }
};
