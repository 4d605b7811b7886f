// Softmax over a thread's two rows, one key tile at a time. Logits are scores times `scale`.
#pragma once
#include "fragment.cuh"

// Beyond this, rounding peak * scale would cost the exponent accuracy, so the peak is subtracted first.
constexpr float kLargestFusedShift = kElementBytes == 4 ? 16 : 2048;

// weight = exp2((score - peak) * scale * log2(e) - log_sum). Their sum, the LSE, would lose log_sum beside a large
// peak.
struct alignas(8) Normaliser {
  float peak;  // -inf for a row that sees no key
  float log_sum;
};

struct RowResult {
  float factor;  // normalises the accumulated output; 0 for a row that sees no key
  float lse;
  Normaliser normaliser;
};

// `total` is the sum of the weights relative to `peak`. `sink` is -inf if there is none.
INLINE RowResult finish_row(float peak, float total, float scale, float sink) {
  if (total == 0) return {0, sink, {minus_infinity(), 0}};
  const float logit = __fmul_rn(peak, scale), top = fmaxf(logit, sink);
  const float share = __expf(logit - top), denominator = total * share + __expf(sink - top);
  const float log_denominator = __logf(denominator);
  return {__fdividef(share, denominator), top + log_denominator, {peak, (top - logit + log_denominator) * kLog2E}};
}

struct OnlineSoftmax {
  // The peak follows the row's maximum only when that is 2^8 ahead, so the output is rarely rescaled.
  // Weights of 2^8 still fit fp16.
  static constexpr float kSlack = 8;

  float peak[2] = {minus_infinity(), minus_infinity()};
  float sum[2] = {0, 0};  // of this thread's columns
  float correction[2];
  // For the whole warp: whether the last tile moved a peak, and whether a peak is large.
  bool has_moved = false, is_far = false;

  // Moves the peaks as far as these scores need. For most tiles a bound on each thread's own scores shows that none do.
  template <int N>
  INLINE void track(const float (&scores)[N], float scale) {
    const float to_exponent = scale * kLog2E;
    float top[2] = {bound(scores, 0), bound(scores, 1)};
    const bool stays = (top[0] - peak[0]) * to_exponent <= kSlack & (top[1] - peak[1]) * to_exponent <= kSlack;
    has_moved = !__all_sync(kWholeWarp, stays);
    if (HOPPER && !has_moved) return;  // the mma.sync kernels lack the registers for this branch
    CUTE_UNROLL for (float& row_top : top) row_top = row_max(row_top);
    if (HOPPER && !__all_sync(kWholeWarp, top[0] > 0 & top[1] > 0)) {
      CUTE_UNROLL for (int half = 0; half < 2; ++half) top[half] = row_max(maximum(scores, half));
    }
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const float lag = (peak[half] - top[half]) * to_exponent;
      const bool follows = lag < -kSlack;  // false for the NaN of a row that is still all -inf
      correction[half] = fast_exp2(follows ? lag : 0);
      peak[half] = follows ? top[half] : peak[half];
      sum[half] *= correction[half];
    }
    const float farthest = fmaxf(fabsf(finite_peak(0)), fabsf(finite_peak(1)));
    is_far = __any_sync(kWholeWarp, farthest * to_exponent > kLargestFusedShift);
  }

  // Turns the tracked scores into weights that are not normalised yet. After each, it calls progress(how many).
  template <int N, class Progress>
  INLINE void exponentiate(float (&scores)[N], float scale, Progress progress) {
    const float to_exponent = scale * kLog2E;
    float shift[2] = {finite_peak(0) * to_exponent, finite_peak(1) * to_exponent};
    if (is_far) {
      CUTE_UNROLL for (int i = 0; i < N; ++i) scores[i] -= finite_peak(half_of(i));
      shift[0] = shift[1] = 0;
    }
    CUTE_UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], to_exponent, -shift[half_of(i)]));
      sum[half_of(i)] += scores[i];
      progress(i + 1);
    }
  }

  // Brings the output of the earlier tiles to the peak of the last one tracked.
  template <int N>
  INLINE void rescale(float (&output)[N]) const {
    if (has_moved) {
      CUTE_UNROLL for (int i = 0; i < N; ++i) output[i] *= correction[half_of(i)];
    }
  }

 private:
  INLINE float finite_peak(int half) const { return peak[half] == minus_infinity() ? 0.f : peak[half]; }

  template <int N>
  static INLINE float maximum(const float (&scores)[N], int half) {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    CUTE_UNROLL for (int i = 4 + 2 * half; i < N; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaxf(even, odd);
  }

  // The maximum, but on Hopper at least 0: positive floats are ordered as integers are, and it has an instruction for
  // the largest of three integers.
  template <int N>
  static INLINE float bound(const float (&scores)[N], int half) {
    if (!HOPPER) return maximum(scores, half);
    int top = 0;
    CUTE_UNROLL for (int i = 2 * half; i < N; i += 4) {
      top = __vimax3_s32(top, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    return __int_as_float(top);
  }
};
