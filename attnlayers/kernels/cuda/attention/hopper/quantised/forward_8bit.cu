// Attention forward with Q·Kᵀ in int8 and P·V in FP8. Each consumer takes 64 query rows, and quantises them itself.
// Consumers take no turns: that measured slower.
#include "../work_queue.cuh"
#include "../../../common/tma_tile.cuh"
#include "../../../common/wgmma.cuh"
#include "softmax_8bit.cuh"

constexpr int kTileQ = TILE_Q, kSpans = kTileK / kSpan;

#define BYTE_WGMMA_NAME(N, KIND) gmma::MMA_64x##N##x32_##KIND##_TN
#define BYTE_WGMMA(N, KIND) BYTE_WGMMA_NAME(N, KIND)
using ScoreMma = BYTE_WGMMA(TILE_K, S32S8S8_SS);
using OutputMma = BYTE_WGMMA(OUTPUT_COLUMNS, F32E4M3E4M3_RS)<>;
using Work = WorkTile<kTileK>;
using Mask = RowMask<kSpan>;

struct Params {
  TensorMap key, value;  // in pairs of bytes
  Source query;
  Quantised quantised;
  Visibility visibility;
  TileScheduler scheduler;
  View out;
  float* lse;  // may be null
  float scale;
  int value_dim;
};

// Tiles count their columns in pairs of bytes.
struct Shared {
  struct Values {
    Tile<kDim, kSpan / 2, kSpan / 2> tile;
    uint4 ones[kSpan / 2];  // eight more channels, with which the product also sums the weights
  };

  Tile<kTileQ, kDim / 2, kDim / 2> queries;
  Tile<kTileK, kDim / 2, kDim / 2> keys[STAGES];
  Values values[STAGES][kSpans];
  WorkQueue<kTileQ, kTileK> queue;
  Pipeline<STAGES> key_pipeline, value_pipeline;

  INLINE void init() {
    constexpr uint32_t kOnes = 0x38383838;
    CUTE_NO_UNROLL for (int n = 0; n < STAGES * kSpans; ++n) {
      CUTE_UNROLL for (uint4& piece : values[n / kSpans][n % kSpans].ones) piece = {kOnes, kOnes, kOnes, kOnes};
    }
    cutlass::arch::fence_view_async_shared();
    queue.init();
    key_pipeline.init(1, kConsumerWarps);
    value_pipeline.init(kSpans, kConsumerWarps);
  }
};

INLINE int key_head_of(const Params& p, const Work& work) { return work.batch * p.quantised.heads + work.key_head; }

INLINE void load_keys(const Params& p, Shared& shared) {
  auto& pipeline = shared.key_pipeline;
  unsigned turn = 0;
  shared.queue.start(p.scheduler, p.visibility, [&](const Work& work) {
    // The consumers are a few tiles behind, and will find their queries in L2.
    const int end = min(work.row + kTileQ, p.visibility.intervals.row_count);
    CUTE_NO_UNROLL for (int row = work.row + lane(); row < end; row += 32) {
      const char* start = p.query.rows.row(work.batch, work.head, row);
      CUTE_UNROLL for (int column = 0; column < kDim; column += 64) asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(start + 2 * min(column, p.query.dim - 1)));
    }
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int key = work.column_at(step);
      pipeline.producer_acquire(turn);
      shared.keys[pipeline.slot(turn)].load(p.key, pipeline.full_barrier(turn), key_head_of(p, work), 0, key);
    }
  });
}

INLINE void load_values(const Params& p, Shared& shared) {
  auto& pipeline = shared.value_pipeline;
  unsigned turn = 0;
  shared.queue.follow([&](const Work& work) {
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      int span = work.column_at(step) / kSpan;
      pipeline.producer_acquire(turn);
      CUTE_UNROLL for (auto& values : shared.values[pipeline.slot(turn)])
          values.tile.load(p.value, pipeline.full_barrier(turn), key_head_of(p, work), span++, 0);
    }
  });
}

// A thread's two query rows, smoothed as their sequence's keys are, with a scale each.
struct Queries {
  float steps[2];  // what a level adds to a logit for each unit of a key, in units of log2
  PerRow offset;   // what the keys' mean adds to every logit
  int anchors[2];  // a key of the row's sequence; -1 if the row sees none

  // Writes the warp's levels to its rows of the tile.
  INLINE Queries(const Params& p, const Work& work, const Mask& mask, int warp_row, char* tile) {
    float offsets[2];
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      anchors[half] = -1;
      CUTE_UNROLL for (const auto& part : mask.ranges) if (!part[half].is_empty()) anchors[half] = part[half].start;
      const int row = warp_row + fragment_row(half), first = lane() % 4 * 8;
      float smoothed[kDim / 4] = {}, sum = 0;
      if (anchors[half] >= 0) {
        const Channel* own = channels(p, work, half);
        CUTE_UNROLL for (int i = 0; i < kDim / 4; i += 8) {
          const auto query = p.query.read<8>(work.batch, work.head, work.row + row, first + 4 * i);
          const auto eight = *reinterpret_cast<const Channels<8>*>(own + first + 4 * i);
          CUTE_UNROLL for (int n = 0; n < 8; ++n) smoothed[i + n] = query[n] * eight.at[n].smoothing(),
                                                               sum += query[n] * eight.at[n].mean();
        }
      }
      uint32_t absmax = 0;
      CUTE_UNROLL for (float element : smoothed) absmax = max(absmax, magnitude(element));
      CUTE_UNROLL for (int distance = 1; distance < 4; distance *= 2) absmax =
          max(absmax, __shfl_xor_sync(kWholeWarp, absmax, distance));
      const float factor = levels_per_unit(__uint_as_float(absmax));
      const int swizzle = row * kDim / 128 % (kDim / 16) * 16;
      CUTE_UNROLL for (int i = 0; i < kDim / 4; i += 8) *
          reinterpret_cast<uint2*>(tile + row * kDim + (first + 4 * i ^ swizzle)) = {
          four_levels(smoothed + i, factor), four_levels(smoothed + i + 4, factor)};
      steps[half] = __uint_as_float(absmax) * (p.scale * (kLog2E / 127)), offsets[half] = p.scale * quad_sum(sum);
    }
    offset.own = PerRow::pick(offsets[0], offsets[1]);
  }

  INLINE const Channel* channels(const Params& p, const Work& work, int half) const {
    return p.quantised.channels_of(key_head_of(p, work), p.quantised.sequence_of(work.batch, anchors[half]).start);
  }
};

