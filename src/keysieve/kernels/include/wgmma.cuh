// The layouts of WGMMA's operands and sums.
#pragma once
#include "kernels/include/ptx_hopper.cuh"

#include "kernels/include/lanes.cuh"

constexpr int WARPGROUP = 128;
constexpr int KEYS = 64;  // in a tile: the MMA's fixed side

// Rows of 128 bytes whose 16-byte chunks are permuted by the row, so that no access pattern meets a bank conflict.
template <int ROWS>
struct alignas(1024) SwizzleAtom {
  unsigned char bytes[ROWS * 128];

  static KS_INLINE int offset(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }
  KS_INLINE u32 address() const { return ptx::shared_address(this); }

  template <class T>
  KS_INLINE T& at(int offset) {
    return *reinterpret_cast<T*>(bytes + offset);
  }
};

// An MMA operand in atoms. Adding bytes moves along a row, or on to other rows and atoms.
struct SmemDescriptor {
  // Fields of a WGMMA matrix descriptor, which counts in units of 16 bytes.
  static constexpr u32 ADDRESS_MASK = 0x3fff, SWIZZLE_128B = 1u << 30, EIGHT_ROWS = 8 * 128 >> 4;

  u32 low;

  template <int ROWS>
  KS_INLINE SmemDescriptor(const SwizzleAtom<ROWS>& atom)
      : low(atom.address() >> 4 & ADDRESS_MASK | sizeof(atom) >> 4 << 16) {}

  KS_INLINE u64 operator+(int bytes) const { return u64(SWIZZLE_128B | EIGHT_ROWS) << 32 | (low + (bytes >> 4)); }
};

// One MMA step of 64 rows, for what does not fill an atom. It is made of unswizzled blocks of 8 rows of 16 bytes.
struct alignas(128) UnswizzledSlice {
  uint4 chunks[8][2][8];

  KS_INLINE uint4& at(int row, int chunk) { return chunks[row / 8][chunk][row % 8]; }

  KS_INLINE u64 operand() const {
    constexpr u64 STRIDES = u64(sizeof chunks[0] >> 4) << 32 | sizeof chunks[0][0] >> 4 << 16;
    return STRIDES | (ptx::shared_address(this) >> 4 & SmemDescriptor::ADDRESS_MASK);
  }
};

// This thread's place in the layout of an MMA's sums.
struct Fragment {
  int warp, row, quad_lane;  // within the warpgroup; its rows are `row` and `row + 8`

  KS_INLINE Fragment(u32 thread = threadIdx.x)
      : warp(thread / 32 % 4), row(16 * warp + thread % 32 / 4), quad_lane(thread % 4) {}
};

// An MMA's sums, rounded to 16 bits as the register operand of another, a step for each 16 columns.
template <ptx::Input INPUT, int STEPS>
KS_INLINE void pack_operand(uint4 (&steps)[STEPS], const float (&sums)[8 * STEPS]) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const auto pair = [&](int n) { return ptx::pack<INPUT>(sums[8 * step + 2 * n], sums[8 * step + 2 * n + 1]); };
    steps[step] = {pair(0), pair(1), pair(2), pair(3)}, ptx::pin(steps[step]);
  }
}
