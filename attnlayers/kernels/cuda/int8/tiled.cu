// The product on wgmma, for many tokens. Features are the rows of a tile, and each consumer takes 64 of them.
// The integer sums are rescaled in their registers, and the outliers' product is then added in floating point.
// The kernel before this one only gathers, and lets this one start once the levels are ready. So the two overlap.
#include <cutlass/arch/reg_reconfig.h>

#include "../common/ping_pong.cuh"
#include "../common/tma_tile.cuh"
#include "../common/wgmma.cuh"
#include "operands.cuh"

constexpr int kFeatures = 64 * CONSUMERS, kTokens = TILE_TOKENS, kStepWidth = kWindow;

#define INTEGER_WGMMA_NAME(N) gmma::MMA_64x##N##x32_S32S8S8_SS_TN
#define INTEGER_WGMMA(N) INTEGER_WGMMA_NAME(N)
using InlierMma = INTEGER_WGMMA(TILE_TOKENS);
using OutlierMma = WGMMA(TILE_TOKENS, OUTLIER, RS)<gmma::Major::K, gmma::Major::K>;

struct Params {
  TensorMap weight, levels, outliers;  // the first two in pairs of bytes
  Tokens tokens;
  Layer layer;
  Gathered gathered;
  int token_tiles;
};

struct Shared {
  Tile<kFeatures, 64, 64> weights[STAGES];
  Tile<kTokens, 64, 64> tokens[STAGES];  // levels, or outliers
  Pipeline<STAGES> pipeline;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Job {
  int feature;
  TokenTile tokens;

  INLINE OutlierList outliers(const Params& p) const {
    grid_dependency_wait();
    return p.gathered.lists[tokens.index];
  }
  INLINE const int* outlier_columns(const Params& p, int step) const {
    return p.gathered.columns + int64_t(tokens.index) * p.tokens.padded_width + step * Gathered::kStep;
  }
};

template <class Work>
INLINE void for_each_job(const Params& p, Work work) {
  const int feature_tiles = (p.layer.features + kFeatures - 1) / kFeatures;
  CUTE_NO_UNROLL for (int job = blockIdx.x; job < p.token_tiles * feature_tiles; job += gridDim.x) {
    const int2 place = tile_in_bands(job, p.token_tiles, feature_tiles);
    const TokenTile tokens = p.tokens.tile(place.x, kTokens);
    if (kGrouped && tokens.first >= tokens.end) break;
    work(Job{place.y * kFeatures, tokens});
  }
}

INLINE void load(const Params& p, Shared& shared) {
  auto& pipeline = shared.pipeline;
  unsigned turn = 0;
  for_each_job(p, [&](const Job& job) {
    auto load_window = [&](int column) {
      shared.weights[pipeline.slot(turn)].load(p.weight, pipeline.full_barrier(turn), 0, job.tokens.group, job.feature,
                                               column / 2);
    };
    auto load_tokens = [&](const TensorMap& map, int term, int column) {
      shared.tokens[pipeline.slot(turn)].load(map, pipeline.full_barrier(turn), 0, term, job.tokens.first, column);
    };
    CUTE_NO_UNROLL for (int column = 0; column < p.tokens.width; column += kStepWidth, ++turn) {
      pipeline.producer_acquire(turn);
      load_window(column);
      load_tokens(p.levels, 0, column / 2);
    }
    const OutlierList list = job.outliers(p);
    CUTE_NO_UNROLL for (int step = 0, first_columns = 0; step < list.steps; ++step) {
      if (list.by_windows && step % 32 == 0)
        first_columns = *job.outlier_columns(p, min(step + lane(), list.steps - 1));
      CUTE_UNROLL for (int term = 0; term < kTerms; ++term, ++turn) {
        pipeline.producer_acquire(turn);
        load_tokens(p.outliers, term, step * Gathered::kStep);
        if (list.by_windows && term == 0)
          load_window(__shfl_sync(kWholeWarp, first_columns, step % 32) / kWindow * kWindow);
        else pipeline.producer_commit(turn);  // in place of the weights
      }
    }
  });
}

using OutlierOperand = uint32_t[Gathered::kStep / 4];

// A warp's 16 features in one step's outlier columns. No copy of the weights is made for them.
struct OutlierWeights {
  int bytes[Gathered::kStep / 2];
  // For `pick`, each lane has two columns of every step. They are asked for a batch of steps before they are needed.
  static constexpr int kBatch = 4;
  int2 coming[kBatch];
  uint64_t ready = 0;  // a byte for each

