// Lists each token tile's outlier columns, and packs the outliers side by side.
#include "operands.cuh"

struct Params {
  Tokens tokens;
  Gathered gathered;
  int block_tokens, tile_tokens;  // the first divides the second
};

// A set of columns. Every block of a tile works it out again, which costs less than a launch to share it.
struct Columns {
  static constexpr int kWarps = THREADS / 32;
  uint32_t bits[MAX_WIDTH / 32];
  int by_warp[kWarps];

  INLINE void unite(const uint4* rows, int row_count, int words) {
    CUTE_NO_UNROLL for (int word = threadIdx.x; word < words; word += THREADS) bits[word] = 0;
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x; at < row_count * words / 4; at += THREADS) {
      const uint4 found = rows[at];
      if (!(found.x | found.y | found.z | found.w)) continue;
      uint32_t* target = bits + 4 * at % words;
      atomicOr(target, found.x), atomicOr(target + 1, found.y);
      atomicOr(target + 2, found.z), atomicOr(target + 3, found.w);
    }
    __syncthreads();
  }

  // Writes the members in order, and returns their number. The tile's other blocks write the same.
  INLINE int list(int* members, int words) {
    const int share = (words + THREADS - 1) / THREADS, first = threadIdx.x * share, last = min(first + share, words);
    int own = 0;
    CUTE_NO_UNROLL for (int word = first; word < last; ++word) own += __popc(bits[word]);
    int running = own;
    CUTE_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, running, distance);
      if (lane() >= distance) running += earlier;
    }
    if (lane() == 31) by_warp[threadIdx.x / 32] = running;
    __syncthreads();
    static_assert(kWarps == 32);
    const int of_warp = by_warp[lane()], count = __reduce_add_sync(kWholeWarp, of_warp);
    int index = running - own + __reduce_add_sync(kWholeWarp, lane() < threadIdx.x / 32 ? of_warp : 0);
    CUTE_NO_UNROLL for (int word = first; word < last; ++word) {
      CUTE_NO_UNROLL for (uint32_t rest = bits[word]; rest; rest &= rest - 1) members[index++] =
          32 * word + __ffs(rest) - 1;
    }
    if (threadIdx.x < (-count & Gathered::kStep - 1)) members[count + threadIdx.x] = 0;
    __syncthreads();
    return count;
  }
};

constexpr int kTokenStride = THREADS / Gathered::kStep, kAtOnce = 4;

// One column of a few tokens, or zeros for column -1. The loads come first, since the stores might alias them.
INLINE void copy_outliers(const Params& p, int first, int end, int column, int index) {
  const Tokens& tokens = p.tokens;
  Element::Bits values[kAtOnce] = {};
  uint16_t bits[kAtOnce] = {};
  CUTE_UNROLL for (int i = 0, token = first; i < kAtOnce; ++i, token += kTokenStride) {
    if (token < end && column >= 0) values[i] = tokens.row(token)[column], bits[i] = *tokens.bits_at(token, column);
  }
  CUTE_UNROLL for (int i = 0, token = first; i < kAtOnce; ++i, token += kTokenStride) {
    if (token >= end) break;
    float2 rest = {bits[i] >> (column & kPieceWidth - 1) & 1 ? widened(values[i]) : 0, 0};
    CUTE_UNROLL for (int64_t term = 0; term < kTerms; ++term)
        p.gathered.values[(term * tokens.count + token) * tokens.padded_width + index] = take_term(rest);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void attnlayers_int8_gather(const __grid_constant__ Params p) {
  __shared__ Columns columns;
  grid_dependency_wait();
  const Tokens& tokens = p.tokens;
  const int first = blockIdx.x * p.block_tokens, end = min(first + p.block_tokens, tokens.count);
  const int tile = first / p.tile_tokens, tile_start = tile * p.tile_tokens, words = tokens.padded_width / 32;
  columns.unite(reinterpret_cast<const uint4*>(tokens.bits_at(tile_start, 0)),
                min(p.tile_tokens, tokens.count - tile_start), words);
  int* members = p.gathered.columns + int64_t(tile) * tokens.padded_width;
  const int count = columns.list(members, words), steps = (count + Gathered::kStep - 1) / Gathered::kStep;
  if (first == tile_start && threadIdx.x == 0) p.gathered.steps[tile] = steps;

  auto column_at = [&](int index) { return index < count ? members[index] : -1; };
  int index = threadIdx.x % Gathered::kStep, column = column_at(index);
  CUTE_NO_UNROLL for (; index < steps * Gathered::kStep; index += Gathered::kStep) {
    const int next_column = column_at(index + Gathered::kStep);
    CUTE_NO_UNROLL for (int token = first + threadIdx.x / Gathered::kStep; token < end; token += kAtOnce * kTokenStride)
        copy_outliers(p, token, end, column, index);
    column = next_column;
  }
}
