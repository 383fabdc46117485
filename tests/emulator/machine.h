// The emulated cluster, and what scheduler.cpp does with it. Every kernel gets this header precompiled.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "ordering.h"

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;
using std::max;
using std::min;

namespace emulator {

constexpr size_t STACK_BYTES = 32 << 10, GUARD_BYTES = 1024;
inline const char* fault;

struct Barrier {
  int arrived = 0;
  unsigned generation = 0;
};

// One of a block's 16, which orders its threads' accesses.
struct BlockBarrier : Barrier {
  ordering::Clock arrivals, opened;
};

struct Fibre {
  ucontext_t context;  // starts the fibre; jumps then resume it, as they make no system call
  jmp_buf resume;
  bool started = false;
  std::function<bool()> ready;
  bool done = false;
  int cluster_turns = 0, awaited_copies = 0;           // the first of `copies`, which alone may land
  std::deque<std::function<void()>> copies, products;  // asynchronous work, done as late as it may be
  size_t landed = 0;                                   // copies so far
  std::vector<size_t> commits;                         // the copies so far, at the end of each group
};

struct Warp {
  Barrier barrier;
  unsigned values[2][32];
  uint4 vectors[2][32];
  float operands[24][32], products[2][16][8];  // of an MMA
};

struct Message {
  unsigned long long *slot, value, *barrier;
};

// The fields of an mbarrier.
struct Mbarrier {
  int32_t bytes_due;
  uint32_t arrivals : 6, arrivals_due : 13, parity : 1, signature : 12;

  void settle() {
    if (signature != 0x60d) fault = "an mbarrier was used before it was initialised";
    if (arrivals_due == 0 && bytes_due == 0) arrivals_due = arrivals, parity ^= 1, ordering::completed(this);
  }
};

struct Machine {
  int threads, blocks, first_block, shared_bytes, running = 0, pending_copies = 0, awaited_copies = 0;
  std::vector<Fibre> fibres;
  std::vector<Warp> warps;
  std::vector<BlockBarrier> barriers;
  std::vector<std::vector<uint4>> memory;
  std::vector<Message> in_flight;
  std::vector<int> alive;
  jmp_buf scheduler;

  int rank() const { return running / threads; }
  char* shared(int block) { return reinterpret_cast<char*>(memory[block].data()); }

  template <class T>
  T* in_block(T* pointer, int block) {
    return reinterpret_cast<T*>(shared(block) + (reinterpret_cast<char*>(pointer) - shared(rank())));
  }
};

inline Machine* machine;
inline void (*kernel)();
inline const char* running_shared;  // the running block's
inline size_t running_shared_bytes;

inline Fibre& self() { return machine->fibres[machine->running]; }
void wait_until(std::function<bool()> ready);
void arrive_and_wait(Barrier& barrier, int count);
const unsigned* share(unsigned value);  // every lane's value
const uint4* share_vectors(uint4 value);

void send(Message message);
void copy_later(std::function<void()> step);
void await_copies(int but_for = 0);               // the running thread's so far
void multiply_later(std::function<void()> step);  // an empty one ends a group
void finish_products(int groups_left);

// Returns what went wrong, or null.
const char* run_grid(int blocks, int cluster, int threads, int shared_bytes, unsigned seed);

}  // namespace emulator

#include "kernels/include/ptx_hopper.cuh"