  INLINE void ask(const Params& p, const Job& job, int step, int steps) {
    CUTE_UNROLL for (int n = 0; n < kBatch; ++n) coming[n] =
        reinterpret_cast<const int2*>(job.outlier_columns(p, min(step + n, steps - 1)))[lane()];
  }

  // From the step's window in shared memory.
  INLINE void pick(const Params& p, const Job& job, int step, int steps, const char* rows) {
    if (step % kBatch == 0) {
      CUTE_UNROLL for (const int2& two : coming) ready = ready >> 16 | uint64_t(__byte_perm(two.x, two.y, 0x40)) << 48;
      ask(p, job, step + kBatch, steps);
    }
    const int8_t* row = reinterpret_cast<const int8_t*>(rows) + fragment_row(0) * kWindow;
    const uint32_t own = ready >> step % kBatch * 16;
    const int swizzle = 16 * fragment_row(0);
    CUTE_UNROLL for (int i = 0; i < Gathered::kStep / 2; i += 4) {
      const uint32_t two = __shfl_sync(kWholeWarp, own, fragment_column(i) / 2);
      const int8_t *even = row + (two & kWindow - 1 ^ swizzle), *odd = row + (two >> 8 & kWindow - 1 ^ swizzle);
      bytes[i] = *even, bytes[i + 1] = *odd, bytes[i + 2] = even[8 * kWindow], bytes[i + 3] = odd[8 * kWindow];
    }
  }

  // From where they lie in global memory.
  INLINE void fetch(const Params& p, const Job& job, int feature, int step) {
    const int* list = job.outlier_columns(p, step);
    CUTE_UNROLL for (int i = 0; i < Gathered::kStep / 2; i += 2) {
      const int2 columns = *reinterpret_cast<const int2*>(list + fragment_column(i));
      const int8_t* row = p.layer.row(job.tokens.group, feature + fragment_row(half_of(i)), p.tokens.width);
      bytes[i] = row[columns.x], bytes[i + 1] = row[columns.y];
    }
  }

  INLINE void widen(OutlierOperand& operand) const {
    CUTE_UNROLL for (int i = 0; i < Gathered::kStep / 4; ++i) operand[i] = weight_pair(bytes[2 * i], bytes[2 * i + 1]);
  }
};

struct Consumer {
  const Params& p;
  Shared& shared;
  const int warp;
  const PingPong ping_pong{warp / 4};
  unsigned turn = 0;

  INLINE void run(const Job& job) {
    const int feature = job.feature + 16 * warp;
    auto affine_of = [&](int half) { return p.layer.affine(job.tokens.group, feature + fragment_row(half)); };
    const Affine affine[2] = {affine_of(0), affine_of(1)};
    const float* scales = p.tokens.scales + job.tokens.first;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(scales + lane() * kTokens / 32));

    uint32_t integers[kTokens / 2];
    // The outliers' count and first weights are asked for a few steps before they are needed.
    const int steps = (p.tokens.width + kStepWidth - 1) / kStepWidth;
    int issued = 1;
    issue_inliers(integers, false);
    CUTE_NO_UNROLL for (; issued < steps - 6; ++issued) add_inliers(integers);
    const OutlierList found = job.outliers(p);
    CUTE_NO_UNROLL for (; issued < steps - 3; ++issued) add_inliers(integers);
    OutlierWeights weights;
    const OutlierList list = {uniform(found.steps), uniform(found.by_windows)};
    if (list.by_windows) weights.ask(p, job, 0, list.steps);
    else if (list.steps > 0) weights.fetch(p, job, feature, 0);
    CUTE_NO_UNROLL for (; issued < steps; ++issued) add_inliers(integers);
    cute::warpgroup_wait<0>();
    pin(integers);
    shared.pipeline.consumer_release(turn - 1);

