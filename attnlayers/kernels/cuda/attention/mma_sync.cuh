// A warp's products on mma.sync. A result has M fragments of 16 rows, which share each read of the right operand.
#pragma once
#include <cute/arch/mma_sm80.hpp>

#include "padded_tile.cuh"

template <class Mma>
INLINE void mma(float* sum, const uint32_t* left, const uint32_t* right) {
  Mma::fma(sum[0], sum[1], sum[2], sum[3], left[0], left[1], left[2], left[3], right[0], right[1], sum[0], sum[1],
           sum[2], sum[3]);
}

// Four registers of an operand for each step of 32 bytes in depth, ready for the tensor cores. A right operand's hold
// two instructions' worth.
template <class Stored, int kSteps = 1>
struct Factor {
  uint32_t words[4];

  INLINE void prepare() {}

  INLINE void multiply_into(float* sum, const Factor& right, int which) const {
    using Mma = cute::conditional_t<cute::is_same_v<Stored, F16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                    cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    mma<Mma>(sum, words, right.words + 2 * which);
  }
};

// The tensor cores round their sums towards zero, which over many keys would cost float32 its accuracy. So a long sum
// is kept outside them: added to after every two steps, or for narrow heads, which have the registers, after every
// tile.
constexpr bool kNarrow = HEAD_DIM <= 32 && VALUE_DIM <= 32;
constexpr int kStepsPerSum = kElementBytes == 4 && !kNarrow ? 2 : 1;

// A float32 is the sum of two TF32 values, and a product needs three of their four cross terms.
template <int kSteps>
struct Factor<F32, kSteps> {
  uint32_t words[4 * kSteps], rests[4 * kSteps];

  INLINE void prepare() {
    CUTE_UNROLL for (int i = 0; i < 4 * kSteps; ++i) {
      const uint32_t rounded = (words[i] + 0x1000) & 0xffffe000;
      rests[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(rounded));
      words[i] = rounded;
    }
  }

  // The small terms come first, while the sum is small too.
  INLINE void multiply_into(float* sum, const Factor& right, int which) const {
    using Mma = cute::SM80_16x8x8_F32TF32TF32F32_TN;
    float fresh[4] = {};
    float* product = kNarrow ? sum : fresh;
    CUTE_UNROLL for (int i = 0; i < 4 * kSteps; i += 4) {
      // A kernel that owns keys has the operands swapped, and must still get the forward pass's very scores.
      if (!OWNS_KEYS) mma<Mma>(product, rests + i, right.words + i + 2 * which);
      mma<Mma>(product, words + i, right.rests + i + 2 * which);
      if (OWNS_KEYS) mma<Mma>(product, rests + i, right.words + i + 2 * which);
    }
    CUTE_UNROLL for (int i = 0; i < 4 * kSteps; i += 4) mma<Mma>(product, words + i, right.words + i + 2 * which);
    if constexpr (!kNarrow) {
      // Volatile, or the compiler puts the additions off and runs out of registers.
      CUTE_UNROLL for (int i = 0; i < 4; ++i) asm volatile("add.ftz.f32 %0, %0, %1;" : "+f"(sum[i]) : "f"(fresh[i]));
    }
  }
};

template <int M, int N, int kSteps>
INLINE void multiply_16_columns(float (&result)[M][N], int first, const Factor<Element, kSteps> (&left)[M],
                                Factor<Element, kSteps>& right) {
  right.prepare();
  CUTE_UNROLL for (int m = 0; m < M; ++m) {
    left[m].multiply_into(result[m] + first, right, 0);
    if (first + 4 < N) left[m].multiply_into(result[m] + first + 4, right, 1);
  }
}

