// The emulated instructions that take long to compile or to run. They are built once for all kernels, and optimised.
#include "machine.h"

namespace ordering = emulator::ordering;

void __syncthreads() { ptx::named_barrier(0, emulator::machine->threads); }

unsigned __reduce_add_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::share(value);
  return std::accumulate(values, values + 32, 0u);
}

unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::share(value);
  return *std::max_element(values, values + 32);
}

unsigned __match_any_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::share(value);
  return std::accumulate(values, values + 32, 0u,
                         [=](unsigned bits, unsigned one) { return bits >> 1 | unsigned(one == value) << 31; });
}

namespace ptx {

void mbarrier_init(Mbarrier* barrier, unsigned arrivals) {
  fields(barrier) = {0, arrivals, arrivals, 0, 0x60d};
  ordering::initialised(barrier);
}

void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) {
  ordering::arrived(barrier);
  if (!fields(barrier).arrivals_due--) emulator::fault = "an mbarrier was armed twice";
  fields(barrier).bytes_due += bytes;
  fields(barrier).settle();
}

void mbarrier_wait(Mbarrier* barrier, int parity) {
  emulator::wait_until([barrier, parity] { return fields(barrier).parity != parity; });
  ordering::waited(barrier);
}

void dsmem_store_async(int rank, unsigned long long* slot, unsigned long long value, Mbarrier* barrier) {
  emulator::Machine& m = *emulator::machine;
  emulator::send({m.in_block(slot, rank), value, m.in_block(barrier, rank)});
}

void cluster_arrive() { ++emulator::machine->fibres[emulator::machine->running].cluster_turns; }

void cluster_wait() {
  const auto& fibres = emulator::machine->fibres;
  emulator::wait_until([&fibres, turns = fibres[emulator::machine->running].cluster_turns, next = size_t(0)]() mutable {
    while (next < fibres.size() && (fibres[next].done || fibres[next].cluster_turns >= turns)) ++next;
    return next == fibres.size();
  });
}

void named_barrier(int id, int threads) {
  emulator::BlockBarrier& barrier = emulator::machine->barriers[16 * emulator::machine->rank() + id];
  ordering::release(barrier.arrivals);
  if (barrier.arrived + 1 == threads) barrier.opened = std::exchange(barrier.arrivals, {});
  emulator::arrive_and_wait(barrier, threads);
  ordering::acquire(barrier.opened);
}

void copy(unsigned address, const void* from, int bytes, bool live, bool by_tma) {
  if (address % bytes || (live && reinterpret_cast<uintptr_t>(from) % bytes)) emulator::fault = "a misaligned copy";
  char* to = &shared_memory<char>() + address;
  std::memset(to, 0xff, bytes);  // it may land at once, so whoever still needs the old bytes gets NaN
  const ordering::Access access = ordering::by_running_warp(address, bytes);
  ordering::begin_copy(access, by_tma);
  emulator::copy_later([=] {
    live ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
    ordering::end_copy(access, by_tma);
  });
}

void cp_async_wait_all() {
  emulator::await_copies();
  emulator::wait_until([&copies = emulator::self().copies] { return copies.empty(); });
}

void cp_async_commit() { emulator::self().commits.push_back(emulator::self().landed + emulator::self().copies.size()); }

void wait_for_groups(int still_copying) {
  emulator::Fibre& self = emulator::self();
  if (int(self.commits.size()) <= still_copying) return;
  const size_t due = self.commits.end()[-1 - still_copying];
  if (due > self.landed) emulator::await_copies(self.landed + self.copies.size() - due);
  emulator::wait_until([&self, due] { return self.landed >= due; });
}

void cp_async_mbarrier_arrive(Mbarrier* barrier) {
  ++fields(barrier).arrivals_due;
  cp_async_mbarrier_arrive_noinc(barrier);
}

void cp_async_mbarrier_arrive_noinc(Mbarrier* barrier) {
  emulator::copy_later([barrier, warp = threadIdx.x / 32] {
    ordering::arrived_after_copies(barrier, warp);
    --fields(barrier).arrivals_due, fields(barrier).settle();
  });
  emulator::await_copies();
}

void copy_bulk(unsigned to, const void* from, int bytes, Mbarrier* barrier) {
  for (int at = 0; at < bytes; at += 16) copy(to + at, static_cast<const char*>(from) + at, 16, true, true);
  emulator::copy_later([=] { fields(barrier).bytes_due -= bytes, fields(barrier).settle(); });
  emulator::await_copies();
}

void copy_box(unsigned to, const TensorMap& map, int page, int token, int byte, Mbarrier* barrier) {
  for (unsigned at = 0; at < map.box_tokens * 128; at += 16) {
    const bool inside = page >= 0 && page < map.pages && token + at / 128 < map.page_size;
    const char* from = map.data + page * map.page_stride + (token + at / 128) * map.token_bytes + byte + at % 128;
    copy(to + (at ^ (at >> 3 & 0x70)), from, 16, inside, true);
  }
  emulator::copy_later(
      [barrier, bytes = map.box_tokens * 128] { fields(barrier).bytes_due -= bytes, fields(barrier).settle(); });
  emulator::await_copies();
}

