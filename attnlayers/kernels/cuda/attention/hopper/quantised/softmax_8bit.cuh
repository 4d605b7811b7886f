// Softmax from int32 scores straight to FP8 weights, with no exponential for each score.
//
// An FP8 byte is nearly a logarithm: 8 more double its value. So a weight's byte is linear in its score, counted down
// from the row's largest score in the tile. That one becomes 448, which errs from the line by what the others do on
// average. Each tile has FP8's whole range to itself, and enters the float32 sum with a weight of its own.
#pragma once
#include "quantised.cuh"

using Scores = uint32_t[kTileK / 2];
using Weights = uint32_t[kTileK / 8];

constexpr float kTopWeight = 448;
constexpr int kTopByte = 126;
constexpr int kHidden = -(1 << 30);  // far below any real score

struct TileWeights {
  int top[2];
  float slope[2], logit[2];  // the latter of each row's largest score, in units of log2

  // One step of a row's scores is worth steps[half].
  INLINE TileWeights(const Scores& scores, const float (&steps)[2]) {
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      top[half] = row_maximum(scores, half);
      slope[half] = -fmaxf(8 * steps[half], 0x1p-100f);
      logit[half] = top[half] == kHidden ? minus_infinity() : top[half] * steps[half];
    }
  }

  // Word n of the product's left operand.
  INLINE uint32_t word(const Scores& scores, int n) const {
    // The bits of a small integer are a subnormal float, so this scales and rounds it with no conversion.
    auto byte = [&](int i) {
      float level = __uint_as_float(top[n % 2] - scores[i]);
      asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(level) : "f"(slope[n % 2]), "f"(__uint_as_float(kTopByte)));
      return __float_as_uint(level);
    };
    const int i = n / 2 * 8 + n % 2 * 2;
    uint32_t word;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(byte(i + 5)), "r"(byte(i + 4)));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(byte(i + 1)), "r"(byte(i)));
    return word;
  }

 private:
  static INLINE int row_maximum(const Scores& scores, int half) {
    int tops[2] = {kHidden, kHidden};
    CUTE_UNROLL for (int i = 2 * half; i < kTileK / 2; i += 4) tops[i / 4 % 2] =
        __vimax3_s32(tops[i / 4 % 2], scores[i], scores[i + 1]);
    int top = max(tops[0], tops[1]);
    top = max(top, __shfl_xor_sync(kWholeWarp, top, 1));
    return max(top, __shfl_xor_sync(kWholeWarp, top, 2));
  }
};

// Hopper's FP8 accumulator is short, so tiles are added up here. The last 8 columns hold the sum of the weights.
struct RunningOutput {
  static constexpr float kSlack = 16;  // how far a tile's logit may lead `row_max`, so that sums are rarely rescaled

  Fragment<kDim + 8> sums = {};
  float row_max[2] = {-0x1p127f, -0x1p127f};
  float shares[2];  // of the coming tile

  INLINE void expect(const TileWeights& tile) {
    auto leads = [&](int half) { return tile.logit[half] > row_max[half] + kSlack; };
    if (__any_sync(kWholeWarp, leads(0) | leads(1))) {
      CUTE_UNROLL for (int half = 0; half < 2; ++half) {
        const float top = leads(half) ? tile.logit[half] : row_max[half], correction = fast_exp2(row_max[half] - top);
        CUTE_UNROLL for (int i = 0; i <= kDim / 2 + 2; ++i) if (half_of(i) == half) sums[i] *= correction;
        row_max[half] = top;
      }
    }
    CUTE_UNROLL for (int half = 0; half < 2; ++half) shares[half] = fast_exp2(tile.logit[half] - row_max[half]);
  }

  INLINE void add(const Fragment<kDim + 8>& tile) {
    CUTE_UNROLL for (int i = 0; i <= kDim / 2 + 2; ++i) sums[i] = fmaf(tile[i], shares[half_of(i)], sums[i]);
  }

  INLINE float total(int half) const { return sums[kDim / 2 + 2 * half]; }
  INLINE float lse(int half) const { return (row_max[half] + __log2f(total(half) / kTopWeight)) / kLog2E; }
};
