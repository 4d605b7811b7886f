// The two products on mma.sync. Each takes 32 bytes of 16 rows on the left, and of 8 on the right.
#pragma once
#include <cute/arch/mma_sm80.hpp>

#include "operands.cuh"

using InlierMma = cute::SM80_16x8x32_S32S8S8S32_TN;
using OutlierMma = cute::conditional_t<cute::is_same_v<Outlier, F16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                       cute::SM80_16x8x16_F32BF16BF16F32_TN>;

template <class Mma, class Sum>
INLINE void mma(Sum* sum, const uint32_t (&left)[4], uint32_t right_low, uint32_t right_high) {
  Mma::fma(sum[0], sum[1], sum[2], sum[3], left[0], left[1], left[2], left[3], right_low, right_high, sum[0], sum[1],
           sum[2], sum[3]);
}
