// A warp's own pipeline of tiles of 32 keys, and turning a tile into the MMA's operands.
#pragma once
#include "kernels/include/e4m3.cuh"
#include "kernels/include/mxfp4.cuh"
#include "kernels/portable/token_scores/config.cuh"

constexpr ptx::Input MMA = TO_FP16 ? ptx::Input::fp16 : INPUT;
constexpr u32 NO_KEY = 0xffffffffu;  // in place of a key's scale, where its page is not in the cache

// A lane's 16 bytes of a run, as its part of one row of the operands of that run's MMAs.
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

// A tile as it was stored. The two halves of 128 bytes change places in every other four keys, as neighbouring quads
// read keys four apart.
struct Stage {
  uint4 chunks[KEYS * KEY_RUNS * 4];
  u32 scales[KEYS];  // or exponents

  // A lane's 16 bytes of a run of its quad's n-th key, in the queries' format.
  KS_INLINE uint4 of_quad(int n, int run) const {
    const int g = warp::lane() / 4, t = warp::lane() % 4, chunk = 4 * (n * KEY_RUNS + (MXFP4 ? 0 : run));
    const uint4 stored = (chunks + (16 * KEY_RUNS * g + t + ((chunk ^ 4 * g) & 4)))[chunk & ~4];
    if constexpr (!MXFP4) return stored;
    const u32 exponents = scales[4 * g + n], under = largest_exponent(exponents) - (exponents >> 8 * t & 255);
    const uint2 table = magnitudes[min(under, FARTHEST)];
    const uint2 low = upcast(run ? stored.z : stored.x, table), high = upcast(run ? stored.w : stored.y, table);
    return {low.x, low.y, high.x, high.y};
  }

  // Calls `visit(step, operand)` for half m of the tile. Its row 8 r + g is key 4 g + 2 m + r.
  template <class Visit>
  KS_INLINE void each_step(int m, Visit visit) const {
    NanWatch watches[2];
#pragma unroll
    for (int run = 0; run < Q_RUNS; ++run) {
      uint2 keys[2][RUN_STEPS];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        to_steps(of_quad(2 * m + r, run), watches[r], keys[r]);
        if (!MXFP4 && run == Q_RUNS - 1) keys[r][RUN_STEPS - 1].y = watches[r].spoil(keys[r][RUN_STEPS - 1].y);
      }
#pragma unroll
      for (int step = 0; step < RUN_STEPS; ++step)
        visit(run * RUN_STEPS + step, uint4{keys[0][step].x, keys[1][step].x, keys[0][step].y, keys[1][step].y});
    }
  }
};

// What a warp has made of its tile, for its whole team.
struct Operands {
  uint4 steps[2][STEPS][32];
  u32 scales[KEYS];

  template <class Visit>
  KS_INLINE void each_step(int m, Visit visit) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) visit(step, uint4(steps[m][step][warp::lane()]));
  }
};

constexpr int WARP_BYTES = STAGES * sizeof(Stage) + (TEAM > 1 ? sizeof(Operands) : 0);
static_assert(WARP_BYTES * WARPS == KS_SHARED_BYTES, "the plan has another shared memory layout");

KS_INLINE Operands& operands_of(int warp) { return shared_at<Operands>(warp * WARP_BYTES + STAGES * sizeof(Stage)); }

// Every TEAM-th of the tiles [first, end) of a request's `seen` keys.
class KeyPipeline {
  static constexpr bool ONE_PAGE = !SPANS && ENTRY_KEYS % KEYS == 0;  // for each tile
  static constexpr Access ACCESS = Access::KS_KEY_ACCESS;
  static constexpr int CHUNKS = 4 * KEY_RUNS;  // of a key

  const Params& p;
  const Row& row;
  const u32 end;
  u32 position;    // the next to be requested
  u32 absent = 0;  // whether this lane's key is, for each stage from the oldest
  Integer entry;   // of the page table, which is read a tile ahead

  KS_INLINE void look_up() {
    entry = position >= end ? -1 : SPANS ? 0 : p.batch.table(row.request, position / ENTRY_KEYS);
  }

