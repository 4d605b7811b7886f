// Fills the backward pass's workspace. A block takes 16 query rows, with eight threads to a row.
#include "softmax.cuh"
#include "workspace.cuh"

struct Params {
  Workspace workspace;
  View out, residual, grad_out;
  const SoftmaxStats* stats;
  const float* grad_lse;  // or null
  int* counters;          // the tile schedulers'
  int counter_count;
  float scale;
  int heads, q_len, value_dim;
};

struct alignas(16) Piece {
  Pair pairs[16 / sizeof(Pair)];
};

// It should push nothing out of L2.
INLINE Piece read_once(const Piece* source) {
  const uint4 words = __ldcs(reinterpret_cast<const uint4*>(source));
  return reinterpret_cast<const Piece&>(words);
}

extern "C" __global__ __launch_bounds__(128) void attnlayers_prepare_backward(const __grid_constant__ Params p) {
  const Workspace& workspace = p.workspace;
  // Last rows first: L2 still holds what was written last, and will hold the first sums when the main kernel starts.
  const unsigned index = gridDim.x - 1 - blockIdx.x;
  const int batch_head = index / workspace.statistics_blocks, block = index % workspace.statistics_blocks;
  const int batch = batch_head / p.heads, head = batch_head % p.heads;
  const int slot = threadIdx.x / 8, row = 16 * block + slot;
  const int64_t flat_row = int64_t(batch_head) * p.q_len + row;
  grid_dependency_wait();

  if (blockIdx.x == 0)
    for (int i = threadIdx.x; i < p.counter_count; i += 128) p.counters[i] = 0;

  float delta = 0;
  SoftmaxStats row_stats = {minus_infinity()};
  if (row < p.q_len) {
    row_stats = p.stats[flat_row];
    const Piece* out = reinterpret_cast<const Piece*>(p.out.row(batch, head, row));
    const Piece* grad_out = reinterpret_cast<const Piece*>(p.grad_out.row(batch, head, row));
    const Piece* residual = reinterpret_cast<const Piece*>(p.residual.row(batch, head, row));
    for (int i = threadIdx.x % 8; i < p.value_dim * kElementBytes / 16; i += 8) {
      const Piece first = read_once(out + i), second = grad_out[i];
      const Piece rest = kElementBytes == 2 ? read_once(residual + i) : Piece{};
      CUTE_UNROLL for (int n = 0; n < 16 / sizeof(Pair); ++n) {
        const float2 a = Element::unpack(first.pairs[n]), b = Element::unpack(second.pairs[n]);
        const float2 r = Element::unpack(rest.pairs[n]);
        delta = fmaf(a.x + r.x, b.x, fmaf(a.y + r.y, b.y, delta));
      }
    }
  }
  // After the loads, which would else queue behind these stores.
  if (workspace.query_sums && block < workspace.query_blocks) {
    float4* sums = reinterpret_cast<float4*>(workspace.query_piece(batch_head, 16 * block, 0));
    for (int i = threadIdx.x; i < 4 * workspace.query_columns; i += 128) sums[i] = {};
  }
  delta = quad_sum(delta);
  delta += __shfl_xor_sync(kWholeWarp, delta, 4);
  if (threadIdx.x % 8) return;

  RowStatistics& statistics = workspace.statistics[index];
#if HAS_BIAS
  statistics.bias_shift[slot] = row_stats.bias_shift;
#endif
  if (row_stats.row_max == minus_infinity()) {
    statistics.shift[slot] = -minus_infinity(), statistics.delta[slot] = statistics.row_max[slot] = 0;
    return;
  }
  const float to_exponent = p.scale * kLog2E;
  const bool is_large = fabsf(row_stats.row_max * to_exponent) > kLargestFusedShift;
  statistics.shift[slot] = fmaf(is_large ? 0 : row_stats.row_max, to_exponent, row_stats.log_sum);
  statistics.row_max[slot] = is_large ? row_stats.row_max : 0;
  statistics.delta[slot] = p.grad_lse ? delta - p.grad_lse[flat_row] : delta;
}
