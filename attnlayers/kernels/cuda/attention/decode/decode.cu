// Attention forward for a few queries over many stored keys, on mma.sync, for sm_80 and later. Memory limits it.
//
// Blocks are small, so that some load while others start or compute. A warp takes 16 rows. With wide heads, several
// warps share them: each takes its part of the columns in both products, and they add up their scores in between.
// Every result is partial, and merge_splits.cu finishes it.
#include "../forward_rows.cuh"
#include "stored_tiles.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K, kStages = STAGES, kRowWarps = kTileQ / 16;
constexpr int kColumnWarps = WARPS / kRowWarps, kDepth = HEAD_DIM / kColumnWarps, kWidth = VALUE_DIM / kColumnWarps;
using Rows = ForwardRows<kTileQ, kTileK>;
using Tiles = cute::conditional_t<INT8, Int8Tiles<kTileK, kDepth, kWidth>, WideTiles<kTileK, kDepth, kWidth, LATENT>>;

struct Params {
  View query;
  Pools pools;
  ForwardCall call;
};

struct Shared {
  Tiles tiles[kStages];
  Rows::Planes planes[kStages];
  float4 partial_scores[kColumnWarps > 1 ? WARPS * kTileK * 4 : 1];
  WorkTileInfo<kTileQ, kTileK> info;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && !(INT8 && kKeepsResidual));

INLINE int row_warp() { return threadIdx.x / 32 % kRowWarps; }
INLINE int column_warp() { return threadIdx.x / 32 / kRowWarps; }

// All add in one order, and so get the same scores.
INLINE void add_up_columns(Fragment<kTileK>& scores, Shared& shared) {
  auto posted = [&](int warp, int i) -> float4& {
    return shared.partial_scores[((warp * kRowWarps + row_warp()) * kTileK / 8 + i / 4) * 32 + lane()];
  };
  CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 4)
      posted(column_warp(), i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  __syncthreads();
  CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 4) {
    float4 sum = posted(0, i);
    CUTE_UNROLL for (int warp = 1; warp < kColumnWarps; ++warp) {
      const float4 part = posted(warp, i);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
  }
}

INLINE void load_query(Factor<Element> (&query)[kDepth / 16], const Params& p, const WorkTile<kTileK>& work) {
  const int column = column_warp() * kDepth;
  CUTE_UNROLL for (int half = 0; half < 2; ++half) {
    const int row = work.row + 16 * row_warp() + fragment_row(half);
    const int columns = row < p.call.visibility.intervals.row_count ? p.pools.head_dim - column : 0;
    const char* source = p.query.row(work.batch, work.head, row) + 2 * column;
    CUTE_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
      const uint2 words = Tiles::query_words(source + 2 * depth, columns - depth);
      query[depth / 16].words[half] = words.x, query[depth / 16].words[half + 2] = words.y;
    }
  }
}

INLINE void attend(const Params& p, Shared& shared, const Segment& segment) {
  const ForwardCall& call = p.call;
  const Intervals& intervals = call.visibility.intervals;
  const int warp_row = 16 * row_warp(), column = column_warp() * kWidth;
  __syncthreads();
  if (threadIdx.x < 32) shared.info.fill(call.scheduler, call.visibility, segment);
  __syncthreads();
  const WorkTile<kTileK>& work = shared.info.work;
  const int steps = uniform(work.steps);

  auto load = [&](int step) {
    if (step < steps) {
      const int key = work.column_at(step);
      shared.tiles[step % kStages].load(p.pools, {call.pages, work.batch, work.key_head, key, work.real.columns});
      shared.planes[step % kStages].stage<THREADS>(call.scoring, work, step, work.corner(key), intervals.row_count,
                                                   intervals.column_count, threadIdx.x);
    }
    cute::cp_async_fence();
  };
  CUTE_NO_UNROLL for (int stage = 0; stage < kStages; ++stage) load(stage);

  Factor<Element> query[kDepth / 16];
  load_query(query, p, work);
  const RowMask<kTileK> row_mask = shared.info.row_mask<kTileK>(warp_row);
  Rows rows(call, work, row_mask, warp_row);
  Fragment<kWidth> output[1] = {};
  CUTE_NO_UNROLL for (int step = 0; step < steps; ++step) {
    const int key = work.column_at(step);
    const Tiles& tiles = shared.tiles[step % kStages];
    Fragment<kTileK> scores = {};
    cute::cp_async_wait<kStages - 1>();
    __syncthreads();
    tiles.add_scores(scores, query, column_warp() * kDepth);
    if constexpr (kColumnWarps > 1) add_up_columns(scores, shared);
    tiles.finish_scores(scores);
    rows.apply_planes(scores, shared.planes[step % kStages], row_mask, key, step == 0, work.reads_mask(step));
    rows.update_max(scores, row_mask, key);
    rows.exponentiate(scores, key, [](int) {});
    rows.softmax.rescale(output[0]);
    tiles.add_output(output, scores, column, [&](const auto& weights) {
      if constexpr (kSumsRounded) add_row_sums(rows.softmax.rounded_sum, weights), rows.softmax.fold_rounded_sum();
    });
    __syncthreads();
    load(step + kStages);
  }
  const float totals[2] = {quad_sum(rows.softmax.row_sum[0]), quad_sum(rows.softmax.row_sum[1])};
  rows.store_part(totals, {work.batch, work.head, 0, work.split}, column == 0, [&](int half, float factor, float* row) {
    Tiles::store(output[0], half, factor, row + column, rows.columns(half) - column);
  });
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        RESIDENT_BLOCKS) void attnlayers_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  grid_dependency_wait();
  p.call.scheduler.stream_k<kTileK>(p.call.visibility.intervals).for_each_segment([&](const Segment& segment) {
    attend(p, shared, segment);
  });
}