template <class T>
static void add_later(T* to, unsigned from, int bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | from | bytes) % 16) emulator::fault = "a misaligned addition";
  const ordering::Access access = ordering::by_running_warp(from, bytes);
  ordering::begin_async_read(access);
  emulator::copy_later([=, words = reinterpret_cast<const T*>(&shared_memory<char>() + from)] {
    for (int n = 0; n < bytes / 4; ++n) to[n] += words[n];
    ordering::end_async_read(access);
  });
}

void tma_add(int* to, unsigned from, int bytes) { add_later(reinterpret_cast<unsigned*>(to), from, bytes); }
void tma_add(float* to, unsigned from, int bytes) { add_later(to, from, bytes); }

float e4m3_value(unsigned code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9);
  return (code & 127) == 127 ? NAN : code & 128 ? -size : size;
}

const std::array<float, 256> E4M3 = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) values[code] = e4m3_value(code);
  return values;
}();

unsigned to_e4m3(float low, float high) {
  const auto code = [](float value) -> unsigned {
    const float size = std::fabs(value);
    const unsigned above = std::lower_bound(&E4M3[1], &E4M3[126], size) - &E4M3[0];
    const float middle = (E4M3[above - 1] + E4M3[above]) / 2;
    return size != size ? 127 : std::signbit(value) << 7 | above - (size < middle || (size == middle && above % 2));
  };
  return code(low) | code(high) << 8;
}

uint2 e4m3_to_fp16(unsigned codes) {
  static const auto halves = [] {
    std::array<unsigned, 256> bits;
    for (int code = 0; code < 256; ++code) bits[code] = pack<Input::fp16>(E4M3[code], 0.0f);
    return bits;
  }();
  return {halves[codes & 255] | halves[codes >> 8 & 255] << 16, halves[codes >> 16 & 255] | halves[codes >> 24] << 16};
}

template <Input INPUT>
float widen(uint16_t bits) {
  return INPUT == Input::e4m3 ? E4M3[bits] : INPUT == Input::bf16 ? __uint_as_float(bits << 16) : half_to_float(bits);
}

// Calls `visit(k, address)` for the 32 bytes of one line of an operand, through its descriptor: with the 128-byte
// swizzle, or with none.
template <Input INPUT, class Visit>
void each_of_line(unsigned long long descriptor, bool across, int line, Visit visit) {
  const unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const unsigned stride = (descriptor >> 32 & 0x3fff) << 4, size = INPUT == Input::e4m3 ? 1 : 2;
  const int swizzle = descriptor >> 62;
  if (swizzle > 1 || (across && !swizzle)) emulator::fault = "an MMA operand in a layout that is not emulated";
  for (unsigned k = 0; k < 32 / size; ++k) {
    const unsigned plain = start + (across ? line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                                           : line / 8 * stride + line % 8 * 128 + k * size);
    const unsigned in_cores = start + line / 8 * stride + k * size / 16 * leading + line % 8 * 16 + k * size % 16;
    visit(k, swizzle ? plain ^ (plain >> 3 & 0x70) : in_cores);
  }
}

template <Input INPUT>
void read_line(const char* memory, unsigned long long descriptor, bool across, int line, float* values) {
  each_of_line<INPUT>(descriptor, across, line, [&](unsigned k, unsigned address) {
    const char* at = memory + address;
    values[k] = widen<INPUT>(INPUT == Input::e4m3 ? uint8_t(*at) : *reinterpret_cast<const uint16_t*>(at));
  });
}

// Calls `note` for each 16 bytes of shared memory that the running warp's part of an MMA reads.
template <Input INPUT>
void each_chunk(const Product& p, void (*note)(ordering::Access)) {
  const auto of_lines = [&](unsigned long long descriptor, bool across, int first, int count) {
    for (int line = first; line < first + count; line += across ? 8 : 1) {
      each_of_line<INPUT>(descriptor, across, line, [&](unsigned, unsigned address) {
        if (address % 16 == 0) note(ordering::by_running_warp(address, 16));
      });
    }
  };
  if (!p.held) of_lines(p.a, p.a_across, threadIdx.x % 128 / 32 * 16, 16);
  of_lines(p.b, p.b_across, 0, 2 * p.count);
}

// Two rows of a first operand, from the registers of a thread's quad.
template <Input INPUT>
void read_registers(const std::array<uint4, 4>& quad, float* upper, float* lower) {
  constexpr int SIZE = INPUT == Input::e4m3 ? 1 : 2, MASK = (1 << 8 * SIZE) - 1;
  for (int byte = 0; byte < 32; byte += SIZE) {
    const uint4& v = quad[byte % 16 / 4];
    upper[byte / SIZE] = widen<INPUT>((byte < 16 ? v.x : v.z) >> byte % 4 * 8 & MASK);
    lower[byte / SIZE] = widen<INPUT>((byte < 16 ? v.y : v.w) >> byte % 4 * 8 & MASK);
  }
}

