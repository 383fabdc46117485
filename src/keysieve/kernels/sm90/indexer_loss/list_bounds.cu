// Raises the `Bound` of each key that one row lists, before list_bwd.cu adds to it. A listing adds at most
//   |d_loss · dI| · the largest, over the dims, of Σ over index heads of |weight · q|
// A thread has one dim, and then some of the entries.
#include "kernels/include/fixed_point.cuh"
#include "kernels/sm90/indexer_loss/heads.cuh"

constexpr int HEADS = KS_HEADS, THREADS = 128;

using Integer = int;

KS_HOST_STRUCT(Params, PARAMS);

struct SharedStorage {
  Repeats repeats;
  u32 largest[THREADS / 32];
};

static_assert(sizeof(SharedStorage) == KS_SHARED_BYTES, "the plan has another shared memory layout");

extern "C" __global__ void __launch_bounds__(THREADS) keysieve_loss_list_bounds(const __grid_constant__ Params p) {
  SharedStorage& s = ptx::shared_memory<SharedStorage>();
  const int row = blockIdx.x;
  const auto weight_of = [&](int head) { return head < HEADS ? head_factor(p.weights, row, head) : 0.0f; };
  const float weights[] = {weight_of(warp::lane()), weight_of(32 + warp::lane())};
  float sum = 0.0f;
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    const float weight = __uint_as_float(warp::shfl(__float_as_uint(weights[head / 32]), head % 32));
    sum += fabsf(weight * low_of(reinterpret_cast<const u16*>(p.q.at(row, head))[threadIdx.x]));
  }
  if (const u32 largest = warp::reduce_max(abs_bits(__float_as_uint(sum))); warp::lane() == 0)
    s.largest[warp::index()] = largest;
  s.repeats.clear(threadIdx.x, THREADS);
  __syncthreads();

  const float size = __uint_as_float(warp::reduce_max(s.largest[warp::lane() % 4])) * p.d_loss.real(row);
#pragma unroll 4
  for (int entry = threadIdx.x; entry < p.k; entry += THREADS)
    if (const int slot = p.slots(row, entry); is_below(slot, p.count)) s.repeats.note(slot);
  __syncthreads();
#pragma unroll 4
  for (int entry = threadIdx.x; entry < p.k; entry += THREADS) {
    const int slot = p.slots(row, entry);
    const u32 most = abs_bits(__float_as_uint(size * p.d_scores.row_ptr(row)[entry]));
    if (!is_below(slot, p.count)) continue;
    if (most > p.bounds[slot].most) atomicMax(&p.bounds[slot].most, most);  // a stale value only costs the atomic
    s.repeats.count(slot, p.bounds);
  }
}
