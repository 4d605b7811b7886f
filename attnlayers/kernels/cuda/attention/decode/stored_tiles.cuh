// A tile of stored keys and values, in 16 bits or in 8, and a warp's two products with it.
// A warp takes kDepth of the keys' columns and kWidth of the values'.
#pragma once
#include "../mma_sync.cuh"

struct Pools {
  View key, value;
  View key_scale, value_scale;  // of int8 pools, one float for each row
  int head_dim, value_dim;
};

// Which rows a tile holds.
struct TilePlace {
  const PageTable& table;
  int batch, head, key;
  Range real;
};

template <int kTileK, int kDepth, int kWidth, bool kSharesValues>
struct WideTiles {
  PaddedTile<kTileK, HEAD_DIM> keys;
  PaddedTile<kSharesValues ? 1 : kTileK, VALUE_DIM> values;  // in latent attention they are the keys' first columns

  INLINE void load(const Pools& from, const TilePlace& at) {
    keys.load_pages(from.key, at.table, at.batch, at.head, at.key, at.real, from.head_dim);
    if constexpr (!kSharesValues)
      values.load_pages(from.value, at.table, at.batch, at.head, at.key, at.real, from.value_dim);
  }

  // The thread's four of a query's 16 columns, as the two words of a left operand.
  static INLINE uint2 query_words(const char* row, int columns) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(row) + lane() % 4;
    return {columns > 0 ? words[0] : 0, columns > 8 ? words[4] : 0};
  }

  INLINE void add_scores(Fragment<kTileK>& scores, const Factor<Element> (&query)[kDepth / 16], int column) const {
    CUTE_UNROLL for (int depth = 0; depth < kDepth; depth += 16) CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 8) {
      Factor<Element> right;
      keys.from(0, column).template read<false, false>(right.words, 2 * i, 2 * depth);
      query[depth / 16].multiply_into(scores + i, right, 0);
      query[depth / 16].multiply_into(scores + i + 4, right, 1);
    }
  }

  INLINE void finish_scores(Fragment<kTileK>&) const {}

  // Calls also(the weights as the product takes them).
  template <class Also>
  INLINE void add_output(Fragment<kWidth> (&output)[1], const Fragment<kTileK>& weights, int column, Also also) const {
    Operand<kTileK> packed[1];
    pack_operand(weights, packed[0]);
    also(packed[0]);
    if constexpr (kSharesValues) add_times(output, packed, keys.from(0, column));
    else add_times(output, packed, values.from(0, column));
  }

  static INLINE void store(const Fragment<kWidth>& output, int half, float factor, float* row, int columns) {
    store_row<F32>(output, half, factor, reinterpret_cast<char*>(row), columns);
  }
};

// Bytes 0 and 2 of a word, as two 16-bit floats. Their bits are placed in a float's mantissa, which takes no
// conversion.
template <class Wide>
INLINE uint32_t widened(uint32_t word) {
  uint32_t pair;
  if constexpr (cute::is_same_v<Wide, F16>) {  // (1024 + 128 + x) - 1152
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(word & 0x00ff00ff ^ 0x64806480), "r"(0x64806480));
  } else {  // (128 + the low seven bits) - (128, or 256 if x is negative)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(word & 0x007f007f | 0x43004300), "r"(0x3f803f80), "r"(word & 0x00800080 | 0xc300c300));
  }
  return pair;
}

// ldmatrix gives a thread four neighbouring bytes, so both products take the even columns first and then the odd ones.
template <int kTileK, int kDepth, int kWidth>
struct Int8Tiles {
  PaddedTile<kTileK, HEAD_DIM, 1> keys;
  PaddedTile<kTileK, VALUE_DIM, 1> values;
  alignas(16) float key_scales[kTileK], value_scales[kTileK];

  INLINE void load(const Pools& from, const TilePlace& at) {
    keys.load_pages(from.key, at.table, at.batch, at.head, at.key, at.real, from.head_dim);
    values.load_pages(from.value, at.table, at.batch, at.head, at.key, at.real, from.value_dim);
    CUTE_UNROLL for (int first = 0; first < kTileK; first += THREADS) {
      const int row = first + threadIdx.x;
      if (row >= kTileK) break;
      const Slot slot = at.table.locate(at.batch, at.key + row);
      auto copy = [&](const View& scales, float& to) {
        cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(
            *reinterpret_cast<const float*>(scales.row(slot.page, at.head, slot.row)), to,
            at.real.covers(at.key + row, 1));
      };
      copy(from.key_scale, key_scales[row]), copy(from.value_scale, value_scales[row]);
    }
  }

  static INLINE uint2 query_words(const char* row, int columns) {
    const uint2 words = columns > 0 ? reinterpret_cast<const uint2*>(row)[lane() % 4] : uint2{};
    return {__byte_perm(words.x, words.y, 0x5410), __byte_perm(words.x, words.y, 0x7632)};
  }

  INLINE void add_scores(Fragment<kTileK>& scores, const Factor<Element> (&query)[kDepth / 16], int column) const {
    CUTE_UNROLL for (int depth = 0; depth < kDepth; depth += 32) CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 8) {
      uint32_t bytes[4];
      keys.from(0, column).template read<false, false>(bytes, 2 * i, depth);
      CUTE_UNROLL for (int n = 0; n < 4; ++n) {
        const Factor<Element> right = {{widened<Element>(bytes[n]), widened<Element>(bytes[n] >> 8)}};
        query[depth / 16 + n % 2].multiply_into(scores + i + n / 2 * 4, right, 0);
      }
    }
  }

  INLINE void finish_scores(Fragment<kTileK>& scores) const {
    CUTE_UNROLL for (int i = 0; i < kTileK / 2; ++i) scores[i] *= key_scales[fragment_column(i)];
  }

  // In bfloat16 whatever the inputs' type, since a weight times a scale may be too small for float16.
  template <class Also>
  INLINE void add_output(Fragment<kWidth> (&output)[1], const Fragment<kTileK>& weights, int column, Also) const {
    CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 8) {
      auto scaled = [&](int n) { return weights[i + n] * value_scales[fragment_column(i + n)]; };
      Factor<BF16> left;
      CUTE_UNROLL for (int n = 0; n < 4; ++n) left.words[n] = BF16::pack(scaled(2 * n), scaled(2 * n + 1));
      CUTE_UNROLL for (int first = 0; first < kWidth; first += 32) {
        uint32_t bytes[4];
        values.from(0, column).template read<true, true>(bytes, 2 * i, first);
        CUTE_UNROLL for (int n = 0; n < 4; ++n) {
          const Factor<BF16> right = {
              {widened<BF16>(bytes[n & 2] >> n % 2 * 8), widened<BF16>(bytes[n | 1] >> n % 2 * 8)}};
          left.multiply_into(output[0] + first / 2 + 4 * n, right, 0);
        }
      }
    }
  }

  static INLINE void store(const Fragment<kWidth>& output, int half, float factor, float* row, int columns) {
    CUTE_UNROLL for (int i = 2 * half; i < kWidth / 2; i += 8) {
      auto at = [&](int step) { return factor == 0 ? 0 : output[i + step] * factor; };
      if (i / 8 * 16 < columns) reinterpret_cast<float4*>(row)[i / 8 * 4 + lane() % 4] = {at(0), at(4), at(1), at(5)};
    }
  }
};
