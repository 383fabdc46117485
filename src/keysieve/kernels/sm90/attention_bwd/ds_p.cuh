// What the two dQ kernels for latents share: their work tiles, finding dS and P, and storing those for the dKV kernels.
//   P = exp(scale · Q Kᵀ - lse)    dS = scale · P ∘ (dO Vᵀ - delta)    dQ = dS K
// One WGMMA has a head's Q in row g and its dO in row g + 8, so a thread gets both S and dP, and a quad has one head.
#pragma once
#include "kernels/sm90/attention_bwd/params.cuh"

constexpr int STAGES = KS_STAGES, GROUPS_AT_ONCE = KS_GROUPS_AT_ONCE, WG_WARPS = WARPGROUP / 32;
constexpr int GROUP_PLANES = 2 * GROUP / PLANE_ROWS, WORK_TILES_PER_ROW = GROUPS / GROUPS_AT_ONCE;

using DsPTile = SwizzleAtom<2 * GROUP>;  // dS and then P, for a group's heads and a tile of keys

// GROUPS_AT_ONCE groups of heads of one row.
struct WorkTile {
  int row, group;
  Summary summary;

  KS_INLINE WorkTile(const Params& p, u32 index)
      : row(index / WORK_TILES_PER_ROW),
        group(index % WORK_TILES_PER_ROW * GROUPS_AT_ONCE),
        summary(p.summaries[row]) {}
  KS_INLINE int tiles() const { return uniform((summary.live + KEYS - 1) / KEYS); }
};

template <class Visit>
KS_INLINE void each_work_tile(const Params& p, Visit visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < p.rows * WORK_TILES_PER_ROW; index += gridDim.x) visit(WorkTile(p, index));
}

// The largest magnitudes so far, of the low and of the high halves. NaN is the largest.
KS_INLINE u32 larger(u32 sizes, u32 pair) { return __vmaxu2(sizes, pair & 0x7fff7fff); }

KS_INLINE float max_of_quad(u32 sizes) {
  u32 size = max(sizes << 16, sizes & 0xffff0000);
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2) size = max(size, warp::shfl(size, warp::lane() ^ mask));
  return __uint_as_float(size);
}

// A thread's quarter of one head's results from the forward pass. A padded head has the last one's.
struct Forward {
  uint4 out[2 * VALUE_ATOMS];
  float lse, d_lse;
  float* delta;  // where that goes, unless the head is padding

  KS_INLINE Forward(const Params& p, int row, int given) {
    const int head = min(given, HEADS - 1);
    const auto real = [&](const Strided& of) { return reinterpret_cast<float*>(of.at(row, head)); };
    lse = *real(p.lse), d_lse = *real(p.d_lse), delta = given < HEADS ? real(p.deltas) : nullptr;
#pragma unroll
    for (int n = 0; n < 2 * VALUE_ATOMS; ++n)
      out[n] = ptx::load<true>(reinterpret_cast<const uint4*>(p.out.at(row, head)) + 4 * n + threadIdx.x % 4);
  }
};

struct HeadStats {
  float lse, delta, max_q, max_d_out;  // the first is in base 2

  // All but `max_q`, from the head's dO, which is row `r` of `atoms`.
  KS_INLINE void find(const Forward& forward, SwizzleAtom<KEYS>* atoms, int r, bool stores_delta) {
    u32 sizes = 0;
    float product = 0.0f;
#pragma unroll
    for (int n = 0; n < 2 * VALUE_ATOMS; ++n) {
      const uint4 d_out = atoms[n / 2].at<uint4>(atoms->offset(r, n % 2 * 4 + threadIdx.x % 4)), out = forward.out[n];
      const uint2 pairs[] = {{d_out.x, out.x}, {d_out.y, out.y}, {d_out.z, out.z}, {d_out.w, out.w}};
#pragma unroll
      for (const auto [x, y] : pairs)
        product = fmaf(high_of(x), high_of(y), fmaf(low_of(x), low_of(y), product)), sizes = larger(sizes, x);
    }
    product = sum_of_quad(product), max_d_out = max_of_quad(sizes);
    delta = forward.delta ? product - forward.d_lse : 0.0f;
    lse = forward.delta && forward.lse != minus_infinity() ? forward.lse * LOG2_E : 0.0f;
    if (forward.delta && threadIdx.x % 4 == 0 && stores_delta) *forward.delta = delta;
  }

  // `max_abs` has one for each row of a group's [Q; dO].
  KS_INLINE void store_max_abs(float* max_abs) const {
    if (const int side = threadIdx.x % 4; side < 2)
      max_abs[GROUP * side + threadIdx.x % WARPGROUP / 4] = side ? max_d_out : max_q;
  }
};

