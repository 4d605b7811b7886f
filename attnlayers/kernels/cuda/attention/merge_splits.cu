// Split-KV: joins the partial results of work tiles that shared a row's keys. A thread takes two columns of one row.
#include "outputs.cuh"

struct Params {
  Outputs outputs;
  float scale;
  int splits, heads, rows, period, packed_heads, flat_rows;
};

extern "C" __global__ __launch_bounds__(128) void attnlayers_merge_splits(const __grid_constant__ Params p) {
  const Outputs& to = p.outputs;
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, pairs = to.value_dim / 2;
  const int flat_row = thread / pairs, pair = thread % pairs;
  const int row = flat_row % p.rows, head = flat_row / p.rows % p.heads, batch = flat_row / p.rows / p.heads;
  grid_dependency_wait();
  if (flat_row >= p.flat_rows) return;
  const Range own = to.part_ranges ? to.part_ranges[flat_row] : Range{flat_row * p.splits, (flat_row + 1) * p.splits};
  const int splits = own.end - own.start;
  if (splits == 0) return;
  const SoftmaxStats* parts = to.partial_stats + own.start;
  const float* partials = to.partial_outputs + int64_t(own.start) * to.value_dim + 2 * pair;

  float bias_shift = HAS_BIAS ? minus_infinity() : 0;
  for (int split = 0; HAS_BIAS && split < splits; ++split)
    if (parts[split].row_max != minus_infinity()) bias_shift = fmaxf(bias_shift, parts[split].bias_shift);
  if (bias_shift == minus_infinity()) bias_shift = 0;

  // The time is all memory latency, so loads go out a batch at a time.
  constexpr int kBatch = 16;
  float row_max = minus_infinity(), total = 0;
  float2 sum = {}, exact_sum = {};
  for (int first = 0; first < splits; first += kBatch) {
    SoftmaxStats stats[kBatch];
    float2 values[kBatch];
    float top = row_max;
    CUTE_UNROLL for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < splits;
      stats[i] = exists ? parts[first + i] : SoftmaxStats{minus_infinity()};
      values[i] = exists ? *reinterpret_cast<const float2*>(partials + (first + i) * to.value_dim) : float2{};
      if (HAS_BIAS) stats[i].row_max += stats[i].bias_shift - bias_shift;
      top = fmaxf(top, stats[i].row_max);
    }
    auto exponent = [&](float from) { return (from - (top == minus_infinity() ? 0 : top)) * p.scale * kLog2E; };
    const float correction = fast_exp2(exponent(row_max));
    row_max = top, total *= correction, sum = {sum.x * correction, sum.y * correction};
    exact_sum = {exact_sum.x * correction, exact_sum.y * correction};
    CUTE_UNROLL for (int i = 0; i < kBatch; ++i) {
      const float share = fast_exp2(exponent(stats[i].row_max) + stats[i].log_sum);
      total += share, sum = {fmaf(share, values[i].x, sum.x), fmaf(share, values[i].y, sum.y)};
      const float exact_share = share * stats[i].gain;
      exact_sum = {fmaf(exact_share, values[i].x, exact_sum.x), fmaf(exact_share, values[i].y, exact_sum.y)};
    }
  }
  const RowResult result =
      finish_row(row_max, total, p.scale, bias_shift, to.sink(head * p.packed_heads + row / p.period));
  const Pair out = Element::pack(sum.x * result.factor, sum.y * result.factor);
  reinterpret_cast<Pair*>(to.out.row(batch, head, row))[pair] = out;
  if (to.residual.data) {
    const float2 stored = Element::unpack(out);
    reinterpret_cast<Pair*>(to.residual.row(batch, head, row))[pair] =
        Element::pack(fmaf(exact_sum.x, result.factor, -stored.x), fmaf(exact_sum.y, result.factor, -stored.y));
  }
  if (pair == 0) to.record(flat_row, result);
}
