// Stands in for src/keysieve/runtime/ptx.cuh and for CUDA's built-ins, so that the kernels compile as host C++.
//
// Each thread of a cluster is a fibre. The scheduler runs one warp at a time, picked at random, until it
// blocks, and delivers messages between blocks late and out of order. So a warp can run far ahead of the
// others, as on a GPU, and a missing barrier shows. Shared memory starts as garbage and ends in a guard.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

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

struct Fibre {
  ucontext_t context;  // starts the fibre; jumps then resume it, as they make no system call
  jmp_buf resume;
  bool started = false;
  std::function<bool()> ready;
  bool done = false;
  int cluster_turns = 0;
  std::deque<std::function<void()>> copies, products;  // asynchronous work, done as late as it may be
};

struct Warp {
  Barrier barrier;
  unsigned values[2][32];
  uint4 vectors[2][32];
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
    if (arrivals_due == 0 && bytes_due == 0) arrivals_due = arrivals, parity ^= 1;
  }
};

struct Machine {
  int threads, blocks, first_block, shared_bytes, running = 0, pending_copies = 0;
  std::vector<Fibre> fibres;
  std::vector<Warp> warps;
  std::vector<Barrier> barriers;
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
inline std::function<void()> kernel;

inline void wait_until(std::function<bool()> ready) {
  Fibre& self = machine->fibres[machine->running];
  self.ready = std::move(ready);
  if (!_setjmp(self.resume)) _longjmp(machine->scheduler, 1);
}

inline void arrive_and_wait(Barrier& barrier, int count) {
  const unsigned generation = barrier.generation;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.generation;
  wait_until([&barrier, generation] { return barrier.generation != generation; });
}

// Every lane's value.
inline const unsigned* share(unsigned value) {
  Warp& warp = machine->warps[machine->running / 32];
  unsigned* values = warp.values[warp.barrier.generation & 1];
  values[machine->running % 32] = value;
  arrive_and_wait(warp.barrier, 32);
  return values;
}

inline const uint4* share_vectors(uint4 value) {
  Warp& warp = machine->warps[machine->running / 32];
  uint4* vectors = warp.vectors[warp.barrier.generation & 1];
  vectors[machine->running % 32] = value;
  arrive_and_wait(warp.barrier, 32);
  return vectors;
}

inline void fibre_main() {
  kernel();
  machine->fibres[machine->running].done = true;
  --machine->alive[machine->rank()];
  _longjmp(machine->scheduler, 1);
}

__attribute__((noinline)) inline void run_until_blocked(Fibre& fibre) {
  if (_setjmp(machine->scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  setcontext(&fibre.context);
}

// Runs a warp's lanes, from a random one on, until none can go on. Returns whether any did.
inline bool run_warp(Machine& m, int warp, std::mt19937& random) {
  bool any = false;
  for (bool moved = true; moved; any |= moved) {
    moved = false;
    const unsigned start = random(), step = random() | 1;
    for (unsigned i = 0; i < 32; ++i) {
      m.running = warp * 32 + (start + i * step) % 32;
      Fibre& fibre = m.fibres[m.running];
      if (fibre.done || (fibre.ready && !fibre.ready())) continue;
      threadIdx.x = m.running % m.threads, blockIdx.x = m.first_block + m.rank();
      run_until_blocked(fibre);
      moved = true;
    }
  }
  return any;
}

inline void deliver_some(Machine& m, std::mt19937& random) {
  std::shuffle(m.in_flight.begin(), m.in_flight.end(), random);
  for (size_t count = 1 + random() % m.in_flight.size(); count; --count, m.in_flight.pop_back()) {
    const Message& message = m.in_flight.back();
    for (int block = 0; block < m.blocks; ++block) {
      const size_t offset = reinterpret_cast<char*>(message.slot) - m.shared(block);
      if (offset < size_t(m.shared_bytes) && !m.alive[block]) fault = "a message reached a block that had exited";
    }
    *message.slot = message.value;
    Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(message.barrier);
    barrier.bytes_due -= 8;
    barrier.settle();
  }
}

inline void finish_copies(Machine& m, Fibre& fibre) {
  for (; !fibre.copies.empty(); fibre.copies.pop_front(), --m.pending_copies) fibre.copies.front()();
}

inline void run_cluster(int first_block, int blocks, int threads, int shared_bytes, char* stacks,
                        std::mt19937& random) {
  Machine m{threads, blocks, first_block, shared_bytes};
  machine = &m;
  m.fibres.resize(blocks * threads), m.warps.resize(blocks * threads / 32), m.barriers.resize(16 * blocks);
  m.alive.assign(blocks, threads);
  m.memory.assign(blocks, std::vector<uint4>((shared_bytes + GUARD_BYTES) / 16 + 1,
                                             {0xabababab, 0xabababab, 0xabababab, 0xabababab}));
  for (size_t i = 0; i < m.fibres.size(); ++i) {
    ucontext_t& context = m.fibres[i].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks + i * STACK_BYTES, .ss_size = STACK_BYTES};
    makecontext(&context, fibre_main, 0);
  }
  std::vector<int> order(m.warps.size());
  std::iota(order.begin(), order.end(), 0);
  while (!fault && (std::accumulate(m.alive.begin(), m.alive.end(), 0) || !m.in_flight.empty())) {
    bool moved = !m.in_flight.empty();
    if (moved) deliver_some(m, random);
    std::shuffle(order.begin(), order.end(), random);
    for (int warp : order) moved |= run_warp(m, warp, random);
    if (!moved && m.pending_copies) {  // only when nothing else can run, and then only some threads'
      for (Fibre& fibre : m.fibres)
        if (random() % 4) finish_copies(m, fibre);
    } else if (!moved)
      fault = "deadlock: threads wait at a barrier or mbarrier that will never open";
  }
  if (!fault && m.pending_copies) fault = "a block exited with copies in flight";
  for (int block = 0; block < blocks; ++block) {
    const char* guard = m.shared(block) + shared_bytes;
    if (std::count(guard, guard + GUARD_BYTES, char(0xab)) != GUARD_BYTES) fault = "a write past shared memory";
  }
}

// Returns what went wrong, or null.
inline const char* run_grid(int blocks, int cluster, int threads, int shared_bytes, unsigned seed) {
  std::mt19937 random(seed);
  const std::unique_ptr<char[]> stacks(new char[cluster * threads * STACK_BYTES]);
  fault = nullptr, gridDim.x = blocks;
  for (int first = 0; first < blocks && !fault; first += cluster)
    run_cluster(first, cluster, threads, shared_bytes, stacks.get(), random);
  return fault;
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

inline void __syncthreads() {
  emulator::arrive_and_wait(emulator::machine->barriers[16 * emulator::machine->rank()], emulator::machine->threads);
}
inline void __syncwarp() { emulator::share(0); }
inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return emulator::share(value)[lane]; }

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::share(value);
  return std::accumulate(values, values + 32, 0u);
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::share(value);
  return *std::max_element(values, values + 32);
}

inline unsigned __ballot_sync(unsigned mask, bool yes) {
  return __reduce_add_sync(mask, unsigned(yes) << threadIdx.x % 32);
}
inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }
inline unsigned atomicInc(unsigned* to, unsigned) { return (*to)++; }
inline void atomicOr(unsigned* to, unsigned value) { *to |= value; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return __builtin_clz(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fsub_rn(float a, float b) { return a - b == a - b ? a - b : __uint_as_float(0x7fffffff); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int shift) { return high << shift | low >> (32 - shift); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return value > 0.0f ? min(value, 1.0f) : 0.0f; }
inline float rsqrtf(float value) { return 1.0f / std::sqrt(value); }

// The C library's versions turn a signalling NaN into a quiet one; the GPU's return the other operand.
#define fmaxf(a, b) [](float x, float y) { return x != x || y > x ? y : x; }(a, b)
#define fminf(a, b) [](float x, float y) { return x != x || y < x ? y : x; }(a, b)

#define __expf(x) std::exp(x)
#define __logf(x) std::log(x)

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

namespace ptx {

using Mbarrier = unsigned long long;
inline emulator::Mbarrier& fields(Mbarrier* barrier) { return *reinterpret_cast<emulator::Mbarrier*>(barrier); }

template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(emulator::machine->shared(emulator::machine->rank()));
}

template <bool, class Vector>
Vector load(const Vector* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Vector) == 0) return *from;
  emulator::fault = "a misaligned vector load";
  return {};
}

