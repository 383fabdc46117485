// PTX's ordering rules for shared memory, checked with a vector clock for each warp. A breach is reported on any
// schedule, whether or not that schedule would have given a wrong result.
//
// - An ordinary access, or a `cp.async`, is in the generic proxy. TMA and WGMMA are in the async proxy. Unless both
//   only read, a `fence.proxy.async` must lie between a generic access and an asynchronous one that happens after it.
// - Nothing touches bytes that a copy is filling, and nothing writes bytes until the MMAs that read them are done.
// - Each phase of an mbarrier is waited for before anything arrives in the next. A wait must find the barrier in the
//   phase that it means or the one after, as parity cannot tell phases that are two apart.
#pragma once
#include <cstdint>

namespace emulator::ordering {

// For each warp of a block, the time up to which its accesses happen before this point, and up to which a proxy fence
// lies in between too.
struct Clock {
  uint32_t ordered[32] = {}, fenced[32] = {};
};

// Some bytes of a block's shared memory, and the warp that touches them.
struct Access {
  int block, warp;
  unsigned address, bytes;
};

void begin_cluster();
Access by_running_warp(unsigned address, unsigned bytes);

void release(Clock& to);
void acquire(const Clock& from);
void fence_proxy_async();

void load(Access access);
void store(Access access);

void begin_copy(Access access, bool by_tma);
void end_copy(Access access, bool by_tma);

// By WGMMA or TMA.
void begin_async_read(Access access);
void end_async_read(Access access);

void initialised(const void* barrier);
void arrived(const void* barrier);
void arrived_after_copies(const void* barrier, int warp);
void completed(const void* barrier);
void waited(const void* barrier);

}  // namespace emulator::ordering
