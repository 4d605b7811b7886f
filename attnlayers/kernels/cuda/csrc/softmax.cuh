// Softmax over a thread's two rows, one key tile at a time. Logits are scores times `scale`.
#pragma once
#include "fragment.cuh"

// Beyond this, rounding peak * scale would cost the exponent accuracy, so the peak is subtracted first.
constexpr float kLargestFusedShift = kElementBytes == 4 ? 16 : 2048;

// weight = exp2((score - peak) * scale * log2(e) - log_sum). Their sum, the LSE, would lose log_sum beside a large
// peak.
struct alignas(16) Normaliser {
  float peak;  // -inf for a row that sees no key
  float log_sum;
  float bias_shift;  // what was taken off the row's bias before it was added to the scores
  float gain;        // the sum of the weights, over their sum once rounded for the product with V
};

struct RowResult {
  float factor;  // normalises the accumulated output; 0 for a row that sees no key
  float lse;
  Normaliser normaliser;
};

// `total` is the sum of the weights relative to `peak`. `sink` is -inf if there is none.
INLINE RowResult finish_row(float peak, float total, float scale, float bias_shift, float sink) {
  if (total == 0) return {0, sink, {minus_infinity()}};
  const float logit = __fmul_rn(peak, scale), lead = sink - bias_shift - logit;
  const float share = __expf(fminf(-lead, 0)), denominator = total * share + __expf(lead > 0 ? 0 : lead);
  const float log_denominator = __logf(denominator);
  const float lse = lead > 0 ? sink + log_denominator : logit + log_denominator + bias_shift;
  return {__fdividef(share, denominator), lse, {peak, (fmaxf(lead, 0) + log_denominator) * kLog2E, bias_shift}};
}

template <bool kSumsRounded>
struct OnlineSoftmax {
  // The peak follows the row's maximum only when that is 2^8 ahead, so the output is rarely rescaled.
  // Weights of 2^8 still fit fp16.
  static constexpr float kSlack = 8;

  float peak[2] = {minus_infinity(), minus_infinity()};
  float sum[2] = {0, 0};     // of this thread's columns
  PerRow rounded_sum = {0};  // of the columns of a pair of lanes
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
    rounded_sum.own *= PerRow::pick(correction[0], correction[1]);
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

  // Takes the weights of the last tile tracked, as the product with V gets them.
  template <int N>
  INLINE void add_rounded(const Pair (&weights)[N]) {
    if constexpr (kSumsRounded) {
      float sums[2] = {};
      CUTE_UNROLL for (int n = 0; n < N; ++n) {
        const float2 pair = Element::unpack(weights[n]);
        sums[n % 2] += pair.x + pair.y;
      }
      rounded_sum.own +=
          PerRow::pick(sums[0], sums[1]) + __shfl_xor_sync(kWholeWarp, PerRow::pick(sums[1], sums[0]), 1);
    }
  }

  // The whole warp must call it. `total` is the row's sum.
  INLINE float gain(int half, float total) const {
    if constexpr (!kSumsRounded) return 1;
    const PerRow rounded_total = {rounded_sum.own + __shfl_xor_sync(kWholeWarp, rounded_sum.own, 2)};
    return __fdividef(total, fmaxf(rounded_total.of(half), 0.5f));  // a row that sees a key has a weight of 1 or more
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
