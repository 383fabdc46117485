// What the kernels share: a pass' sorted lists, the weights that are stored for them, and each key's unit.
#pragma once
#include "runtime/params.cuh"
#include "runtime/pipeline.cuh"

constexpr ptx::Input INPUT = ptx::Input::bf16;
constexpr int HEADS = KS_HEADS, GROUP = KS_GROUP, GROUPS = (HEADS + GROUP - 1) / GROUP;
constexpr int KEY_PANELS = KS_KEY_PANELS, VALUE_PANELS = 8;
constexpr int RANGE = KS_RANGE;  // the slots that a block tallies
constexpr u32 LEAST_COUNT = KS_LEAST_COUNT;

// A group of heads has a line for each one's query, and then a line for each one's d_out. What a row adds to a key is
// the sum of all these lines, each times a weight: the gradient of the head's product, or its softmax weight.
// The weights are stored in planes of 32 lines. An entry's part of a plane is four vectors, and vector t holds those of
// lines 8 j + 2 t and 8 j + 2 t + 1, which is how lane t of a quad gives them to two MMA steps.
constexpr int LINES = 2 * GROUP * GROUPS, PLANE_LINES = 32, PLANES = LINES / PLANE_LINES;

// The bits of the most that one listing of a key adds to its gradient, and the number of listings.
struct alignas(8) Bound {
  u32 most, count;

  // How many of its units make 1, as in `_exponent` of kernels.py, whose `collect_kernel` reads the integers.
  KS_INLINE float units() const {
    const u32 exponent = __float_as_uint(__uint_as_float(most) * float(max(count, LEAST_COUNT))) >> 23 & 0xff;
    return __uint_as_float((283 - max(exponent, 30u)) << 23);
  }
};

// Floats that are not negative order as their bits do, with NaN last.
KS_INLINE u32 size_bits(u32 bits) { return bits & 0x7fffffff; }

struct alignas(8) Summary {
  int live, tallied;  // a row's entries, and whether tally.cu adds them to the keys instead of spread.cu
};

struct Params {
  KS_PARAMS_FIELDS

  // A row's live slots in the order of their ranges, and then -1, up to `width`.
  KS_INLINE int* sorted_of(int row) const { return sorted + i64(row) * width; }
  KS_INLINE int* starts_of(int row) const { return starts + row * (ranges + 1); }
  KS_INLINE uint4* weights_of(int row, int plane) const { return weights + i64(row * PLANES + plane) * width * 4; }

  // A panel of the row's lines as `ptx::mma` takes them: [steps of 16 lines][4 tiles of 16 dims][32 lanes].
  KS_INLINE uint4* fragments_of(int row, int panel) const {
    return fragments + i64(row * KEY_PANELS + panel) * (LINES * 8);
  }

  // Asks for a chunk of some panels of a line. The padding is zeros, and so is d_out past the value's dims.
  template <int ROWS, int COUNT>
  KS_INLINE void load_line(int row, int line, int first_panel, Panel<ROWS> (&panels)[COUNT], int place) const {
    const int head = line / (2 * GROUP) * GROUP + line % GROUP, chunk = threadIdx.x % 8;
    const bool is_query = line % (2 * GROUP) < GROUP;
    const char* from = (is_query ? q.at(row, head) : d_out.at(row, head)) + 128 * first_panel + 16 * chunk;
    const u32 to = panels[0].address() + Panel<ROWS>::offset(place, chunk);
#pragma unroll
    for (int panel = 0; panel < COUNT; ++panel) {
      const bool exists = head < HEADS && (is_query || first_panel + panel < VALUE_PANELS);
      ptx::cp_async_16(to + panel * sizeof panels[0], from + 128 * panel, exists);
    }
  }
};

static_assert(sizeof(Params) == KS_PARAMS_BYTES);
