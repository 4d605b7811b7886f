// Asynchronous warpgroup products over whole tiles. Each call is one batch for `warpgroup_wait`.
#pragma once
#include <cute/arch/util.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "numerics.cuh"

namespace gmma = cute::SM90::GMMA;

// CUTLASS's wrapper of the 64 x N x 16 instruction, named outright: its selector may split N into narrow ones.
#define WGMMA_NAME(N, TYPE, SOURCES) gmma::MMA_64x##N##x16_F32##TYPE##TYPE##_##SOURCES
#define WGMMA(N, TYPE, SOURCES) WGMMA_NAME(N, TYPE, SOURCES)

// Keeps the compiler from moving register accesses across an asynchronous product.
template <class T, int N>
INLINE void pin(T (&registers)[N]) {
  CUTE_UNROLL for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(registers[i]);
}

template <class Mma, class Sum, int N, int... I, class... Operands>
INLINE void wgmma(Sum (&result)[N], cute::int_sequence<I...>, bool accumulate, Operands... operands) {
  Mma::fma(operands..., result[I]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// result = left · right, or += if `accumulate`. Both operands are in shared memory.
template <class Mma, int kDepth, class Sum, int N, class Left, class Right>
INLINE void issue_product(Sum (&result)[N], Left left, Right right, bool accumulate = false) {
  pin(result);
  cute::warpgroup_arrive();
  CUTE_UNROLL for (int depth = 0; depth < kDepth; depth += 16)
      wgmma<Mma>(result, cute::make_int_sequence<N>{}, accumulate || depth > 0, left(depth), right(depth));
  cute::warpgroup_commit_batch();
  pin(result);
}

template <class Mma, int N, int M, class Right>
INLINE void accumulate(float (&result)[N], uint32_t (&left)[M], Right right) {
  CUTE_UNROLL for (int i = 0; i < M; i += 4) wgmma<Mma>(result, cute::make_int_sequence<N>{}, true, left[i],
                                                        left[i + 1], left[i + 2], left[i + 3], right(4 * i));
}

// result += left · right, with `left` in registers. `more` may `accumulate` other products, first in the same batch.
template <class Mma, int N, int M, class Right, class... More>
INLINE void issue_accumulate(float (&result)[N], uint32_t (&left)[M], Right right, More... more) {
  pin(left);
  pin(result);
  cute::warpgroup_arrive();
  (more(), ...);
  accumulate<Mma>(result, left, right);
  cute::warpgroup_commit_batch();
  pin(result);
}
