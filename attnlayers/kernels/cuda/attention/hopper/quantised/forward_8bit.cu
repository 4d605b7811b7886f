// Attention forward with Q·Kᵀ in int8 and P·V in FP8. Each consumer takes 64 query rows, and quantises them itself.
#include "../work_queue.cuh"
#include "../ping_pong.cuh"
#include "../../../common/tma_tile.cuh"
#include "../../../common/wgmma.cuh"
#include "softmax_8bit.cuh"

constexpr int kTileQ = TILE_Q;

#define BYTE_WGMMA_NAME(N, TYPES) gmma::MMA_64x##N##x32_##TYPES##_RS_TN
#define BYTE_WGMMA(N, TYPES) BYTE_WGMMA_NAME(N, TYPES)
using ScoreMma = BYTE_WGMMA(TILE_K, S32S8S8);
using OutputMma = BYTE_WGMMA(OUTPUT_COLUMNS, F32E4M3E4M3)<>;
using Work = WorkTile<kTileK>;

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

struct Shared {
  Tile<kTileK, kDim / 2, kDim / 2> keys[STAGES];
  struct {
    Tile<kDim, kTileK / 2, kTileK / 2> tile;
    uint32_t ones[2 * kTileK];  // eight more channels, with which the product also sums the weights
  } values[STAGES];
  WorkQueue<kTileQ, kTileK> queue;
  Pipeline<STAGES> key_pipeline, value_pipeline;

  INLINE void init() {
    for (auto& stage : values) {
      CUTE_NO_UNROLL for (int i = 0; i < 2 * kTileK; i += 4) *
          reinterpret_cast<uint4*>(stage.ones + i) = {kOnes, kOnes, kOnes, kOnes};
    }
    cutlass::arch::fence_view_async_shared();
    queue.init();
    key_pipeline.init(1, kConsumerWarps);
    value_pipeline.init(1, kConsumerWarps);
  }

  static constexpr uint32_t kOnes = 0x38383838;
};

// What a producer does with each work tile. load(slot, barrier, batch * heads + head, key) starts a copy.
template <class Load>
INLINE auto loader(const Params& p, Pipeline<STAGES>& pipeline, unsigned& turn, Load load) {
  return [&, load](const Work& work) {
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int key = work.column_at(step);
      pipeline.producer_acquire(turn);
      load(pipeline.slot(turn), pipeline.full_barrier(turn), work.batch * p.quantised.heads + work.key_head, key);
    }
  };
}

INLINE void load_keys(const Params& p, Shared& shared) {
  unsigned turn = 0;
  auto load = [&](int slot, Barrier& filled, int batch_head, int key) {
    shared.keys[slot].load(p.key, filled, batch_head, 0, key);
  };
  shared.queue.start(p.scheduler, p.visibility, loader(p, shared.key_pipeline, turn, load));
}

INLINE void load_values(const Params& p, Shared& shared) {
  unsigned turn = 0;
  auto load = [&](int slot, Barrier& filled, int batch_head, int key) {
    shared.values[slot].tile.load(p.value, filled, batch_head, key / kTileK, 0);
  };
  shared.queue.follow(loader(p, shared.value_pipeline, turn, load));
}

// A thread's two query rows, smoothed as their sequence's keys are, with a scale each.
struct Queries {
  uint32_t levels[kDim / 8];
  float steps[2];    // what a level adds to a logit for each unit of a key, in units of log2
  float offsets[2];  // what the keys' mean adds to every logit
  int anchors[2];    // a key of the row's sequence; -1 if the row sees none

  INLINE Queries(const Params& p, const Work& work, const RowMask<kTileK>& row_mask, int first_row) {
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      anchors[half] = -1;
      CUTE_UNROLL for (const auto& part : row_mask.ranges) if (!part[half].is_empty()) anchors[half] = part[half].start;
      float smoothed[kDim / 4] = {}, offset = 0;
      if (anchors[half] >= 0) {
        const Channel* own = channels(p, work, half);
        CUTE_UNROLL for (int i = 0; i < kDim / 4; i += 4) {
          const int column = 4 * i + lane() % 4 * 4;
          const auto query = p.query.read<4>(work.batch, work.head, first_row + fragment_row(half), column);
          const auto four = *reinterpret_cast<const Channels<4>*>(own + column);
          CUTE_UNROLL for (int n = 0; n < 4; ++n) smoothed[i + n] = query[n] * four.at[n].smoothing(),
                                                               offset += query[n] * four.at[n].mean();
        }
      }
      uint32_t absmax = 0;
      CUTE_UNROLL for (float element : smoothed) absmax = max(absmax, magnitude(element));
      CUTE_UNROLL for (int distance = 1; distance < 4; distance *= 2) absmax =
          max(absmax, __shfl_xor_sync(kWholeWarp, absmax, distance));
      const float factor = levels_per_unit(__uint_as_float(absmax));
      CUTE_UNROLL for (int i = 0; i < kDim / 4; i += 4) levels[i / 2 + half] = four_levels(smoothed + i, factor);
      steps[half] = __uint_as_float(absmax) * (p.scale * (kLog2E / 127)), offsets[half] = p.scale * quad_sum(offset);
    }
  }

  INLINE const Channel* channels(const Params& p, const Work& work, int half) const {
    const int first_key = p.quantised.sequence_of(work.batch, anchors[half]).start;
    return p.quantised.channels_of(work.batch * p.quantised.heads + work.key_head, first_key);
  }
};

