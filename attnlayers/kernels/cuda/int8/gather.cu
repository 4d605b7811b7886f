// Lists each token tile's outlier columns, and packs the outliers side by side.
#include "operands.cuh"

struct Params {
  Tokens tokens;
  Gathered gathered;
  int block_tokens, tile_tokens;  // the first divides the second
  int splits;                     // blocks that share those tokens, and take the list's steps in turn
};

constexpr int kStep = Gathered::kStep;

INLINE int steps_for(int columns) { return (columns + kStep - 1) / kStep; }

// A set of columns. Every block of a tile works it out again, which costs less than a launch to share it.
struct Columns {
  static_assert(THREADS == 32 * 32 && THREADS * kWindow >= MAX_WIDTH);
  uint4 windows[THREADS];
  int by_warp[32];

  INLINE void unite(const uint4* rows, int row_count, int window_count) {
    windows[threadIdx.x] = {};
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x; at < row_count * window_count; at += THREADS) {
      const uint4 found = rows[at];
      if (!(found.x | found.y | found.z | found.w)) continue;
      uint4& target = windows[at % window_count];
      atomicOr(&target.x, found.x), atomicOr(&target.y, found.y);
      atomicOr(&target.z, found.z), atomicOr(&target.w, found.w);
    }
    __syncthreads();
  }

  // Writes the members in order, a window by each thread. The tile's other blocks write the same.
  INLINE OutlierList list(int* members) {
    constexpr int kCountBits = 18;  // one sum serves the count of members, and that of steps by windows
    auto count_of = [](int both) { return both & (1 << kCountBits) - 1; };
    const uint4 bits = windows[threadIdx.x];
    const int found = __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    const int own = steps_for(found) << kCountBits | found, running = sum_up_to_lane(own);
    if (lane() == 31) by_warp[threadIdx.x / 32] = running;
    __syncthreads();
    const int of_warp = by_warp[lane()], all = __reduce_add_sync(kWholeWarp, of_warp);
    const int before = running - own + __reduce_add_sync(kWholeWarp, lane() < threadIdx.x / 32 ? of_warp : 0);
    // A step that reads its weights byte by byte from memory takes as long as three with a window.
    const int full_steps = steps_for(count_of(all));
    const bool by_windows = full_steps > 1 && all >> kCountBits < 3 * full_steps;

    int index = by_windows ? (before >> kCountBits) * kStep : count_of(before), first = threadIdx.x * kWindow;
    auto append = [&](uint32_t word, int start) {
      CUTE_NO_UNROLL for (; word; word &= word - 1) members[index++] = start + __ffs(word) - 1;
    };
    append(bits.x, first), append(bits.y, first + 32), append(bits.z, first + 64), append(bits.w, first + 96);
    CUTE_NO_UNROLL while (by_windows && index % kStep) members[index++] = first;
    if (!by_windows && threadIdx.x < (-count_of(all) & kStep - 1)) members[count_of(all) + threadIdx.x] = 0;
    __syncthreads();
    return {by_windows ? all >> kCountBits : full_steps, by_windows};
  }
};

constexpr int kTokenStride = THREADS / kStep, kAtOnce = 4;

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
  const int part = blockIdx.x / p.splits, split = blockIdx.x % p.splits, parts = p.tile_tokens / p.block_tokens;
  const TokenTile tile = tokens.tile(part / parts, p.tile_tokens);
  const int first = tile.first + part % parts * p.block_tokens, end = min(first + p.block_tokens, tile.end);
  if (first >= end) return;
  columns.unite(reinterpret_cast<const uint4*>(tokens.bits_at(tile.first, 0)), tile.end - tile.first,
                tokens.padded_width / kWindow);
  int* members = p.gathered.columns + int64_t(tile.index) * tokens.padded_width;
  const OutlierList list = columns.list(members);
  if (first == tile.first && split == 0 && threadIdx.x == 0) p.gathered.lists[tile.index] = list;

  auto column_at = [&](int index) {
    if (index >= list.steps * kStep) return -1;
    return index % kStep == 0 || members[index] > members[index - 1] ? members[index] : -1;
  };
  int index = split * kStep + threadIdx.x % kStep, column = column_at(index);
  CUTE_NO_UNROLL for (; index < list.steps * kStep; index += p.splits * kStep) {
    const int next_column = column_at(index + p.splits * kStep);
    CUTE_NO_UNROLL for (int token = first + threadIdx.x / kStep; token < end; token += kAtOnce * kTokenStride)
        copy_outliers(p, token, end, column, index);
    column = next_column;
  }
}