// result += left[16 M rows from left_row] · right[from right_row]ᵀ
template <int kSteps = kStepsPerSum, int M, int N, class Left, class Right>
INLINE void add_times_transposed(float (&result)[M][N], const Left& left, int left_row, const Right& right,
                                 int right_row = 0) {
  auto add = [&](auto steps, int byte) {
    Factor<Element, steps.value> rows[M], columns;
    CUTE_UNROLL for (int m = 0; m < M; ++m) {
      CUTE_UNROLL for (int step = 0; step < steps; ++step)
          left.template read<true, false>(rows[m].words + 4 * step, left_row + 16 * m, byte + 32 * step);
      rows[m].prepare();
    }
    CUTE_UNROLL for (int i = 0; i < N; i += 8) {
      CUTE_UNROLL for (int step = 0; step < steps; ++step)
          right.template read<false, false>(columns.words + 4 * step, right_row + 2 * i, byte + 32 * step);
      multiply_16_columns(result, i, rows, columns);
    }
  };
  constexpr int kLeftOver = Left::kRowBytes % (32 * kSteps);
  // Float32's partial products are independent, and if all were unrolled ptxas would spill to start them early.
#pragma unroll kElementBytes == 4 && !kNarrow ? 2 : 16
  for (int byte = 0; byte < Left::kRowBytes - kLeftOver; byte += 32 * kSteps) add(cute::Int<kSteps>{}, byte);
  if constexpr (kLeftOver > 0) add(cute::Int<1>{}, Left::kRowBytes - kLeftOver);
}

// result += left · right[:, from right_column], with `left` in registers.
template <int M, int N, int K, class Right>
INLINE void add_times(float (&result)[M][N], const uint32_t (&left)[M][K], const Right& right, int right_column = 0) {
  CUTE_UNROLL for (int k = 0; k < K; k += 4) {
    Factor<Element> rows[M], columns;
    CUTE_UNROLL for (int m = 0; m < M; ++m) rows[m] = {{left[m][k], left[m][k + 1], left[m][k + 2], left[m][k + 3]}};
    CUTE_UNROLL for (int i = 0; i < N; i += 8) {
      right.template read<true, true>(columns.words, 4 * k, 2 * right_column + 4 * i);
      multiply_16_columns(result, i, rows, columns);
    }
  }
}

// sums += left · ones, with `left` in registers.
template <class Word, int K, class Stored = Element>
INLINE void add_row_sums(Fragment<8>& sums, const Word (&left)[K]) {
  const Factor<Stored> ones = {{Stored::pack(1, 1), Stored::pack(1, 1)}};
  CUTE_UNROLL for (int k = 0; k < K; k += 4) Factor<Stored>{{left[k], left[k + 1], left[k + 2], left[k + 3]}}
      .multiply_into(sums, ones, 0);
}

// The TF32 instruction wants columns t and t + 4 where a fragment has 2t and 2t + 1. A sum does not mind the order,
// so the right operand's rows are read in the fragment's.
template <int M, int N, int K, class Right>
INLINE void add_times(float (&result)[M][N], const float2 (&left)[M][K], const Right& right, int right_column = 0) {
  float fresh[M][N] = {};
  CUTE_UNROLL for (int k = 0; k < K; k += 2 * kStepsPerSum) {
    Factor<Element, kStepsPerSum> rows[M], columns = {};
    CUTE_UNROLL for (int m = 0; m < M; ++m) {
      CUTE_UNROLL for (int w = 0; w < 4 * kStepsPerSum; ++w) rows[m].words[w] =
          __float_as_uint(F32::part(left[m][k + w / 4 * 2 + w % 2], w / 2 % 2));
      rows[m].prepare();
    }
    CUTE_UNROLL for (int i = 0; i < N; i += 8) {
      CUTE_UNROLL for (int w = 0; w < 4 * kStepsPerSum; ++w) if (i + half_of(w) * 4 < N) columns.words[w] =
          right.word(4 * k + fragment_column(w), right_column + 2 * i + fragment_row(half_of(w)));
      multiply_16_columns(kNarrow ? fresh : result, i, rows, columns);
    }
  }
  if constexpr (kNarrow) {
    CUTE_UNROLL for (int i = 0; i < M * N; ++i) result[i / N][i % N] += fresh[i / N][i % N];
  }
}

// result += left[16 M rows from left_row] · right[:, from right_column], where `left` is a tile, or its transpose.
template <bool kTransposed, int kDepth, int M, int N, class Left, class Right>
INLINE void add_tile_times(float (&result)[M][N], const Left& left, int left_row, const Right& right,
                           int right_column) {
  const auto& rows = kTransposed ? left.from(0, left_row) : left.from(left_row);
#pragma unroll kElementBytes == 4 ? 1 : 16
  for (int k = 0; k < kDepth; k += 16) {
    Operand<16> blocks[M];
    CUTE_UNROLL for (int m = 0; m < M; ++m)
        rows.template fetch_block<kTransposed>(blocks[m], kTransposed ? k : 16 * m, kTransposed ? 16 * m : k);
    add_times(result, blocks, right.from(k), right_column);
  }
}
