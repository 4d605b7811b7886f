// Keys and values in 8 bits, as the three kernels pass them on. Both head dims are padded to DIM.
#pragma once
#include "../../visibility.cuh"

constexpr int kDim = DIM, kTileK = TILE_K;
constexpr int kSpan =
    kTileK < 128 ? kTileK : 128;  // the most keys that a row of transposed values, or a mask, can take

// Magnitudes are compared by their bits, in which NaN is the largest.
INLINE uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

// What one channel of one head is like, over the real keys of one sequence.
struct alignas(4) Channel {
  Element::Bits key_mean;
  uint8_t key_exponent, value_exponent;  // of the largest |key - mean|, and of the largest |value|

  INLINE float mean() const { return Element::unpack(key_mean).x; }
  // About the root of the keys' range. Keys are divided by it and queries multiplied, so each bears half of an outlier.
  INLINE float smoothing() const { return __uint_as_float(key_exponent + 127 << 22); }
  // Values over it are below 256.
  INLINE float value_scale() const {
    return __uint_as_float(value_exponent == 255 ? 0x7fffffff : max(value_exponent - 7, 1) << 23);
  }
};

template <int N>
struct alignas(4 * N < 16 ? 4 * N : 16) Channels {
  Channel at[N];
};

template <int N>
struct alignas(2 * N) Elements {
  Pair pairs[N / 2];
  INLINE float operator[](int i) const {
    return i % 2 ? Element::unpack(pairs[i / 2]).y : Element::unpack(pairs[i / 2]).x;
  }
};

struct Source {
  View rows;
  int dim;

  template <int N>
  INLINE Elements<N> read(int batch, int head, int row, int column) const {
    // Loaded in any case, since the compiler would not keep several conditional loads in flight.
    auto found = *reinterpret_cast<const Elements<N>*>(rows.row(batch, head, row) + 2 * min(column, dim - N));
    CUTE_UNROLL for (Pair& pair : found.pairs) pair = column < dim ? pair : 0;
    return found;
  }
};

struct Quantised {
  Span real_keys;
  const Range* sequences;  // (batch or 1, k_len): each key's, empty if no query sees it. Null for one in each sample.
  Channel* channels;       // (batch * heads, k_len or 1, kDim), at each sequence's first key
  float* key_scales;       // (batch * heads, tiles * kTileK). The keys of a sequence within a tile share theirs.
  int8_t* keys;            // (batch * heads, tiles * kTileK, kDim)
  uint8_t* values;         // (batch * heads, spans, kDim, kSpan) in FP8, which wgmma cannot transpose
  int sequences_stride, heads, k_len, tiles;

  // The real keys of this key's sequence.
  INLINE Range sequence_of(int batch, int key) const {
    const Range real = real_keys.read(batch, batch, k_len);
    if (!sequences) return real;
    const Range own = sequences[int64_t(batch) * sequences_stride + key];
    return {max(own.start, real.start), min(own.end, real.end)};
  }

  INLINE Channel* channels_of(int batch_head, int first_key) const {
    return channels + (sequences ? int64_t(batch_head) * k_len + first_key : batch_head) * kDim;
  }
  INLINE int64_t first_key_of(int batch_head, int tile = 0) const {
    return (int64_t(batch_head) * tiles + tile) * kTileK;
  }
};

// Adding this to a small number leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE uint32_t four_levels(const float* values, float factor) {
  auto level = [&](int i) { return __float_as_uint(fmaf(values[i], factor, kRounder)); };
  return __byte_perm(__byte_perm(level(0), level(1), 0x40), __byte_perm(level(2), level(3), 0x40), 0x5410);
}

INLINE float levels_per_unit(float absmax) { return absmax > 0x1p-100f ? __fdividef(127, absmax) : 0; }
