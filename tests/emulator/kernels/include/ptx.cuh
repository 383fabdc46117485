// Stands in for src/keysieve/kernels/include/ptx.cuh and for CUDA's built-ins, so that the kernels compile as host C++.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

namespace emulator {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

void __syncthreads();
inline void __syncwarp() { emulator::share(0); }
inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return emulator::share(value)[lane]; }
unsigned __reduce_add_sync(unsigned mask, unsigned value);
unsigned __reduce_max_sync(unsigned mask, unsigned value);
unsigned __match_any_sync(unsigned mask, unsigned value);

inline unsigned __ballot_sync(unsigned mask, bool yes) {
  return __reduce_add_sync(mask, unsigned(yes) << threadIdx.x % 32);
}
inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }
inline unsigned atomicInc(unsigned* to, unsigned) { return (*to)++; }
inline unsigned atomicMax(unsigned* to, unsigned value) { return std::exchange(*to, max(*to, value)); }
inline unsigned atomicOr(unsigned* to, unsigned value) { return std::exchange(*to, *to | value); }
template <class T>
T atomicCAS(T* to, T old, T value) {
  return std::exchange(*to, *to == old ? value : +*to);
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return __builtin_clz(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }
inline int __float2int_rn(float value) {
  return value != value ? 0 : std::clamp<double>(std::nearbyint(value), INT32_MIN, INT32_MAX);
}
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

inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a & 0xffff, b & 0xffff) | max(a >> 16, b >> 16) << 16; }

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
void mbarrier_init(Mbarrier* barrier, unsigned arrivals = 1);
void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes);
void mbarrier_wait(Mbarrier* barrier, int parity);
inline void mbarrier_wait_for_cluster(Mbarrier* barrier, int parity) { mbarrier_wait(barrier, parity); }
void dsmem_store_async(int rank, unsigned long long* slot, unsigned long long value, Mbarrier* barrier);
void cluster_arrive();
void cluster_wait();
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }
inline int cluster_index() { return blockIdx.x / emulator::machine->blocks; }

}  // namespace ptx
