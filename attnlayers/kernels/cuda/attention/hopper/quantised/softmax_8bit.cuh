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
constexpr uint32_t kHidden = 0x80000000;  // the least int
constexpr int kBelowAll = -(1 << 23);     // and no real score is even as low as this

struct TileWeights {
  float logit[2];  // of each row's largest score, in units of log2

  // One step of a row's scores is worth steps[half].
  INLINE TileWeights(Scores& scores, const float (&steps)[2], Weights& weights) {
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const int top = row_maximum(scores, half);
      logit[half] = top == kBelowAll ? minus_infinity() : top * steps[half];
      // The byte is the top of a 32-bit product. Steeper slopes only part scores that rounding has mixed up anyway.
      const float rounded = fminf(fmaxf(steps[half] * 0x1p27f, 1), 0x1p22f) + kRounder;
      const uint32_t slope = __float_as_uint(rounded) - __float_as_uint(kRounder);
      const int lowest = top - __float2int_rz(__fdividef(kTopByte << 24, rounded - kRounder));
      const uint32_t offset = (kTopByte << 24) + (1 << 23) - top * slope;
      auto line = [&](int i) { return max(int(scores[i]), lowest) * slope + offset; };
      CUTE_UNROLL for (int i = 2 * half; i < kTileK / 2; i += 8) weights[i / 8 * 2 + half] =
          bytes_of<3>(line(i), line(i + 1), line(i + 4), line(i + 5));
    }
  }

 private:
  static INLINE int row_maximum(const Scores& scores, int half) {
    int top = kBelowAll;
    CUTE_UNROLL for (int i = 2 * half; i < kTileK / 2; i += 4) top = __vimax3_s32(top, scores[i], scores[i + 1]);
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