    Fragment<kTokens> sums;
    CUTE_UNROLL for (int i = 0; i < kTokens / 2; i += 2) {
      const float* two = scales + fragment_column(i);  // a group may start at an odd token
      const float2 scale = kGrouped ? float2{two[0], two[1]} : *reinterpret_cast<const float2*>(two);
      sums[i] = int(integers[i]) * scale.x, sums[i + 1] = int(integers[i + 1]) * scale.y;
    }
    auto pick = [&](int step, unsigned of_turn) {
      shared.pipeline.consumer_wait(of_turn);
      weights.pick(p, job, step, list.steps,
                   shared.weights[shared.pipeline.slot(of_turn)].slabs[0] + 16 * warp * kWindow);
    };
    if (list.by_windows) pick(0, turn);
    CUTE_NO_UNROLL for (int step = 0; step < list.steps; ++step) {
      OutlierOperand operand;
      weights.widen(operand);
      CUTE_UNROLL for (int term = 0; term < kTerms; ++term, ++turn) {
        shared.pipeline.consumer_wait(turn);
        // One consumer gets its weights ready while the other's product runs.
        pin(operand);
        ping_pong.await(PingPongOn::kMma);
        issue_accumulate<OutlierMma>(sums, operand, shared.tokens[shared.pipeline.slot(turn)].summed_over_columns());
        ping_pong.pass(PingPongOn::kMma);
        if (term == kTerms - 1 && step + 1 < list.steps) {
          if (list.by_windows) pick(step + 1, turn + 1);
          else weights.fetch(p, job, feature, step + 1);
        }
        cute::warpgroup_wait<0>();
        pin(sums);
        pin(operand);
        shared.pipeline.consumer_release(turn);
      }
    }
    CUTE_UNROLL for (int i = 0; i < kTokens / 2; ++i) sums[i] = affine[half_of(i)](sums[i]);
    store(sums, feature, job.tokens);
  }

 private:
  INLINE void issue_inliers(uint32_t (&integers)[kTokens / 2], bool accumulate) {
    const int slot = shared.pipeline.slot(turn);
    shared.pipeline.consumer_wait(turn++);
    issue_product<InlierMma, kStepWidth / 2>(integers, shared.weights[slot].summed_over_columns(warp / 4 * 64),
                                             shared.tokens[slot].summed_over_columns(), accumulate);
  }

  // Returns with this step still running.
  INLINE void add_inliers(uint32_t (&integers)[kTokens / 2]) {
    issue_inliers(integers, true);
    cute::warpgroup_wait<1>();
    shared.pipeline.consumer_release(turn - 2);
  }

  INLINE void store(const Fragment<kTokens>& values, int first_feature, const TokenTile& tokens) const {
    const Layer& layer = p.layer;
    if constexpr (kElementBytes == 2) {
      if (layer.features % 8 == 0) return store_transposed(values, first_feature, tokens);
    }
    CUTE_UNROLL for (int i = 0; i < kTokens / 2; ++i) {
      const int token = tokens.first + fragment_column(i), feature = first_feature + fragment_row(half_of(i));
      if (token < tokens.end && feature < layer.features) layer.store(token, feature, values[i]);
    }
  }

  // Each thread ends up with eight neighbouring features of one token.
  INLINE void store_transposed(const Fragment<kTokens>& values, int first_feature, const TokenTile& tokens) const {
    const int feature = first_feature + lane() % 2 * 8;
    CUTE_UNROLL for (int i = 0; i < kTokens / 2; i += 8) {
      uint32_t words[4];
      CUTE_UNROLL for (int w = 0; w < 4; ++w) words[w] =
          transposed(Outlier::pack(values[i + 2 * w], values[i + 2 * w + 1]));
      transpose_in_quad(words);
      const int token = tokens.first + 2 * i + lane() % 4 / 2 * 8 + lane() / 4;
      if (token < tokens.end && feature < p.layer.features)
        *reinterpret_cast<uint4*>(p.layer.output(token, feature)) = {words[0], words[1], words[2], words[3]};
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void attnlayers_int8_tiled(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    p.weight.prefetch(), p.levels.prefetch(), p.outliers.prefetch();
    shared.pipeline.init(2, 4 * CONSUMERS);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  // The producer's warpgroup hands its registers to the consumers. A lone consumer has all it can address already.
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    if constexpr (CONSUMERS > 1) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0) load(p, shared);
  } else {
    if constexpr (CONSUMERS > 1) cutlass::arch::warpgroup_reg_alloc<232>();
    Consumer consumer{p, shared, warp - 4};
    for_each_job(p, [&](const Job& job) { consumer.run(job); });
  }
}
