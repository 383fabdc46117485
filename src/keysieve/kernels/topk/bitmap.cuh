// Finding what passes a threshold in a long segment. Placing each tile's survivors as it arrives takes twice as long as
// reading it. So a bit for each score goes into the histogram's memory, and several tiles' are placed at once.
#pragma once
#include "kernels/topk/scope.cuh"

struct Bitmap {
  static constexpr int THREAD_BITS = 8 * sizeof(uint4), SPAN = THREADS * THREAD_BITS;  // in position order

  // For the tile that starts `offset` scores into the span. Neighbouring lanes' vectors make up a byte.
  static KS_INLINE void mark(u32 mask, int offset, void* bits = smem().histogram) {
    const u32 odd = warp::lane() % 2, theirs = warp::shfl(mask, warp::lane() ^ 1);
    const u32 bytes = odd ? (theirs | mask << 4) >> 16 : mask | theirs << 4;
    unsigned char* to = static_cast<unsigned char*>(bits) + (offset + warp::index() * WARP_SPAN) / 8;
    to[32 * odd + warp::lane() / 2] = bytes, to[32 * odd + 16 + warp::lane() / 2] = bytes >> 8;
  }

  // Appends the marked positions of the span from `first` to the list after `count` others, if they fit, and clears
  // them. Returns the new count.
  static KS_INLINE int append(Cta& cta, int first, int count) {
    __syncthreads();
    const uint4 bits = smem().histogram[threadIdx.x];
    clear_histogram();
    return append(cta, first, count, bits);
  }

  // The same, given this thread's part of the span.
  static KS_INLINE int append(Cta& cta, int first, int count, uint4 bits) {
    const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
    const u32 mine = __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    const u32 running = warp::inclusive_scan(mine);
    const Cta::Prefix warps = cta.sum_warps(running);
    Entry* to = smem().list + count + warps.before + running - mine;
    if ((count += warps.total) > LIST) return count;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
#pragma unroll 1
      for (u32 left = words[n]; left; left &= left - 1)
        to++->position = first + THREAD_BITS * threadIdx.x + 32 * n + __ffs(left) - 1;
    }
    return count;
  }

  // Reads the scores of the list's positions.
  static KS_INLINE void complete(const Row& row, int count) {
    __syncthreads();
#pragma unroll 4
    for (int n = threadIdx.x; n < count; n += THREADS)
      smem().list[n].score = decode(row.scores[smem().list[n].position]);
  }
};
