// A warp's 16 rows of a tensor-core accumulator. A thread holds two rows, and of each two columns in every eight.
#pragma once
#include "numerics.cuh"

template <int kColumns>
using Fragment = float[kColumns / 2];

// Which of the thread's two rows holds element i.
INLINE constexpr int half_of(int i) { return i / 2 % 2; }
INLINE int fragment_row(int half) { return lane() / 4 + 8 * half; }
INLINE constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }  // from the thread's first column
INLINE int fragment_column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// A row is spread over a quad of four neighbouring lanes.
INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// A value for each of the thread's two rows, in one register: even lanes keep the first row's, odd lanes the second's.
struct PerRow {
  float own;

  static INLINE float pick(float first, float second) { return lane() % 2 ? second : first; }
  INLINE float of(int half) const { return __shfl_sync(kWholeWarp, own, half, 2); }
};

// The accumulator's layout is also that of the next product's left operand.
template <int kColumns>
using Operand = Pair[kColumns / 4];

template <int N>
INLINE void pack_operand(const float (&fragment)[2 * N], Pair (&operand)[N]) {
  CUTE_UNROLL for (int i = 0; i < N; ++i) operand[i] = Element::pack(fragment[2 * i], fragment[2 * i + 1]);
}

// Lane n of the quad ends up with word n of all four.
INLINE void transpose_in_quad(uint32_t (&words)[4]) {
  auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = lane() & distance;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(words[0], words[1], 1);
  exchange(words[2], words[3], 1);
  exchange(words[0], words[2], 2);
  exchange(words[1], words[3], 2);
}

// Writes 32 columns of one of the thread's rows in 16 bits, from element `first` on. pack(i) gives elements i and i
// + 1.
template <int N, class Pack>
INLINE void store_pairs(int first, int half, char* row, int columns, Pack pack) {
  uint32_t words[4] = {};
  CUTE_UNROLL for (int w = 0; w < 4; ++w) if (first + 4 * w < N) words[w] = pack(first + 4 * w + 2 * half);
  transpose_in_quad(words);
  const int column = 2 * first + lane() % 4 * 8;
  if (column < min(columns, 2 * N))
    *reinterpret_cast<uint4*>(row + 2 * column) = {words[0], words[1], words[2], words[3]};
}

// Writes one of the thread's rows, times `factor`. A factor of 0 writes zeros even over NaN.
// The whole warp must call it. `columns` fills whole 16-byte pieces, and is 0 for a row that does not exist.
template <class Stored, int N>
INLINE void store_row(const float (&fragment)[N], int half, float factor, char* row, int columns) {
  if constexpr (sizeof(typename Stored::Bits) == 4) {
    CUTE_UNROLL for (int i = 2 * half; i < N; i += 4) if (fragment_column(i) < columns) *
        reinterpret_cast<float2*>(row + 4 * fragment_column(i)) =
        factor == 0 ? float2{} : float2{fragment[i] * factor, fragment[i + 1] * factor};
  } else {
    const uint32_t keep = factor == 0 ? 0 : ~0u;
    auto pack = [&](int i) { return Stored::pack(fragment[i] * factor, fragment[i + 1] * factor) & keep; };
    CUTE_UNROLL for (int first = 0; first < N; first += 16) store_pairs<N>(first, half, row, columns, pack);
  }
}
