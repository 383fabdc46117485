// Reading a tensor in chunks of 16 bytes, however it is laid out.
#pragma once
#include "kernels/include/ptx_ampere.cuh"
#include "kernels/include/warp.cuh"

// Whether a tensor's last axis is dense and comes in aligned vectors of 16 bytes, or in words of 4; or neither.
enum class Access { vectors, words, elements };

// Who else reads what a copy reads: nobody, other SMs, or other warps of this one too.
enum class Reuse { none, l2, l1 };

// Chunk `chunk` of a row of values of SIZE bytes, which lie `step` bytes apart. Only its first `bytes` are read, and
// the rest are zeros.
template <Access ACCESS, int SIZE>
KS_INLINE uint4 load_chunk(const char* row, i64 step, int chunk, int bytes) {
  if (ACCESS == Access::vectors) return bytes > 0 ? reinterpret_cast<const uint4*>(row)[chunk] : uint4{};
  u64 low = 0, high = 0;
#pragma unroll 1
  for (int at = 0; at < min(bytes, 16); at += SIZE) {
    const char* from = row + (16 * chunk + at) / SIZE * step;
    const u64 bits =
        u64(SIZE == 1 ? *reinterpret_cast<const unsigned char*>(from) : *reinterpret_cast<const u16*>(from));
    at < 8 ? low |= bits << 8 * at : high |= bits << 8 * (at - 8);
  }
  return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

template <class T>
KS_INLINE T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(&ptx::shared_memory<char>() + offset);
}

// The same to a shared address, where it is complete once this thread's copies are.
template <Access ACCESS, int SIZE, Reuse REUSE>
KS_INLINE void copy_chunk(u32 address, const char* row, i64 step, int chunk, int bytes) {
  const u32 offset = address - ptx::shared_address(&shared_at<char>(0));
  if constexpr (ACCESS == Access::elements) {
    shared_at<uint4>(offset) = load_chunk<ACCESS, SIZE>(row, step, chunk, bytes);
  } else if constexpr (ACCESS == Access::words) {
#pragma unroll
    for (int at = 0; at < 16; at += 4)
      at < bytes ? ptx::cp_async_4(address + at, row + 16 * chunk + at) : void(shared_at<u32>(offset + at) = 0);
  } else if constexpr (REUSE == Reuse::l1) {
    ptx::cp_async_16_shared_by_warps(address, row + 16 * chunk, bytes > 0);
  } else {
    ptx::cp_async_16<REUSE == Reuse::none>(address, row + 16 * chunk, bytes > 0);
  }
}
