// Writes one tile of keys in int8, or one of values in FP8. A thread takes 8 channels of 4 keys.
#include "quantised.cuh"

struct Params {
  Source key, value;
  Quantised quantised;
};

constexpr int kKeys = 4, kWidth = 8, kPadding = -1;
static_assert(THREADS == kTileK / kKeys * kDim / kWidth);

using Rows = float[kKeys][kWidth];

struct Piece {
  const Quantised& quantised;
  const int* starts;  // of the tile's keys' sequences, or kPadding
  const int batch_head, tile;
  const int word = threadIdx.x / 4 % (kTileK / kKeys), column = (threadIdx.x / kTileK * 4 + threadIdx.x % 4) * kWidth;

  // In a channel of the values, one word holds the four keys whose scores one thread of the forward kernel has.
  INLINE int key(int n) const { return word / 4 * 16 + word % 4 * 2 + n / 2 * 8 + n % 2; }

  // The first key of the tile that shares this one's scale.
  INLINE int leader(int n) const {
    return starts[key(n)] == kPadding ? key(n) : max(starts[key(n)] - tile * kTileK, 0);
  }

  // (element - shift) / divisor, where affine(channel) gives those two. Padding is 0.
  template <class Affine>
  INLINE void read(const Source& source, Rows& rows, Affine affine) const {
    Elements<kWidth> stored[kKeys];
    const int batch = batch_head / quantised.heads, head = batch_head % quantised.heads;
    CUTE_UNROLL for (int n = 0; n < kKeys; ++n) stored[n] =
        source.read<kWidth>(batch, head, min(tile * kTileK + key(n), quantised.k_len - 1), column);
    float shifts[kWidth], factors[kWidth];
    int held = kPadding;
    CUTE_UNROLL for (int n = 0; n < kKeys; ++n) {
      const int start = starts[key(n)];
      if (start != held && start != kPadding) {
        held = start;
        const auto channels =
            *reinterpret_cast<const Channels<kWidth>*>(quantised.channels_of(batch_head, held) + column);
        CUTE_UNROLL for (int i = 0; i < kWidth; ++i) shifts[i] = affine(channels.at[i]).x,
                                                     factors[i] = __fdividef(1, affine(channels.at[i]).y);
      }
      CUTE_UNROLL for (int i = 0; i < kWidth; ++i) rows[n][i] =
          start == kPadding ? 0 : (stored[n][i] - shifts[i]) * factors[i];
    }
  }
};

INLINE void write_keys(const Piece& piece, const Rows& keys, uint32_t (&absmax)[kTileK]) {
  uint32_t largest = 0;
  CUTE_UNROLL for (int n = 0; n < kKeys; ++n) {
    CUTE_UNROLL for (float element : keys[n]) largest = max(largest, magnitude(element));
    if (n == kKeys - 1 || piece.leader(n + 1) != piece.leader(n))
      atomicMax(absmax + piece.leader(n), largest), largest = 0;
  }
  __syncthreads();
  CUTE_UNROLL for (int n = 0; n < kKeys; ++n) {
    const int64_t key = piece.quantised.first_key_of(piece.batch_head, piece.tile) + piece.key(n);
    const float range = __uint_as_float(absmax[piece.leader(n)]), factor = levels_per_unit(range);
    *reinterpret_cast<uint2*>(piece.quantised.keys + key * kDim + piece.column) = {four_levels(keys[n], factor),
                                                                                   four_levels(keys[n] + 4, factor)};
    if (piece.column == 0) piece.quantised.key_scales[key] = range * (1.f / 127);
  }
}

// NaN, which a weight of 0 would not keep from another sequence, is written as a number. The channel's scale keeps it.
INLINE uint32_t fp8_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(fminf(high, 448)), "f"(fminf(low, 448)));
  return pair;
}

INLINE void write_values(const Piece& piece, const Rows& values) {
  const int first = piece.word * kKeys;
  uint8_t* span = piece.quantised.values +
                  (piece.quantised.first_key_of(piece.batch_head, piece.tile) + first / kSpan * kSpan) * kDim;
  CUTE_UNROLL for (int i = 0; i < kWidth; ++i) *
      reinterpret_cast<uint32_t*>(span + (piece.column + i) * kSpan + first % kSpan) =
      fp8_pair(values[0][i], values[1][i]) | fp8_pair(values[2][i], values[3][i]) << 16;
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        1024 /
                                            THREADS) void attnlayers_quantise_keys(const __grid_constant__ Params p) {
  __shared__ int starts[kTileK];
  __shared__ uint32_t absmax[kTileK];
  grid_dependency_wait();
  const Quantised& quantised = p.quantised;
  const int batch_head = blockIdx.x / 2 / quantised.tiles, tile = blockIdx.x / 2 % quantised.tiles,
            batch = batch_head / quantised.heads;
  const Range real = quantised.real_keys.read(batch, batch, quantised.k_len).relative_to(tile * kTileK);
  if (real.end <= 0 || real.start >= kTileK) return;  // no query visits it
  if (const int n = threadIdx.x; n < kTileK) {
    const int key = tile * kTileK + n;
    const Range sequence = real.covers(n, 1) ? quantised.sequence_of(batch, key) : Range{0, 0};
    starts[n] = sequence.covers(key, 1) ? sequence.start : kPadding, absmax[n] = 0;
  }
  __syncthreads();
  const Piece piece{quantised, starts, batch_head, tile};
  Rows rows;
  if (blockIdx.x % 2) {
    piece.read(p.value, rows, [](Channel channel) { return float2{0, channel.value_scale()}; });
    write_values(piece, rows);
  } else {
    piece.read(p.key, rows, [](Channel channel) { return float2{channel.mean(), channel.smoothing()}; });
    write_keys(piece, rows, absmax);
  }
}
