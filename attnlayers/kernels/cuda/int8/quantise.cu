// Marks each token's outliers and turns the rest into int8 levels. A block takes one token.
#include "operands.cuh"

struct Params {
  Tokens tokens;
  const Piece* column_maxima;  // if given, these are held to the threshold in place of the token's own values
  float threshold;
};

struct Split {
  float inliers[kPieceWidth] = {};
  uint32_t outlier_bits = 0;

  INLINE Split(const Params& p, int token, int column) {
    if (column >= p.tokens.width) return;
    const Piece own = p.tokens.piece(token, column);
    const Piece judged = p.column_maxima ? p.column_maxima[column / kPieceWidth] : own;
    CUTE_UNROLL for (int i = 0; i < kPieceWidth; ++i) {
      const float2 values = Element::unpack(own.pairs[i / 2]), maxima = Element::unpack(judged.pairs[i / 2]);
      if (fabsf(i % 2 ? maxima.y : maxima.x) <= p.threshold) inliers[i] = i % 2 ? values.y : values.x;
      else outlier_bits |= 1 << i;  // NaN too
    }
  }

  INLINE uint32_t four_levels(int first, float factor) const {
    auto level = [&](int i) { return __float_as_uint(__fadd_rn(__fmul_rn(inliers[first + i], factor), kRounder)); };
    return __byte_perm(__byte_perm(level(0), level(1), 0x40), __byte_perm(level(2), level(3), 0x40), 0x5410);
  }
};

// The bits of floats that are not negative order as the floats do.
INLINE float block_max(float value) {
  __shared__ uint32_t by_warp[THREADS / 32];
  const uint32_t of_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(value));
  if (lane() == 0) by_warp[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kWholeWarp, by_warp[lane() % (THREADS / 32)]));
}

extern "C" __global__ __launch_bounds__(THREADS) void attnlayers_int8_quantise(const __grid_constant__ Params p) {
  grid_dependency_wait();
  const int token = blockIdx.x, first = threadIdx.x * kPieceWidth, stride = THREADS * kPieceWidth;
  float absmax = 0;
  for (int column = first; column < p.tokens.width; column += stride) {
    const Split split(p, token, column);
    CUTE_UNROLL for (float inlier : split.inliers) absmax = fmaxf(absmax, fabsf(inlier));
  }
  absmax = block_max(absmax);
  if (threadIdx.x == 0) p.tokens.scales[token] = absmax / 127;

  const float factor = absmax < float(SMALLEST_ABSMAX) ? 0 : 127 / absmax;
  for (int column = first; column < p.tokens.padded_width; column += stride) {
    const Split split(p, token, column);  // from the cache, this time
    *reinterpret_cast<uint4*>(p.tokens.levels_at(token, column)) = {
        split.four_levels(0, factor), split.four_levels(4, factor), split.four_levels(8, factor),
        split.four_levels(12, factor)};
    *p.tokens.bits_at(token, column) = split.outlier_bits;
  }
}
