// Turns a step's queries and keys by rotary, and writes its keys and values to their slots, in int8 if there are
// scales. A warp takes one head of one token.
#include "../common/numerics.cuh"

// Of the queries, the keys or the values.
struct Heads {
  View source, to;
  View scale;  // one float for each row of `to`, which is then int8; or null
  int number, dim;
  int turned;  // how many of the first features
};

struct Params {
  Heads query, key, value;
  View cos, sin;   // a feature's cosine, and the signed sine that its partner is multiplied by
  View page, row;  // int64, (batch, 1, tokens, 1)
  int tokens, warps, interleaved;
};

INLINE float read(const char* row, int column) {
  const Element::Bits bits = reinterpret_cast<const Element::Bits*>(row)[column];
  return Element::unpack(Element::join(bits, bits)).x;
}

INLINE float rounded(float x) { return Element::unpack(Element::pack(x, x)).x; }

extern "C" __global__ __launch_bounds__(THREADS, 1) void attnlayers_append(const __grid_constant__ Params p) {
  const int warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, all = p.query.number + 2 * p.key.number;
  const int batch = warp / all / p.tokens, token = warp / all % p.tokens;
  int head = warp % all - p.query.number;
  const bool is_query = head < 0;
  const Heads& heads = is_query ? p.query : head < p.key.number ? p.key : p.value;
  head = is_query ? head + p.query.number : head % p.key.number;
  grid_dependency_wait();
  if (warp >= p.warps) return;

  const char *source = heads.source.row(batch, head, token), *cos = p.cos.row(batch, 0, token),
             *sin = p.sin.row(batch, 0, token);
  // Rounded as torch's two operators round it.
  auto feature = [&, half = heads.turned / 2](int column) {
    const float x = read(source, column);
    if (column >= heads.turned) return x;
    const int partner = p.interleaved ? column ^ 1 : column < half ? column + half : column - half;
    return rounded(fmaf(read(source, partner), read(sin, column), rounded(x * read(cos, column))));
  };
  auto index = [&](const View& of) { return int(*reinterpret_cast<const int64_t*>(of.row(batch, 0, token))); };
  const int page = is_query ? batch : index(p.page), row = is_query ? token : index(p.row);
  char* const target = heads.to.row(page, head, row);

  if (!heads.scale.data) {
#pragma unroll 4
    for (int column = lane(); column < heads.dim; column += 32) {
      const float x = feature(column);
      reinterpret_cast<Element::Bits*>(target)[column] = Element::part(Element::pack(x, x), 0);
    }
    return;
  }
  unsigned largest = 0;  // as bits, among which a NaN is the largest
#pragma unroll 4
  for (int column = lane(); column < heads.dim; column += 32)
    largest = max(largest, __float_as_uint(feature(column)) & 0x7fffffff);
  const float scale = __uint_as_float(__reduce_max_sync(kWholeWarp, largest)) / 127;
  if (lane() == 0) *reinterpret_cast<float*>(heads.scale.row(page, head, row)) = scale;
#pragma unroll 4
  for (int column = lane(); column < heads.dim; column += 32)
    reinterpret_cast<int8_t*>(target)[column] = scale > 0 ? __float2int_rn(feature(column) / scale) : 0;
}
