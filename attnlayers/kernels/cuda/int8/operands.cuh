// What the int8 kernels pass each other, and how outliers reach the tensor cores.
#pragma once
#include "../common/fragment.cuh"

constexpr int kPieceWidth = 16, kWindow = 128;  // the columns that a thread takes at once, and that a tile does
constexpr bool kGrouped = GROUPED;

// Sixteen neighbouring activations.
struct alignas(16) Piece {
  Pair pairs[kPieceWidth / 2];
};

INLINE float widened(Element::Bits bits) { return Element::unpack(Element::join(bits, bits)).x; }

INLINE int sum_up_to_lane(int value) {
  CUTE_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// Neighbouring tokens of one group. There may be none.
struct TokenTile {
  int index, first, end, group;
};

struct Tokens {
  const char* input;
  int64_t input_stride;    // in bytes
  int8_t* levels;          // (count, padded_width): the inliers, and 0 elsewhere
  uint16_t* outlier_bits;  // (count, padded_width / 16)
  float* scales;           // what one level is worth in each token
  const int*
      group_ends;  // if kGrouped, the tokens are sorted into groups with a weight each, such as a mixture's experts
  int count, width, padded_width, groups;

  // For a whole warp. The host launches as many tiles as any sizes of the groups could need.
  INLINE TokenTile tile(int index, int size) const {
    if constexpr (kGrouped) return grouped_tile(index, size);
    else return {index, index * size, min(index * size + size, count), 0};
  }

  INLINE TokenTile grouped_tile(int index, int size) const {
    CUTE_NO_UNROLL for (int base = 0, rest = index; base < groups; base += 32) {
      auto end_of = [&](int group) { return group < 0 ? 0 : clamp(group_ends[min(group, groups - 1)], 0, count); };
      const int start = end_of(base + lane() - 1), end = end_of(base + lane());
      const int own = (max(end - start, 0) + size - 1) / size, running = sum_up_to_lane(own);
      if (const unsigned beyond = __ballot_sync(kWholeWarp, rest < running)) {
        auto owners = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(beyond) - 1); };
        const int first = start + (rest - running + own) * size;
        return {index, owners(first), owners(min(first + size, end)), base + __ffs(beyond) - 1};
      }
      rest -= __shfl_sync(kWholeWarp, running, 31);
    }
    return {index, 0, 0, 0};
  }

  INLINE const Element::Bits* row(int token) const {
    return reinterpret_cast<const Element::Bits*>(input + token * input_stride);
  }
  INLINE Piece piece(int token, int column) const { return *reinterpret_cast<const Piece*>(row(token) + column); }
  INLINE int8_t* levels_at(int token, int column) const { return levels + int64_t(token) * padded_width + column; }
  INLINE uint16_t* bits_at(int token, int column) const {
    return outlier_bits + (int64_t(token) * padded_width + column) / kPieceWidth;
  }
};

// What turns one output feature's sum into its value.
struct Affine {
  float scale, bias;
  INLINE float operator()(float sum) const { return sum * scale + bias; }
};

struct Layer {
  const int8_t* weight;  // (groups, features, width)
  const float* scales;
  const void* bias;  // may be null
  Element::Bits* out;
  int features, bias_is_float32;

  // It takes a feature beyond the last, as a tile that overhangs has, for the last.
  INLINE int place(int group, int feature) const { return group * features + min(feature, features - 1); }
  INLINE const int8_t* row(int group, int feature, int width) const {
    return weight + int64_t(place(group, feature)) * width;
  }
  INLINE Affine affine(int group, int feature) const {
    feature = place(group, feature);
    if (!bias) return {scales[feature], 0};
    if (bias_is_float32) return {scales[feature], static_cast<const float*>(bias)[feature]};
    return {scales[feature], widened(static_cast<const Element::Bits*>(bias)[feature])};
  }

  INLINE Element::Bits* output(int token, int feature) const { return out + int64_t(token) * features + feature; }
  INLINE void store(int token, int feature, float value) const {
    const Pair pair = Element::pack(value, value);
    *output(token, feature) = reinterpret_cast<const Element::Bits&>(pair);
  }
};

// The n-th tile's tokens and features. Tiles go through all the features for one band of tokens, which stays in L2.
INLINE int2 tile_in_bands(int n, int token_tiles, int feature_tiles) {
  constexpr int kBandTiles = kGrouped ? 1 : 8;
  const int band_start = n / (kBandTiles * feature_tiles) * kBandTiles, in_band = n - band_start * feature_tiles;
  const int band_tiles = min(kBandTiles, token_tiles - band_start);
  return {band_start + in_band % band_tiles, in_band / band_tiles};
}

struct OutlierList {
  int steps;
  int by_windows;  // whether each step's columns lie in one window, so that its weights can come as a tile
};

// The columns in which any token of a tile has an outlier, and the tokens' outliers in those columns.
struct Gathered {
  // A step's columns ascend. It is filled up with the first column of its window, or of all, and values of 0.
  static constexpr int kStep = 64;

  uint16_t* values;    // (kTerms, tokens, padded_width)
  int* columns;        // (tiles, padded_width)
  OutlierList* lists;  // (tiles)
};

// Outliers are multiplied in 16 bits, which hold any int8 weight exactly. A float32 is the sum of three bfloat16 terms.
using Outlier = OUTLIER;
constexpr int kTerms = kElementBytes == 4 ? 3 : 1;

INLINE uint32_t take_term(float2& rest) {
  if constexpr (kTerms == 1) return Outlier::pack(rest.x, rest.y);
  const uint32_t term = __byte_perm(__float_as_uint(rest.x), __float_as_uint(rest.y), 0x7632);
  rest = {rest.x - BF16::unpack(term).x, rest.y - BF16::unpack(term).y};
  return term;
}

// Adding this to a small number leaves the nearest integer in the low bits. The conversion instructions are slower.
constexpr float kRounder = 0x1.8p23f;

INLINE float small_integer_as_float(int value) { return __int_as_float(__float_as_int(kRounder) + value) - kRounder; }

// In float16, 1024 plus a byte has that byte for its low bits. These are two weights of 0, each raised by 128.
constexpr uint32_t kRaisedZeros = 0x64806480;

INLINE uint32_t lowered(uint32_t raised) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(raised) : "r"(kRaisedZeros));
  return raised;
}

INLINE uint32_t weight_pair(int low, int high) {
  if constexpr (cute::is_same_v<Outlier, BF16>)
    return BF16::pack(small_integer_as_float(low), small_integer_as_float(high));
  return lowered(__byte_perm(low, high, 0x4400) & 0x00ff00ff ^ kRaisedZeros);
}

// Of the two weights in one half of a word. Float16 has no need to take them apart.
INLINE uint32_t weight_pair_in(uint32_t word, int half) {
  if constexpr (cute::is_same_v<Outlier, F16>)
    return lowered(__byte_perm(word ^ 0x80808080, kRaisedZeros, half ? 0x5352 : 0x5150));
  const uint32_t two = word >> 16 * half;
  return weight_pair(int8_t(two), int8_t(two >> 8));
}
