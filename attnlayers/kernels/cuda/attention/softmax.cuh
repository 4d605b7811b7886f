// Softmax over a thread's two rows, one key tile at a time. Logits are scores times `scale`.
#pragma once
#include "../common/fragment.cuh"

// Beyond this, rounding row_max * scale would cost the exponent accuracy, so the maximum is subtracted first.
constexpr float kLargestFusedShift = kElementBytes == 4 ? 16 : 2048;

// weight = exp2((score - row_max) * scale * log2(e) - log_sum). Their sum, the LSE, would lose log_sum beside a large
// maximum.
struct alignas(16) SoftmaxStats {
  float row_max;  // -inf for a row that sees no key
  float log_sum;
  float bias_shift;  // what was taken off the row's bias before it was added to the scores
  union {
    float sink_weight;
    float gain;  // in a split's part, which has no sink: as `OnlineSoftmax::gain`
  };
};

struct RowResult {
  float factor;  // normalises the accumulated output; 0 for a row that sees no key
  float lse;
  SoftmaxStats row_stats;
};

// `total` is the sum of the weights relative to `row_max`. `sink` is -inf if there is none.
INLINE RowResult finish_row(float row_max, float total, float scale, float bias_shift, float sink) {
  if (total == 0) return {0, sink, {minus_infinity(), 0, 0, float(sink != minus_infinity())}};
  const float logit = __fmul_rn(row_max, scale), lead = sink - bias_shift - logit;
  const float share = __expf(fminf(-lead, 0)), sink_share = __expf(lead > 0 ? 0 : lead);
  const float denominator = total * share + sink_share, log_denominator = __logf(denominator);
  const float reciprocal = __fdividef(1, denominator), log_sum = (fmaxf(lead, 0) + log_denominator) * kLog2E;
  const float lse = lead > 0 ? sink + log_denominator : logit + log_denominator + bias_shift;
  return {share * reciprocal, lse, {row_max, log_sum, bias_shift, sink_share * reciprocal}};
}

template <bool kSumsRounded>
struct OnlineSoftmax {
  // `row_max` follows the true maximum only when that is 2^8 ahead, so the output is rarely rescaled.
  // Weights of 2^8 still fit fp16.
  static constexpr float kSlack = 8;

  float row_max[2] = {minus_infinity(), minus_infinity()};
  float row_sum[2] = {0, 0};     // of this thread's columns
  Fragment<8> rounded_sum = {};  // the product of the weights with ones, which the kernel adds up beside that with V
  float correction[2];
  // For the whole warp: whether the last tile moved a maximum, and whether one is large.
  bool has_moved = false, is_far = false;

  // Moves the maxima as far as these scores need. For most tiles a bound on each thread's own scores shows that none
  // do.
  template <int N>
  INLINE void update_max(const float (&scores)[N], float scale) {
    const float to_exponent = scale * kLog2E;
    float top[2] = {bound(scores, 0), bound(scores, 1)};
    auto stays = [&](int half) { return (top[half] - row_max[half]) * to_exponent <= kSlack; };
    has_moved = !__all_sync(kWholeWarp, stays(0) & stays(1));
    if (HOPPER && !has_moved) return;  // the mma.sync kernels lack the registers for this branch
    CUTE_UNROLL for (float& row_top : top) row_top = quad_max(row_top);
    if (HOPPER && !__all_sync(kWholeWarp, top[0] > 0 & top[1] > 0)) {
      CUTE_UNROLL for (int half = 0; half < 2; ++half) top[half] = maximum(scores, half);
      // A row far below 0, as when the keys share an offset, comes here for every tile.
      has_moved = !__all_sync(kWholeWarp, stays(0) & stays(1));
      if (!has_moved) return;
      CUTE_UNROLL for (float& row_top : top) row_top = quad_max(row_top);
    }
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const float lag = (row_max[half] - top[half]) * to_exponent;
      const bool follows = lag < -kSlack;  // false for the NaN of a row that is still all -inf
      correction[half] = fast_exp2(follows ? lag : 0);
      row_max[half] = follows ? top[half] : row_max[half];
      row_sum[half] *= correction[half];
    }
    const float farthest = fmaxf(fabsf(finite_max(0)), fabsf(finite_max(1)));
    is_far = __any_sync(kWholeWarp, farthest * to_exponent > kLargestFusedShift);
  }

  // Turns the scores that `update_max` has seen into weights that are not normalised yet. After each, it calls
  // progress(how many).
  template <int N, class Progress>
  INLINE void exponentiate(float (&scores)[N], float scale, Progress progress) {
    const float to_exponent = scale * kLog2E;
    float shift[2] = {finite_max(0) * to_exponent, finite_max(1) * to_exponent};
    if (is_far) {
      CUTE_UNROLL for (int i = 0; i < N; ++i) scores[i] -= finite_max(half_of(i));
      shift[0] = shift[1] = 0;
    }
    CUTE_UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], to_exponent, -shift[half_of(i)]));
      row_sum[half_of(i)] += scores[i];
      progress(i + 1);
    }
  }

  // Whether all of the warp's weights would be 0, if each logit gained at most `ceiling`. False unless that is
  // negative.
  template <int N>
  INLINE bool underflows(const float (&scores)[N], float factor, float ceiling) const {
    auto vanishes = [&](int half, float top) { return (fmaf(top, factor, ceiling) - row_max[half]) * kLog2E < -127; };
    if (!__all_sync(kWholeWarp, ceiling < 0 & vanishes(0, 0) & vanishes(1, 0))) return false;
    return __all_sync(kWholeWarp, vanishes(0, bound(scores, 0)) & vanishes(1, bound(scores, 1)));
  }

  // Between two products, one register is enough for it: only the `PerRow` element counts in `gain`.
  INLINE void fold_rounded_sum() {
    rounded_sum[0] = rounded_sum[2] = PerRow::pick(rounded_sum[0], rounded_sum[2]);
    rounded_sum[1] = rounded_sum[3] = 0;
  }

  // The row's `total`, over the sum of its weights as the product with V took them. For the whole warp.
  INLINE float gain(int half, float total) const {
    if constexpr (!kSumsRounded) return 1;
    const float rounded = PerRow{PerRow::pick(rounded_sum[0], rounded_sum[2])}.of(half);
    return __fdividef(total, fmaxf(rounded, 0.5f));  // it is 0, or at least 1
  }

  // Brings the output of the earlier tiles to the maxima that the last one left.
  template <int N>
  INLINE void rescale(float (&output)[N]) {
    if (has_moved) {
      if constexpr (kSumsRounded) rounded_sum[0] *= correction[0], rounded_sum[2] *= correction[1];
      CUTE_UNROLL for (int i = 0; i < N; ++i) output[i] *= correction[half_of(i)];
    }
  }

 private:
  INLINE float finite_max(int half) const { return row_max[half] == minus_infinity() ? 0.f : row_max[half]; }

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
