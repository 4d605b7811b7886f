// LayerNorm(x + branch) in one pass over memory. A warp takes one token, and keeps it in registers.
#include "../common/numerics.cuh"

constexpr int kPieceWidth = 8, kPieces = MAX_WIDTH / (32 * kPieceWidth);

struct alignas(16) Piece {
  Pair pairs[kPieceWidth / 2];
};

struct Params {
  const Piece *x, *branch, *weight;
  const Piece* bias;  // or null
  Piece* out;
  int tokens, width;
  float eps;
};

INLINE float warp_sum(float value) {
  CUTE_UNROLL for (int step = 16; step; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

extern "C" __global__ __launch_bounds__(THREADS) void attnlayers_norm_of_sum(const __grid_constant__ Params p) {
  const int token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, pieces = p.width / kPieceWidth;
  const int64_t first = int64_t(token) * pieces;
  grid_dependency_wait();
  if (token >= p.tokens) return;

  auto for_each_piece = [&](auto work) {
    CUTE_UNROLL for (int n = 0; n < kPieces; ++n) if (32 * n + lane() < pieces) work(n, 32 * n + lane());
  };
  // The sum is rounded, as it would be between two kernels.
  Piece sums[kPieces];
  float total = 0, squares = 0;
  for_each_piece([&](int n, int piece) {
    const Piece x = p.x[first + piece], branch = p.branch[first + piece];
    CUTE_UNROLL for (int i = 0; i < kPieceWidth / 2; ++i) {
      const float2 left = Element::unpack(x.pairs[i]), right = Element::unpack(branch.pairs[i]);
      sums[n].pairs[i] = Element::pack(left.x + right.x, left.y + right.y);
      const float2 sum = Element::unpack(sums[n].pairs[i]);
      total += sum.x + sum.y;
    }
  });
  const float mean = warp_sum(total) / p.width;
  auto centred = [&](int n, int i) {
    const float2 sum = Element::unpack(sums[n].pairs[i]);
    return float2{sum.x - mean, sum.y - mean};
  };
  for_each_piece([&](int n, int) {
    CUTE_UNROLL for (int i = 0; i < kPieceWidth / 2; ++i) {
      const float2 value = centred(n, i);
      squares += value.x * value.x + value.y * value.y;
    }
  });
  const float scale = rsqrtf(warp_sum(squares) / p.width + p.eps);
  for_each_piece([&](int n, int piece) {
    const Piece weight = p.weight[piece], bias = p.bias ? p.bias[piece] : Piece{};
    Piece out;
    CUTE_UNROLL for (int i = 0; i < kPieceWidth / 2; ++i) {
      const float2 value = centred(n, i), gain = Element::unpack(weight.pairs[i]);
      const float2 shift = Element::unpack(bias.pairs[i]);
      out.pairs[i] = Element::pack(fmaf(value.x * scale, gain.x, shift.x), fmaf(value.y * scale, gain.y, shift.y));
    }
    p.out[first + piece] = out;
  });
}
