// Scales the float32 sums of dQ, or of a position term's query, and writes them out as rows. A warp takes 16 rows by 32
// columns.
#include "workspace.cuh"

struct Params {
  Workspace workspace;
  View grad_query;
  float scale;
  int heads, q_len, head_dim, warps;
  int first_column, columns;  // of the sums
};

extern "C" __global__ __launch_bounds__(128) void attnlayers_finish_backward(const __grid_constant__ Params p) {
  const Workspace& workspace = p.workspace;
  // Last rows first, since L2 still holds their sums.
  const unsigned warp = 4 * (gridDim.x - 1 - blockIdx.x) + threadIdx.x / 32, warps_per_block = p.columns / 32;
  grid_dependency_wait();
  if (warp >= p.warps) return;
  const int block = warp / warps_per_block, column = warp % warps_per_block * 32;
  const int batch_head = block / workspace.query_blocks, first_row = block % workspace.query_blocks * 16;

  const float* piece = static_cast<const float*>(
      __builtin_assume_aligned(workspace.query_piece(batch_head, first_row, p.first_column + column), 16));
  Fragment<32> sums;
  CUTE_UNROLL for (int i = 0; i < 16; ++i) sums[i] = piece[Workspace::base_in_piece() + Workspace::step_in_piece(i)];
  CUTE_UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    char* target = p.grad_query.row(batch_head / p.heads, batch_head % p.heads, row) + column * kElementBytes;
    store_row<Element>(sums, half, p.scale, target, row < p.q_len ? p.head_dim - column : 0);
  }
  // The sums are spent, so L2 need not write them back. The warp's piece is 16 whole lines.
  __syncwarp();
  if (lane() < 16) asm volatile("discard.global.L2 [%0], 128;" ::"l"(piece + 32 * lane()) : "memory");
}
