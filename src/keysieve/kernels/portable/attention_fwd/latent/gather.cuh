// Gathering a tile of keys by `cp.async`, and dequantising it. Eight lanes take a key, so a warp takes four at a time.
#pragma once
#include "kernels/include/e4m3.cuh"
#include "kernels/include/e8m0.cuh"
#include "kernels/portable/attention_fwd/latent/storage.cuh"

// A scale as the sum of two bf16 values, with which a product is rounded to 16 bits as good as once.
template <bool POWER_OF_TWO>
struct SplitScale {
  u32 high, low;

  KS_INLINE SplitScale(float scale) {
    const float rest = scale - high_of(__float_as_uint(scale));
    high = __byte_perm(__float_as_uint(scale), 0, 0x3232), low = ptx::pack<INPUT>(rest, rest);
  }

  KS_INLINE u32 times(u32 shifted) const {
    constexpr u32 TWO_TO_THE_120 = 0x7b807b80, MINUS_ZERO = 0x80008000;
    const u32 values = ptx::fma_bf16(shifted, TWO_TO_THE_120, MINUS_ZERO);
    return ptx::fma_bf16(values, high, POWER_OF_TWO ? MINUS_ZERO : ptx::fma_bf16(values, low, MINUS_ZERO));
  }

  KS_INLINE uint4 times(uint2 codes) const {
    NanWatch watch;
    watch.see(codes.x), watch.see(codes.y);
    const uint2 a = shift_codes<INPUT>(codes.x), b = shift_codes<INPUT>(codes.y);
    return {watch.spoil(times(a.x)), times(a.y), times(b.x), times(b.y)};
  }
};

class Gather {
  static constexpr int ROUNDS = KEYS / (4 * WARPS), LAST = KeysInTiles<KEYS>::LISTS - 1;

  const Params& p;
  const KeysInTiles<KEYS> finder;
  const int part = warp::lane() % 8;
  Integer slot;  // this lane's of the next tile, which is read a tile ahead

  static KS_INLINE int key_of(int round) { return 4 * (round * WARPS + warp::index()) + warp::lane() / 8; }
  KS_INLINE u32 start_of(int tile) const { return (tile * p.splits + finder.work.split) * KEYS; }

  // How many of the row's first `keys`' tiles are this split's.
  KS_INLINE int own_tiles(u32 keys) const {
    return ((keys + KEYS - 1) / KEYS + p.splits - 1 - finder.work.split) / p.splits;
  }

  // A key that must not be read is zeros.
  template <int LIST>
  KS_INLINE u32 copy(int tile, int stage) const {
    constexpr Stored S = stored<LIST>();
    const Key own = REACH == Reach::slots ? finder.template at_slot<LIST>(slot) : finder.find(tile, warp::lane());
    const u32 live = warp::ballot(own.first);
    if (!live) return 0;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int key = key_of(round);
      const char* from = shfl_pointer(own.first, key);
      const u32 to = per_lane(ptx::shared_address(destination(key, stage) + part));
      const i64 step = p.sources[LIST].keys.strides[2];
      constexpr Reuse REUSE = KS_READ_ONCE ? Reuse::none : Reuse::l2;
#pragma unroll
      for (int at = 0; at < S.quantized; at += 128) {
        if (at + 128 <= S.quantized || at + 16 * part < S.quantized)
          copy_chunk<S.access, 1, REUSE>(to + at, from, step, at / 16 + part, from ? 16 : 0);
      }
#pragma unroll
      for (int at = 0; at < 2 * (DIM - S.quantized); at += 128) {
        copy_chunk<S.access, 2, REUSE>(to + S.quantized + at, from + S.tail_at, S.quantized ? 2 : step, at / 16 + part,
                                       from ? 16 : 0);
      }
      if constexpr (S.quantized) {
        const char* scales = shfl_pointer(own.second, key);
        u32* words = reinterpret_cast<u32*>(destination(key, stage) + (2 * DIM - S.quantized) / 16);
        for (int word = part; word < max(S.scale_words, 1); word += 8) {
          if (S.scale_words && from) {
            ptx::cp_async_4(ptx::shared_address(words + word), scales + 4 * word);
          } else {
            words[word] = u64(scales);
          }
        }
      }
    }
    return live;
  }

#if KS_RAW_BYTES
  static KS_INLINE uint4* destination(int key, int) { return smem().raw[key].chunks; }

  template <int LIST>
  KS_INLINE void dequantize_key(int key) const {
    constexpr Stored S = stored<LIST>();
    constexpr int UNITS = S.quantized / 64;  // of 8 codes for each lane
    const uint4* raw = smem().raw[key].chunks;
    uint4* to = smem().tiles[0][key].chunks + part;
    if constexpr (UNITS > 0) {
      const u32* words = reinterpret_cast<const u32*>(raw + (2 * DIM - S.quantized) / 16);
      uint2 codes[UNITS];
      float scales[UNITS];
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit) {
        const int group = 64 * unit / S.group + (S.group < 64 ? 8 * part / S.group : 0);
        const u32 exponent = words[group / 4] >> group % 4 * 8 & 255;
        scales[unit] = __uint_as_float(S.exponent_scales ? scale_bits(exponent) : words[group]);
        codes[unit] = reinterpret_cast<const uint2*>(raw)[8 * unit + part];
      }
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit)
        to[8 * unit] = SplitScale<S.exponent_scales>(scales[unit]).times(codes[unit]);
    }
#pragma unroll
    for (int unit = UNITS; unit < DIM / 64; ++unit) to[8 * unit] = raw[8 * unit - 4 * UNITS + part];
  }
#else
  static KS_INLINE uint4* destination(int key, int stage) { return smem().tiles[stage][key].chunks; }
#endif

 public:
  KS_INLINE Gather(const Params& p_, const WorkTile& work) : p(p_), finder(p_, work) {
    if (REACH == Reach::slots) slot = finder.listed(start_of(0) + warp::lane());
  }

  // This split's, but for trailing padding.
  KS_INLINE int count_tiles() const {
    if (REACH == Reach::window) return own_tiles(min(finder.seen, int(p.window)));
    if (REACH == Reach::blocks) return own_tiles(p.sources[0].k * BLOCK_SIZE);
    constexpr int AT_ONCE = 4;
    int tiles = own_tiles(finder.extra_start() + (EXTRA_PAGE_SIZE ? p.sources[1].k : 0));
#pragma unroll 1
    for (; tiles > AT_ONCE; tiles -= AT_ONCE) {
      bool any = false;
#pragma unroll
      for (int n = 1; n <= AT_ONCE; ++n) any |= finder.listed(start_of(tiles - n) + warp::lane()) >= 0;
      if (warp::ballot(any)) break;
    }
    return tiles;
  }

  // Starts to copy the tiles, in order. Returns a bit for each key that is live; if none is, nothing is copied.
  KS_INLINE u32 request(int tile) {
    const u32 live = finder.in_extra(start_of(tile)) ? copy<LAST>(tile, tile % 2) : copy<0>(tile, tile % 2);
    if (REACH == Reach::slots) slot = finder.listed(start_of(tile + 1) + warp::lane());
    return live;
  }

  // The keys that this warp copied, which it may then overwrite.
  KS_INLINE void dequantize(int tile) const {
#if KS_RAW_BYTES
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      finder.in_extra(start_of(tile)) ? dequantize_key<LAST>(key_of(round)) : dequantize_key<0>(key_of(round));
    __syncwarp();
#endif
  }
};