template <Input INPUT>
void multiply_later(const Product& p) {
  std::array<uint4, 4> quad{};
  if (p.held) std::copy_n(emulator::share_vectors(*p.held) + threadIdx.x % 32 / 4 * 4, 4, quad.begin());
  if (threadIdx.x % 32 == 0) each_chunk<INPUT>(p, ordering::begin_async_read);
  emulator::multiply_later([p, quad, memory = &shared_memory<char>(), thread = threadIdx.x] {
    if (thread % 32 == 0) each_chunk<INPUT>(p, ordering::end_async_read);
    const int row = thread % 128 / 32 * 16 + thread % 32 / 4, column = thread % 4 * 2;
    float upper[32], lower[32], other[32];
    if (p.held) {
      if (std::memcmp(p.held, &quad[thread % 4], sizeof(uint4)))
        emulator::fault = "registers changed under a running MMA";
      read_registers<INPUT>(quad, upper, lower);
    } else {
      read_line<INPUT>(memory, p.a, p.a_across, row, upper), read_line<INPUT>(memory, p.a, p.a_across, row + 8, lower);
    }
    for (int n = 0; n < p.count / 2; ++n) {
      read_line<INPUT>(memory, p.b, p.b_across, n / 2 * 8 + column + n % 2, other);
      float* pair = p.sums + n / 2 * 4 + n % 2;
      double first = p.add ? pair[0] : 0, second = p.add ? pair[2] : 0;
      for (int k = 0; k < (INPUT == Input::e4m3 ? 32 : 16); ++k)
        first += upper[k] * other[k], second += lower[k] * other[k];
      pair[0] = first, pair[2] = second;
    }
  });
}

void multiply(const Product& p) {
  constexpr std::array BY_INPUT{multiply_later<Input::bf16>, multiply_later<Input::fp16>, multiply_later<Input::e4m3>};
  BY_INPUT[int(p.input)](p);
}

// The last lane to arrive multiplies for all.
template <Input INPUT>
void mma(float (&d)[4], const uint4& a, const uint2& b) {
  constexpr int SIZE = INPUT == Input::e4m3 ? 1 : 2, MASK = (1 << 8 * SIZE) - 1;
  emulator::Warp& warp = emulator::machine->warps[emulator::machine->running / 32];
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const unsigned words[] = {a.x, a.z, a.y, a.w, b.x, b.y};
  for (int word = 0; word < 6; ++word) {
    for (int byte = 0; byte < 4; byte += SIZE)
      warp.operands[word / 2 * 8 + g][(word % 2 * 16 + 4 * t + byte) / SIZE] =
          widen<INPUT>(words[word] >> 8 * byte & MASK);
  }
  auto& products = warp.products[warp.barrier.generation & 1];
  for (int n = 0; n < 4; ++n) products[n / 2 * 8 + g][2 * t + n % 2] = d[n];
  for (int n = 0; warp.barrier.arrived == 31 && n < 128; ++n) {
    const float *row = warp.operands[n / 8], *column = warp.operands[16 + n % 8];
    products[n / 8][n % 8] = std::inner_product(row, row + 32 / SIZE, column, double(products[n / 8][n % 8]));
  }
  emulator::arrive_and_wait(warp.barrier, 32);
  for (int n = 0; n < 4; ++n) d[n] = products[n / 2 * 8 + g][2 * t + n % 2];
}

template void mma<Input::bf16>(float (&)[4], const uint4&, const uint2&);
template void mma<Input::fp16>(float (&)[4], const uint4&, const uint2&);
template void mma<Input::e4m3>(float (&)[4], const uint4&, const uint2&);

unsigned fma_bf16(unsigned a, unsigned b, unsigned sum) {
  const auto half = [&](int shift) {
    const auto of = [&](unsigned pair) { return __uint_as_float(pair >> shift << 16); };
    return std::fma(of(a), of(b), of(sum));
  };
  return pack<Input::bf16>(half(0), half(16));
}

void wgmma_commit() { emulator::multiply_later(nullptr); }

uint4 load_matrices(unsigned address, bool transposed) {
  const unsigned *rows = emulator::share(address), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  if (address % 16) emulator::fault = "a misaligned matrix row";
  ordering::load(ordering::by_running_warp(address, 16));
  const auto word = [&](int matrix) {
    const auto at = [&](int row, int column) -> unsigned {
      return reinterpret_cast<uint16_t*>(&shared_memory<char>() + rows[8 * matrix + row])[column];
    };
    return transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

void stmatrix(unsigned address, uint4 v) {
  const unsigned *rows = emulator::share(address), words[] = {v.x, v.y, v.z, v.w};
  if (address % 16) emulator::fault = "a misaligned matrix row";
  ordering::store(ordering::by_running_warp(address, 16));
  for (int matrix = 0; matrix < 4; ++matrix) {
    char* row = &shared_memory<char>() + rows[8 * matrix + threadIdx.x % 32 / 4];
    reinterpret_cast<unsigned*>(row)[threadIdx.x % 4] = words[matrix];
  }
}

}  // namespace ptx
