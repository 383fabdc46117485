// Each thread of a cluster is a fibre. The scheduler runs one warp at a time, picked at random, until it
// blocks, and delivers messages between blocks late and out of order. So a warp can run far ahead of the
// others, as on a GPU, and a missing barrier shows. Shared memory starts as garbage and ends in a guard.
#include <memory>
#include <random>

#include "machine.h"

namespace emulator {

void wait_until(std::function<bool()> ready) {
  Fibre& self = machine->fibres[machine->running];
  self.ready = std::move(ready);
  if (!_setjmp(self.resume)) _longjmp(machine->scheduler, 1);
}

void arrive_and_wait(Barrier& barrier, int count) {
  const unsigned generation = barrier.generation;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.generation;
  wait_until([&barrier, generation] { return barrier.generation != generation; });
}

const unsigned* share(unsigned value) {
  Warp& warp = machine->warps[machine->running / 32];
  unsigned* values = warp.values[warp.barrier.generation & 1];
  values[machine->running % 32] = value;
  arrive_and_wait(warp.barrier, 32);
  return values;
}

const uint4* share_vectors(uint4 value) {
  Warp& warp = machine->warps[machine->running / 32];
  uint4* vectors = warp.vectors[warp.barrier.generation & 1];
  vectors[machine->running % 32] = value;
  arrive_and_wait(warp.barrier, 32);
  return vectors;
}

void send(Message message) { machine->in_flight.push_back(message); }
void copy_later(std::function<void()> step) { self().copies.push_back(std::move(step)), ++machine->pending_copies; }

void await_copies(int but_for) {
  const int all = self().copies.size() - but_for;
  machine->awaited_copies += all - std::exchange(self().awaited_copies, all);
}

void multiply_later(std::function<void()> step) { self().products.push_back(std::move(step)); }

void finish_products(int groups_left) {
  auto& products = self().products;
  for (int groups = std::count(products.begin(), products.end(), nullptr); groups > groups_left; products.pop_front())
    products.front() ? products.front()() : void(--groups);
}

void fibre_main() {
  kernel();
  machine->fibres[machine->running].done = true;
  --machine->alive[machine->rank()];
  _longjmp(machine->scheduler, 1);
}

__attribute__((noinline)) void run_until_blocked(Fibre& fibre) {
  if (_setjmp(machine->scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  setcontext(&fibre.context);
}

// Runs a warp's lanes, from a random one on, until none can go on. Returns whether any did.
bool run_warp(Machine& m, int warp, std::mt19937& random) {
  bool any = false;
  for (bool moved = true; moved; any |= moved) {
    moved = false;
    const unsigned start = random(), step = random() | 1;
    for (unsigned i = 0; i < 32; ++i) {
      m.running = warp * 32 + (start + i * step) % 32;
      Fibre& fibre = m.fibres[m.running];
      if (fibre.done || (fibre.ready && !fibre.ready())) continue;
      threadIdx.x = m.running % m.threads, blockIdx.x = m.first_block + m.rank();
      running_shared = m.shared(m.rank());
      run_until_blocked(fibre);
      moved = true;
    }
  }
  return any;
}

void deliver_some(Machine& m, std::mt19937& random) {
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

void finish_copies(Machine& m, Fibre& fibre) {
  m.pending_copies -= fibre.awaited_copies, m.awaited_copies -= fibre.awaited_copies;
  fibre.landed += fibre.awaited_copies;
  for (; fibre.awaited_copies; fibre.copies.pop_front(), --fibre.awaited_copies) fibre.copies.front()();
}

void run_cluster(int first_block, int blocks, int threads, int shared_bytes, char* stacks, std::mt19937& random) {
  Machine m{threads, blocks, first_block, shared_bytes};
  machine = &m, running_shared_bytes = shared_bytes;
  ordering::begin_cluster();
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
    if (!moved && m.awaited_copies) {  // only when nothing else can run, and then only some threads'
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

const char* run_grid(int blocks, int cluster, int threads, int shared_bytes, unsigned seed) {
  std::mt19937 random(seed);
  const std::unique_ptr<char[]> stacks(new char[cluster * threads * STACK_BYTES]);
  fault = nullptr, gridDim.x = blocks;
  for (int first = 0; first < blocks && !fault; first += cluster)
    run_cluster(first, cluster, threads, shared_bytes, stacks.get(), random);
  running_shared_bytes = 0;
  return fault;
}

}  // namespace emulator