inline float half_to_float(unsigned short bits) { return emulator::bit_cast<_Float16>(bits); }
inline unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - &shared_memory<char>();
}

template <class... Words>
void push_if(unsigned wanted, unsigned& address, Words... values) {
  const unsigned words[] = {unsigned(values)...};
  if (wanted) std::memcpy(&shared_memory<char>() + address, words, sizeof words), address += sizeof words;
}

inline void add_from_below(unsigned& value, int step) {
  const unsigned* values = emulator::share(value);
  if (int(threadIdx.x % 32) >= step) value += values[threadIdx.x % 32 - step];
}

template <class T>
T* pinned(T* pointer) {
  return pointer;
}

inline int load_once(const int* from) { return *from; }
inline int opaque(int value) { return value; }
inline void store_if(bool wanted, int* to, int value) { wanted && (*to = value); }
inline void pdl_wait() {}
inline void pdl_launch_dependents() {}
inline void fence_mbarrier_init() {}
inline void mbarrier_init(Mbarrier* barrier, unsigned arrivals = 1) {
  fields(barrier) = {0, arrivals, arrivals, 0, 0x60d};
}

inline void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) {
  if (!fields(barrier).arrivals_due--) emulator::fault = "an mbarrier was armed twice";
  fields(barrier).bytes_due += bytes;
  fields(barrier).settle();
}

inline void mbarrier_wait(Mbarrier* barrier, int parity) {
  emulator::wait_until([barrier, parity] { return fields(barrier).parity != parity; });
}

inline void dsmem_store_async(int rank, unsigned long long* slot, unsigned long long value, Mbarrier* barrier) {
  emulator::Machine& m = *emulator::machine;
  m.in_flight.push_back({m.in_block(slot, rank), value, m.in_block(barrier, rank)});
}

inline void cluster_arrive() { ++emulator::machine->fibres[emulator::machine->running].cluster_turns; }

inline void cluster_wait() {
  const auto& fibres = emulator::machine->fibres;
  emulator::wait_until([&fibres, turns = fibres[emulator::machine->running].cluster_turns, next = size_t(0)]() mutable {
    while (next < fibres.size() && (fibres[next].done || fibres[next].cluster_turns >= turns)) ++next;
    return next == fibres.size();
  });
}

inline void cluster_sync() { cluster_arrive(), cluster_wait(); }
inline int cluster_index() { return blockIdx.x / emulator::machine->blocks; }

}  // namespace ptx