struct Consumer {
  const Params& p;
  Shared& shared;
  const int group;
  unsigned turn = 0;

  INLINE void run() {
    const int warp_row = (threadIdx.x / 32 - 4) * 16;
    shared.queue.follow([&](const Work&, const auto& info) { return info.template row_mask<kSpan>(warp_row); },
                        [&](const Work& work, const Mask& mask) {
                          const Queries queries(p, work, mask, warp_row, shared.queries.slabs[0]);
                          cutlass::arch::fence_view_async_shared();
                          cutlass::arch::NamedBarrier::sync(128, kConsumers + group);
                          RunningOutput output;
                          CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn)
                              attend(work, mask, work.row + warp_row, work.column_at(step), queries, output);
                          store(work, work.row + warp_row, queries, output);
                        });
  }

 private:
  INLINE void attend(const Work& work, const Mask& mask, int first_row, int key, const Queries& queries,
                     RunningOutput& output) {
    const int slot = shared.key_pipeline.slot(turn);
    Scores scores;
    shared.key_pipeline.consumer_wait(turn);
    issue_product<ScoreMma, kDim / 2>(scores, shared.queries.summed_over_columns(64 * group),
                                      shared.keys[slot].summed_over_columns());
    const float* key_scales = p.quantised.key_scales + p.quantised.first_key_of(key_head_of(p, work));
    float steps[2];
    CUTE_UNROLL for (int half = 0; half < 2; ++half) steps[half] =
        key_scales[clamp(queries.anchors[half], key, key + kTileK - 1)];
    bool sees_all = true;
    CUTE_UNROLL for (int n = 0; n < kSpans; ++n) sees_all &= mask.sees_all(p.visibility.blocks, key + n * kSpan);
    shared.value_pipeline.consumer_wait(turn);
    cute::warpgroup_wait<0>();
    pin(scores);
    shared.key_pipeline.consumer_release(turn);

    CUTE_UNROLL for (int n = 0; n < kSpans && !sees_all; ++n) {
      const auto visible = mask.bits(p.visibility.blocks, work.batch, work.head, first_row, key + n * kSpan);
      CUTE_UNROLL for (int i = 0; i < kSpan / 2; ++i) if (!visible.shows(i)) scores[n * kSpan / 2 + i] =
          uint32_t(kHidden);
    }
    CUTE_UNROLL for (int half = 0; half < 2; ++half) steps[half] *= queries.steps[half];
    const TileWeights tile(scores, steps);
    Weights weights;
    CUTE_UNROLL for (int n = 0; n < kTileK / 8; ++n) weights[n] = tile.word(scores, n);

    Fragment<kDim + 8> product;
    pin(weights);
    pin(product);
    cute::warpgroup_arrive();
    CUTE_UNROLL for (int i = 0; i < kTileK / 8; i += 4) {
      const auto values = shared.values[slot][8 * i / kSpan].tile.summed_over_columns();
      wgmma<OutputMma>(product, cute::make_int_sequence<kDim / 2 + 4>{}, i > 0, weights[i], weights[i + 1],
                       weights[i + 2], weights[i + 3], values(8 * i % kSpan / 2));
    }
    cute::warpgroup_commit_batch();
    output.expect(tile);
    cute::warpgroup_wait<0>();
    pin(product);
    pin(weights);
    shared.value_pipeline.consumer_release(turn);
    output.add(product);
  }

  INLINE void store(const Work& work, int first_row, const Queries& queries, RunningOutput& output) const {
    const int q_len = p.visibility.intervals.row_count;
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      if (queries.anchors[half] >= 0) {
        const Channel* own = queries.channels(p, work, half);
        CUTE_UNROLL for (int i = 2 * half; i < kDim / 2; i += 4) {
          const auto two = *reinterpret_cast<const Channels<2>*>(own + fragment_column(i));
          CUTE_UNROLL for (int n = 0; n < 2; ++n) output.sums[i + n] =
              __fdividef(output.sums[i + n], output.total(half)) * two.at[n].value_scale();
        }
      }
      const int row = first_row + fragment_row(half);
      const bool is_empty = output.total(half) == 0;
      store_row<Element>(output.sums, half, !is_empty, p.out.row(work.batch, work.head, row),
                         row < q_len ? p.value_dim : 0);
      const float lse = output.lse(half) + queries.offset.of(half);
      if (p.lse && row < q_len && lane() % 4 == 0)
        p.lse[int64_t(p.scheduler.batch_head(work.batch, work.head)) * q_len + row] = is_empty ? minus_infinity() : lse;
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attnlayers_hopper_forward_8bit(
    const __grid_constant__ Params p) {
  if (threadIdx.x == 32) p.key.prefetch(), p.value.prefetch();
  run_roles<Shared>([&](Shared& shared) { load_keys(p, shared); }, [&](Shared& shared) { load_values(p, shared); },
                    [&](Shared& shared) { shared.queue.assist(p, 0, 0); },
                    [&](Shared& shared, int group) { Consumer{p, shared, group}.run(); });
}