// result = left · right, with the bytes of `left` in registers.
template <class Mma, class Sum, int N, int M, class Right>
INLINE void issue_bytes(Sum (&result)[N], uint32_t (&left)[M], Right right) {
  pin(left);
  pin(result);
  cute::warpgroup_arrive();
  CUTE_UNROLL for (int i = 0; i < M; i += 4) wgmma<Mma>(result, cute::make_int_sequence<N>{}, i > 0, left[i],
                                                        left[i + 1], left[i + 2], left[i + 3], right(4 * i));
  cute::warpgroup_commit_batch();
  pin(result);
}

struct Consumer {
  const Params& p;
  Shared& shared;
  const PingPong ping_pong;
  unsigned turn = 0;

  INLINE void run() {
    const int warp_row = (threadIdx.x / 32 - 4) * 16;
    shared.queue.follow([&](const Work&, const auto& info) { return info.template row_mask<kTileK>(warp_row); },
                        [&](const Work& work, const RowMask<kTileK>& row_mask) {
                          Queries queries(p, work, row_mask, work.row + warp_row);
                          RunningOutput output;
                          attend(work, row_mask, work.row + warp_row, queries, output);
                          store(work, work.row + warp_row, queries, output);
                        });
  }

 private:
  INLINE void attend(const Work& work, const RowMask<kTileK>& row_mask, int first_row, Queries& queries,
                     RunningOutput& output) {
    const Blocks& blocks = p.visibility.blocks;
    const float* key_scales =
        p.quantised.key_scales + p.quantised.first_key_of(work.batch * p.quantised.heads + work.key_head);
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int key = work.column_at(step), slot = shared.key_pipeline.slot(turn);
      float steps[2];
      CUTE_UNROLL for (int half = 0; half < 2; ++half) steps[half] =
          key_scales[clamp(queries.anchors[half], key, key + kTileK - 1)];
      Scores scores;
      shared.key_pipeline.consumer_wait(turn);
      issue_bytes<ScoreMma>(scores, queries.levels, shared.keys[slot].summed_over_columns());
      if (step > 0) ping_pong.pass(PingPongOn::kMma);
      const bool sees_all = row_mask.sees_all(blocks, key);
      shared.value_pipeline.consumer_wait(turn);
      cute::warpgroup_wait<0>();
      pin(scores);
      pin(queries.levels);
      shared.key_pipeline.consumer_release(turn);

      ping_pong.await(PingPongOn::kExp);
      if (!sees_all) {
        const auto visible = row_mask.bits(blocks, work.batch, work.head, first_row, key);
        CUTE_UNROLL for (int i = 0; i < kTileK / 2; ++i) if (!visible.shows(i)) scores[i] = kHidden;
      }
      CUTE_UNROLL for (int half = 0; half < 2; ++half) steps[half] *= queries.steps[half];
      Weights weights;
      const TileWeights tile(scores, steps, weights);
      Fragment<kDim + 8> product;
      ping_pong.await(PingPongOn::kMma);
      issue_bytes<OutputMma>(product, weights, shared.values[slot].tile.summed_over_columns());
      ping_pong.pass(PingPongOn::kExp);
      output.expect(tile);
      cute::warpgroup_wait<0>();
      pin(product);
      pin(weights);
      shared.value_pipeline.consumer_release(turn);
      output.add(product);
    }
    if (work.steps > 0) ping_pong.pass(PingPongOn::kMma);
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
      if (p.lse && row < q_len && lane() % 4 == 0)
        p.lse[int64_t(p.scheduler.batch_head(work.batch, work.head)) * q_len + row] =
            is_empty ? minus_infinity() : output.lse(half) + queries.offsets[half];
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attnlayers_hopper_forward_8bit(
    const __grid_constant__ Params p) {
  if (threadIdx.x == 32) p.key.prefetch(), p.value.prefetch();
  run_roles<Shared>([&](Shared& shared) { load_keys(p, shared); }, [&](Shared& shared) { load_values(p, shared); },
                    [&](Shared& shared) { shared.queue.assist(p, 0, 0); },
                    [&](Shared& shared, int group) { Consumer{p, shared, PingPong(group)}.run(); });
}