// A thread's part of a tile's dS and P. Entries from `live` on are padding, with P = 0.
struct Softmax {
  u32 ds[8], probs[8];

  KS_INLINE Softmax(const HeadStats& head, const float (&products)[KEYS / 2], float scale, int live) {
    float probs_of[KEYS / 4];
#pragma unroll
    for (int n = 0; n < KEYS / 4; ++n)
      probs_of[n] = ptx::exp2(fmaf(products[n / 2 * 4 + n % 2], scale * LOG2_E, -head.lse));
    if (live < KEYS) {
      const int own_live = live - 2 * (ptx::recompute(threadIdx.x) % 4);
#pragma unroll
      for (int n = 0; n < KEYS / 4; ++n) probs_of[n] = n / 2 * 8 + n % 2 < own_live ? probs_of[n] : 0.0f;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const auto d_score = [&](int e) {
        return probs_of[2 * n + e] * fmaf(products[4 * n + 2 + e], scale, -scale * head.delta);
      };
      probs[n] = ptx::pack<INPUT>(probs_of[2 * n], probs_of[2 * n + 1]),
      ds[n] = ptx::pack<INPUT>(d_score(0), d_score(1));
    }
  }

  KS_INLINE void store(DsPTile& tile) const {
    const u32 thread = ptx::recompute(threadIdx.x);
#pragma unroll
    for (int n = 0; n < 8; n += 4) {
      const u32 to = tile.address() + tile.offset(8 * Fragment(thread).warp + thread % 8, n + thread % 32 / 8);
      ptx::stmatrix(to, {ds[n], ds[n + 1], ds[n + 2], ds[n + 3]});
      if (FOR_KEYS) ptx::stmatrix(to + GROUP * 128, {probs[n], probs[n + 1], probs[n + 2], probs[n + 3]});
    }
  }
};

// Where row `r` of a group's [Q; dO] lies if its rows are in the WGMMA's order.
KS_INLINE int interleaved(int r) { return r % GROUP / 8 * 16 + r / GROUP * 8 + r % 8; }

// A warp stores the `part`-th 16 dims of an atom of a group's [Q; dO], for bwd_dkv_smem.cu.
template <bool INTERLEAVED>
KS_INLINE void store_fragments(const Params& p, int row, int group, int atom, int part, const SwizzleAtom<KEYS>& from) {
  const int lane = ptx::recompute(threadIdx.x) % 32, matrix = lane / 8;
  uint4* to = p.fragments_of(row, atom) + 2 * GROUP * 8 * group + 32 * part + lane;
#pragma unroll
  for (int step = 0; step < 2 * GROUP / 16; ++step) {
    const int r = 16 * step + matrix / 2 * 8 + lane % 8;
    const int offset = from.offset(INTERLEAVED ? interleaved(r) : r, 2 * part + matrix % 2);
    ptx::store_evicting_first(to + step * WARPGROUP, ptx::ldmatrix<true>(from.address() + offset));
  }
}

// A warp takes the 16 entries of `at.warp`, and a quad two of those: `at.row` and `at.row + 8`. Gives the most that the
// row adds to the first one's key in a quad's even lanes, and to the second one's in its odd lanes, if no other group
// adds more than this one. `max_abs` has those of this lane's pairs of rows, STRIDE apart.
template <int STRIDE>
KS_INLINE float store_ds_p(const Params& p, int row, int group, int tile, const Fragment& at, const DsPTile& from,
                           const float2* max_abs) {
  float most[2] = {};
#pragma unroll
  for (int plane = 0; plane < GROUP_PLANES; ++plane) {
    uint4* to = p.ds_p_of(row, GROUP_PLANES * group + plane) + 4 * (KEYS * tile + at.row) + at.quad_lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = DsPTile::offset(PLANE_ROWS * plane + warp::lane(), 2 * at.warp + half);
      const uint4 vector = ptx::ldmatrix<true>(from.address() + offset);
      ptx::store_evicting_first(to + 32 * half, vector);
      const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        most[half] = fmaf(fabsf(low_of(pairs[n])), max_abs[STRIDE * (4 * plane + n)].x, most[half]);
        most[half] = fmaf(fabsf(high_of(pairs[n])), max_abs[STRIDE * (4 * plane + n)].y, most[half]);
      }
    }
  }
  const bool odd = at.quad_lane % 2;
  const float of_pair = (odd ? most[1] : most[0]) + shfl_xor(odd ? most[0] : most[1], 1);
  return GROUPS * (of_pair + shfl_xor(of_pair, 2));
}

// With what `store_ds_p` gave, and the slot of that entry.
KS_INLINE void raise_bound(const Params& p, int slot, float most) {
  if (slot >= 0 && threadIdx.x % 4 < 2) atomicMax(&p.bounds[slot].most, abs_bits(__float_as_uint(most)));
}
