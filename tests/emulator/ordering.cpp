#include <unordered_map>

#include "machine.h"

namespace emulator::ordering {
namespace {

constexpr unsigned CELL = 16, CELLS = (228 << 10) / CELL, MOST_BLOCKS = 16;
constexpr uint32_t UNFINISHED = ~0u;

uint32_t now;

// When each of a set of warps last did something.
struct Times {
  uint32_t warps = 0, at[32];

  void note(int warp, uint32_t time) { warps |= 1u << warp, at[warp] = time; }

  // The warps whose time is later than their entry of `known`.
  uint32_t beyond(const uint32_t* known) const {
    uint32_t late = 0;
    for (uint32_t left = warps; left; left &= left - 1) {
      const int warp = __builtin_ctz(left);
      late |= uint32_t(at[warp] > known[warp]) << warp;
    }
    return late;
  }

  bool any_within(const uint32_t* known) const { return warps & ~beyond(known); }
};

struct Cell {
  uint32_t cluster, filling;  // the cluster that the rest is about, and a bit for each byte that a copy has yet to fill
  Times loads, stores, async_reads;
};

struct Phases {
  Clock arrivals, last_completed;
  // Each warp's first wait that saw the last completed phase, its last, and its first for the phase before. The init
  // counts as a wait for the phase before the first.
  Times waits, last_waits, earlier_waits;
};

uint32_t cluster;
Clock clocks[MOST_BLOCKS][32];
Cell* const cells = static_cast<Cell*>(std::calloc(MOST_BLOCKS * CELLS, sizeof(Cell)));  // most pages stay untouched
std::unordered_map<const void*, Phases> barriers;

int running_warp() { return machine->running % machine->threads / 32; }

// A warp's own accesses are always in order.
Clock& clock_of(int block, int warp) {
  clocks[block][warp].ordered[warp] = now;
  return clocks[block][warp];
}

Clock& own_clock() { return clock_of(machine->rank(), running_warp()); }

void join(Clock& to, const Clock& from) {
  for (int warp = 0; warp < 32; ++warp)
    to.ordered[warp] = max(to.ordered[warp], from.ordered[warp]),
    to.fenced[warp] = max(to.fenced[warp], from.fenced[warp]);
}

// Calls `visit(cell, a bit for each of its bytes in the access)`.
template <class Visit>
void each_cell(Access access, Visit visit) {
  const unsigned end = min(access.address + access.bytes, CELLS * CELL);
  for (unsigned at = access.address; at < end; at = at / CELL * CELL + CELL) {
    Cell& cell = cells[access.block * CELLS + at / CELL];
    if (std::exchange(cell.cluster, cluster) != cluster)
      cell.filling = cell.loads.warps = cell.stores.warps = cell.async_reads.warps = 0;
    visit(cell, ((1u << min(end - at, CELL)) - 1) << at % CELL & 0xffff);
  }
}

void require(bool holds, const char* otherwise) {
  if (!holds && !fault) fault = otherwise;
}

}  // namespace

void begin_cluster() {
  now = 0, ++cluster, barriers.clear();
  for (int block = 0; block < machine->blocks; ++block) std::fill_n(clocks[block], machine->threads / 32, Clock{});
}

Access by_running_warp(unsigned address, unsigned bytes) { return {machine->rank(), running_warp(), address, bytes}; }

void release(Clock& to) { join(to, own_clock()); }
void acquire(const Clock& from) { join(own_clock(), from); }

void fence_proxy_async() {
  Clock& clock = own_clock();
  std::copy_n(clock.ordered, 32, clock.fenced);
}

void load(Access access) {
  each_cell(access, [&](Cell& cell, uint32_t bytes) {
    require(!(cell.filling & bytes), "a load of bytes that a copy is still filling");
    cell.loads.note(access.warp, ++now);
  });
}

void store(Access access) {
  each_cell(access, [&](Cell& cell, uint32_t bytes) {
    require(!(cell.filling & bytes), "a store to bytes that a copy is still filling");
    require(!cell.async_reads.beyond(clock_of(access.block, access.warp).ordered),
            "a store to bytes that WGMMA or TMA may still read");
    cell.stores.note(access.warp, ++now);
  });
}

void begin_copy(Access access, bool by_tma) {
  const Clock& clock = clock_of(access.block, access.warp);
  each_cell(access, [&](Cell& cell, uint32_t bytes) {
    require(!(cell.filling & bytes), "two copies to the same bytes are in flight, and may land in either order");
    require(!cell.async_reads.beyond(clock.ordered), "a copy to bytes that WGMMA or TMA may still read");
    require(!(cell.loads.beyond(clock.ordered) | cell.stores.beyond(clock.ordered)),
            "a copy to bytes that another warp may still use");
    require(!by_tma || !(cell.loads.beyond(clock.fenced) | cell.stores.beyond(clock.fenced)),
            "TMA overwrites bytes that threads have used, with no fence.proxy.async in between");
    cell.filling |= bytes;
  });
}

void end_copy(Access access, bool by_tma) {
  each_cell(access, [&](Cell& cell, uint32_t bytes) {
    cell.filling &= ~bytes;
    if (!by_tma) cell.stores.note(access.warp, ++now);
  });
}

void begin_async_read(Access access) {
  const Clock& clock = clock_of(access.block, access.warp);
  each_cell(access, [&](Cell& cell, uint32_t bytes) {
    require(!(cell.filling & bytes), "WGMMA or TMA reads bytes that a copy is still filling");
    require(!cell.stores.beyond(clock.fenced),
            "WGMMA or TMA reads bytes that threads have written, with no fence.proxy.async in between");
    cell.async_reads.note(access.warp, UNFINISHED);
  });
}

void end_async_read(Access access) {
  each_cell(access, [&](Cell& cell, uint32_t) { cell.async_reads.note(access.warp, ++now); });
}

void initialised(const void* barrier) { (barriers[barrier] = {}).waits.note(running_warp(), ++now); }

void arrived(const void* barrier) {
  Phases& phases = barriers[barrier];
  require(phases.waits.any_within(own_clock().ordered),
          "an arrival on an mbarrier that may come before its init, or before any wait for its last phase");
  release(phases.arrivals);
}

void arrived_after_copies(const void* barrier, int warp) { barriers[barrier].arrivals.ordered[warp] = now; }

void completed(const void* barrier) {
  Phases& phases = barriers[barrier];
  require(!phases.last_waits.beyond(phases.arrivals.ordered), "a wait on an mbarrier that a later phase may overtake");
  phases.last_completed = std::exchange(phases.arrivals, {});
  phases.earlier_waits = std::exchange(phases.waits, {}), phases.last_waits = {};
}

void waited(const void* barrier) {
  Phases& phases = barriers[barrier];
  const uint32_t* known = own_clock().ordered;
  require(phases.waits.any_within(known) || phases.earlier_waits.any_within(known),
          "a wait on an mbarrier that may come before its init, or pass on an earlier phase");
  acquire(phases.last_completed);
  phases.last_waits.note(running_warp(), ++now);
  if (!(phases.waits.warps >> running_warp() & 1)) phases.waits.note(running_warp(), now);
}

}  // namespace emulator::ordering

// g++ -fsanitize=thread calls these for every load and store of a kernel. They take the place of its own library.
namespace {

template <void NOTE(emulator::ordering::Access)>
void note_if_shared(const char* pointer, size_t bytes) {
  if (const size_t address = pointer - emulator::running_shared; address < emulator::running_shared_bytes)
    NOTE(emulator::ordering::by_running_warp(address, bytes));
}

}  // namespace

#define KS_HOOKS(SUFFIX, BYTES, ...)                                                                               \
  void __tsan_read##SUFFIX(const char* at, ##__VA_ARGS__) { note_if_shared<emulator::ordering::load>(at, BYTES); } \
  void __tsan_write##SUFFIX(const char* at, ##__VA_ARGS__) { note_if_shared<emulator::ordering::store>(at, BYTES); }

extern "C" {
void __tsan_init() {}
KS_HOOKS(1, 1)
KS_HOOKS(2, 2)
KS_HOOKS(4, 4)
KS_HOOKS(8, 8)
KS_HOOKS(16, 16)
KS_HOOKS(_range, bytes, size_t bytes)
}