  KS_INLINE Stage& oldest() const {
    return shared_at<Stage>(warp::index() * WARP_BYTES + position / (TEAM * KEYS) % STAGES * sizeof(Stage));
  }

  KS_INLINE void copy(Stage& to) {
    constexpr u32 PARTS = PAGE_SIZE / ENTRY_KEYS;
    const bool present = is_below(entry, p.pages * PARTS);
    absent |= u32(!present) << (STAGES - 1);
    if (ONE_PAGE && !present) return;
    const u32 lane = warp::lane(), base = ptx::shared_address(to.chunks);
    const u32 token = SPANS ? row.first_key + position : u32(entry) % PARTS * ENTRY_KEYS + position % ENTRY_KEYS;
    const char* page = p.keys.data + u32(entry) / PARTS * u64(p.keys.strides[0]);
    const char* own = present ? page + token * u64(KS_KEY_STRIDE) : nullptr;
    if (STORED != Stored::plain && present) {
      const char* scale =
          SPANS ? p.span_scales.at(token) : page + (KS_SCALES_AT + (token + ONE_PAGE * lane) * u64(KS_SCALE_STRIDE));
      ptx::cp_async_4(ptx::shared_address(to.scales + lane), scale);
    }
    const u32 even = per_lane(base + 16 * lane), odd = per_lane(base + 16 * (lane ^ 4));
    const auto copy = [&](int n, int key, const char* from, int chunk, int bytes) {
      copy_chunk<ACCESS, SIZE, Reuse::KS_REUSE>((key & 4 ? odd : even) + 512 * n, from, p.keys.strides[2], chunk,
                                                bytes);
    };
    if constexpr (ONE_PAGE && ACCESS == Access::vectors && KEY_BYTES % 64 == 0 && 32 % CHUNKS == 0) {
      // A lane's addresses differ by constants.
      constexpr int AT_ONCE = 32 / CHUNKS;  // keys
      const char* from = ptx::pinned(own + (lane / CHUNKS * u64(KS_KEY_STRIDE) + lane % CHUNKS * 16));
#pragma unroll
      for (int n = 0; n < CHUNKS; ++n)
        copy(n, AT_ONCE > 4 ? lane / CHUNKS : n * AT_ONCE, from + n * AT_ONCE * u64(KS_KEY_STRIDE), 0, 16);
    } else {
#pragma unroll 2
      for (int n = 0; n < CHUNKS; ++n) {
        const int key = (32 * n + lane) / CHUNKS, chunk = (32 * n + lane) % CHUNKS;
        const char* from = ONE_PAGE ? own + key * u64(KS_KEY_STRIDE) : shfl_pointer(own, key);
        copy(n, key, from, chunk, ONE_PAGE || from ? KEY_BYTES - 16 * chunk : 0);
      }
    }
  }

 public:
  KS_INLINE KeyPipeline(const Params& p_, const Row& row_, int first, int end_)
      : p(p_), row(row_), end(min(end_ * KEYS, row_.seen)), position(first * KEYS + (ONE_PAGE ? 0 : warp::lane())) {
    look_up();
#pragma unroll 1
    for (int n = 0; n < STAGES; ++n) refill();
  }

  // Keys that are absent may hold anything.
  KS_INLINE const Stage& wait() const {
    ptx::cp_async_wait<STAGES - 1>();
    __syncwarp();
    return oldest();
  }

  // The bits of this lane's key's, in that tile.
  KS_INLINE u32 scale() const {
    const u32 stored = STORED == Stored::plain ? __float_as_uint(p.scale) : oldest().scales[warp::lane()];
    if (absent & 1) return NO_KEY;
    return MXFP4 ? __float_as_uint(upcast_scale(largest_exponent(stored))) : min(stored, NO_KEY - 1);
  }

  // Releases that tile.
  KS_INLINE void refill() {
    __syncwarp();
    absent >>= 1;
    if (ONE_PAGE || position - warp::lane() < end) copy(oldest());
    ptx::cp_async_commit();
    position += TEAM * KEYS;
    look_up();
  }
};
