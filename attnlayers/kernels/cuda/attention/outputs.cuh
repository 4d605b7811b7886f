// Where the forward pass writes.
#pragma once
#include "softmax.cuh"

struct Outputs {
  View out;
  // The backward pass subtracts dO·O from each dO·V. If the values share an offset, that cancels all but the last bits
  // of a 16-bit O, so this keeps the next ones. Null in float32, and if no backward pass follows.
  View residual;
  const float* sinks;  // each of these three may be null
  float* lse;
  SoftmaxStats* stats;     // for the backward pass
  float* partial_outputs;  // (rows, splits, value_dim), when keys are split among work tiles
  SoftmaxStats* partial_stats;
  Range* part_ranges;  // under stream-K, each row's partial results; none if it is finished
  int value_dim;

  INLINE float sink(int query_head) const { return sinks ? sinks[query_head] : minus_infinity(); }

  INLINE void record(int64_t flat_row, const RowResult& result) const {
    if (lse) lse[flat_row] = result.lse;
    if (stats) stats[flat_row] = result.row_stats;
  }
};
