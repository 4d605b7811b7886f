// Some columns of a weight in floating point, for the backward pass's product. A thread takes eight.
#include "operands.cuh"

struct Params {
  const int8_t* weight;
  const float* scales;
  Pair* out;  // (features, width)
  int64_t row_stride;
  int features, width;
};

extern "C" __global__ __launch_bounds__(THREADS) void attnlayers_int8_dequantise(const __grid_constant__ Params p) {
  grid_dependency_wait();
  struct alignas(8) Levels {
    int8_t at[8];
  };
  struct alignas(16) Values {
    Pair pairs[4];
  };
  const unsigned piece = blockIdx.x * THREADS + threadIdx.x, feature = piece / (p.width / 8u);
  if (feature >= p.features) return;
  const Levels levels = reinterpret_cast<const Levels*>(p.weight + feature * p.row_stride)[piece % (p.width / 8u)];
  auto value = [&](int i) { return small_integer_as_float(levels.at[i]) * p.scales[feature]; };
  Values values;
  CUTE_UNROLL for (int i = 0; i < 4; ++i) values.pairs[i] = Element::pack(value(2 * i), value(2 * i + 1));
  reinterpret_cast<Values*>(p.out)[piece] = values;
}
