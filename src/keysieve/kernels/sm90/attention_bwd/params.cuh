// What the backward kernels for latents share: sorted lists, and the stored dS and P.
#pragma once
#include "kernels/include/fixed_point.cuh"
#include "kernels/include/params.cuh"
#include "kernels/include/pipeline.cuh"

constexpr ptx::Input INPUT = ptx::Input::bf16;
constexpr int HEADS = KS_HEADS, GROUP = KS_GROUP, GROUPS = (HEADS + GROUP - 1) / GROUP;
constexpr int KEY_ATOMS = KS_KEY_ATOMS, VALUE_ATOMS = 8;
constexpr bool FOR_KEYS = KS_FOR_KEYS;  // or they are frozen, and only dQ is found
constexpr int RANGE = KS_RANGE;         // the slots whose accumulators bwd_dkv_smem.cu holds at once

// What a row adds to a latent is [dS | P]ᵀ [Q; dO]. Each group of heads stacks its rows of Q, and then those of dO.
// [dS | P] is stored in planes of 32 such rows. An entry's part of a plane is four vectors, and vector t holds rows
// 8 j + 2 t and 8 j + 2 t + 1, which is how lane t of a quad gives them to two MMA steps.
constexpr int QDO_ROWS = 2 * GROUP * GROUPS, PLANE_ROWS = 32, PLANES = QDO_ROWS / PLANE_ROWS;

struct alignas(8) Summary {
  int live, in_smem;  // a row's entries, and whether bwd_dkv_smem.cu takes the row instead of bwd_dkv_atomic.cu
};

struct Params {
  KS_PARAMS_FIELDS

  // A row's live slots in the order of their ranges, and then -1, up to `width`.
  KS_INLINE int* sorted_of(int row) const { return sorted + i64(row) * width; }
  KS_INLINE int* starts_of(int row) const { return starts + row * (ranges + 1); }
  KS_INLINE uint4* ds_p_of(int row, int plane) const { return ds_p + i64(row * PLANES + plane) * width * 4; }

  // 64 dims of [Q; dO] as `ptx::mma` takes them: [steps of 16 rows][4 tiles of 16 dims][32 lanes].
  KS_INLINE uint4* fragments_of(int row, int atom) const {
    return fragments + i64(row * KEY_ATOMS + atom) * (QDO_ROWS * 8);
  }

  // Starts copying a chunk of some atoms of row `r` of [Q; dO]. Padding is zeros, and so is dO past the value's dims.
  template <int ROWS, int COUNT>
  KS_INLINE void load_qdo_row(int row, int r, int first_atom, SwizzleAtom<ROWS> (&atoms)[COUNT], int place) const {
    const int head = r / (2 * GROUP) * GROUP + r % GROUP, chunk = threadIdx.x % 8;
    const bool is_query = r % (2 * GROUP) < GROUP;
    const char* from = (is_query ? q.at(row, head) : d_out.at(row, head)) + 128 * first_atom + 16 * chunk;
    const u32 to = atoms[0].address() + SwizzleAtom<ROWS>::offset(place, chunk);
#pragma unroll
    for (int atom = 0; atom < COUNT; ++atom) {
      const bool exists = head < HEADS && (is_query || first_atom + atom < VALUE_ATOMS);
      ptx::cp_async_16(to + atom * sizeof atoms[0], from + 128 * atom, exists);
    }
  }
};

static_assert(sizeof(Params) == KS_PARAMS_BYTES);
