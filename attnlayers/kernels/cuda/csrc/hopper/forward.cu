// Attention forward for sm_90a: Q·Kᵀ, softmax and P·V in one launch. Each consumer takes 64 query rows.
#include "../forward_rows.cuh"
#include "pipeline.cuh"
#include "rota.cuh"
#include "tile.cuh"
#include "wgmma.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K;
constexpr bool kOverlaps = OVERLAPS;

using ScoreMma = WGMMA(TILE_K, ELEMENT, SS)<gmma::Major::K, gmma::Major::K>;
using OutputMma = WGMMA(VALUE_DIM, ELEMENT, RS)<gmma::Major::K, gmma::Major::MN>;
using Rows = ForwardRows<kTileQ, kTileK>;
using TileJob = Job<kTileK>;

struct Params {
  TensorMap query, key, value;
  ForwardCall call;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

struct Shared {
  Tile<kTileQ, HEAD_DIM, HEAD_SLAB> queries[OWNED_STAGES];
  Tile<kTileK, HEAD_DIM, HEAD_SLAB> keys[STAGES];
  Tile<kTileK, VALUE_DIM, VALUE_SLAB> values[STAGES];
  Pipeline<kTileQ, kTileK> pipeline;
  Ring<OWNED_STAGES> query_ring;
  Ring<STAGES> key_ring, value_ring;
  Barrier padded_values_landed;

  INLINE void init() {
    pipeline.init();
    query_ring.init(1, kConsumerWarps);
    key_ring.init(1, kConsumerWarps);
    value_ring.init(1, kConsumerWarps);
    padded_values_landed.init(1);
  }
};

// Their padding needs no cleaning: it only reaches scores that are then hidden.
INLINE void load_queries_and_keys(const Params& p, Shared& shared) {
  unsigned query_turn = 0, turn = 0;
  shared.pipeline.lead(p.call.schedule, p.call.visibility, [&](const TileJob& job) {
    CUTE_NO_UNROLL for (int step = 0; step < job.steps; ++step, ++turn) {
      const int key = job.column_at(step);
      shared.key_ring.wait_until_free(turn);
      shared.keys[shared.key_ring.slot(turn)].load(p.key, shared.key_ring.filled(turn), job.batch, job.key_head, key);
      if (step > 0) continue;
      // After the first keys, whose slot comes free sooner.
      shared.query_ring.wait_until_free(query_turn);
      shared.queries[shared.query_ring.slot(query_turn)].load(p.query, shared.query_ring.filled(query_turn), job.batch,
                                                              job.head, job.row);
      ++query_turn;
    }
  });
}

INLINE void load_values(const Params& p, Shared& shared) {
  CleanLoader loader{shared.padded_values_landed};
  unsigned turn = 0;
  shared.pipeline.follow([&](const TileJob& job) {
    CUTE_NO_UNROLL for (int step = 0; step < job.steps; ++step, ++turn) {
      const int key = job.column_at(step);
      shared.value_ring.wait_until_free(turn);
      loader.load(shared.values[shared.value_ring.slot(turn)], p.value, shared.value_ring.filled(turn), job.batch,
                  job.key_head, key, job.real.columns, p.call.visibility.intervals.column_count);
    }
  });
}

struct Consumer {
  const ForwardCall& call;
  Shared& shared;
  const Rota rota;
  unsigned query_turn = 0, turn = 0;

  INLINE void run() {
    const int warp_row = (threadIdx.x / 32 - 4) * 16;
    shared.pipeline.follow([&](const TileJob&, const auto& card) { return card.template sight<kTileK>(warp_row); },
                           [&](const TileJob& job, const Sight<kTileK>& sight) {
                             Rows rows(call, job, sight, warp_row);
                             Output output = {};
                             if (job.steps > 0) {
                               shared.query_ring.wait_until_filled(query_turn);
                               if constexpr (kOverlaps) attend_overlapped(job, sight, rows, output);
                               else attend_in_order(job, sight, rows, output);
                               ++query_turn;
                             }
                             rows.store(output);
                           });
  }

 private:
  using Scores = Fragment<kTileK>;
  using Weights = Operand<kTileK>;
  using Output = Fragment<VALUE_DIM>;

  // The weights take the scores' registers, and the other consumers fill the waits.
  INLINE void attend_in_order(const TileJob& job, const Sight<kTileK>& sight, Rows& rows, Output& output) {
    CUTE_NO_UNROLL for (int step = 0; step < job.steps; ++step, ++turn) {
      Scores scores;
      Weights weights;
      const int key = job.column_at(step);
      shared.key_ring.wait_until_filled(turn);
      issue_scores(scores);
      shared.value_ring.wait_until_filled(turn);
      cute::warpgroup_wait<0>();
      track(scores, rows, sight, key, step == job.steps - 1);
      rows.softmax.rescale(output);
      weigh(scores, rows, key);
      pack_operand(scores, weights);
      issue_output(output, weights, turn);
      rows.softmax.add_rounded(weights);
      await_output(output, weights, turn);
    }
  }

  // The softmax of one tile runs under the P·V product of the tile before it.
  INLINE void attend_overlapped(const TileJob& job, const Sight<kTileK>& sight, Rows& rows, Output& output) {
    Scores scores;
    Weights weights;
    const int first_key = job.column_at(0);
    shared.key_ring.wait_until_filled(turn);
    issue_scores(scores);
    cute::warpgroup_wait<0>();
    track(scores, rows, sight, first_key, job.steps == 1);
    weigh(scores, rows, first_key);
    pack_operand(scores, weights);
    ++turn;
    CUTE_NO_UNROLL for (int step = 1; step < job.steps; ++step, ++turn) {
      const int key = job.column_at(step);
      shared.key_ring.wait_until_filled(turn);
      rota.await(Turns::kProducts);
      issue_scores(scores);
      shared.value_ring.wait_until_filled(turn - 1);
      issue_output(output, weights, turn - 1);
      rota.pass(Turns::kProducts);
      rows.softmax.add_rounded(weights);
      cute::warpgroup_wait<1>();
      track(scores, rows, sight, key, step == job.steps - 1);
      if constexpr (kTurns == Turns::kExponentials) {
        // P·V is short here. Once it is over, the weights can be packed between the exponentials.
        await_output(output, weights, turn - 1);
        rows.softmax.rescale(output);
        weigh(scores, rows, key);
        pack_operand(scores, weights);
      } else {
        weigh(scores, rows, key);
        // This wait returns at once. It stops ptxas from sinking the exponentials below the wait for P·V.
        pin(scores);
        shared.value_ring.wait_until_filled(turn - 1);
        await_output(output, weights, turn - 1);
        pack_operand(scores, weights);
        rows.softmax.rescale(output);
      }
    }
    shared.value_ring.wait_until_filled(turn - 1);
    issue_output(output, weights, turn - 1);
    rows.softmax.add_rounded(weights);
    await_output(output, weights, turn - 1);
  }

  INLINE void issue_scores(Scores& scores) {
    const auto& queries = shared.queries[shared.query_ring.slot(query_turn)];
    issue_product<ScoreMma, HEAD_DIM>(scores, queries.summed_over_columns(64 * rota.group),
                                      shared.keys[shared.key_ring.slot(turn)].summed_over_columns());
  }

  INLINE void track(Scores& scores, Rows& rows, const Sight<kTileK>& sight, int key, bool is_last) {
    pin(scores);
    shared.key_ring.release(turn);
    if (is_last) shared.query_ring.release(query_turn);
    shared.pipeline.with_planes(turn, [&](const auto& planes) { rows.apply_planes(scores, planes, sight, key); });
    rows.track(scores, sight, key);
  }

  INLINE void weigh(Scores& scores, Rows& rows, int key) {
    // Of four consumers one is always waiting, and an early hand-over keeps the unit busy while it starts.
    constexpr int kTurnLength = kConsumers == 4 ? kTileK / 2 * 5 / 8 : kTileK / 2;
    rota.await(Turns::kExponentials);
    rows.weigh(scores, key, [&](int done) {
      if (done == kTurnLength) rota.pass(Turns::kExponentials, rows.softmax.sum[0] + rows.softmax.sum[1]);
    });
  }

  INLINE void issue_output(Output& output, Weights& weights, unsigned of_turn) {
    issue_accumulate<OutputMma>(output, weights, shared.values[shared.value_ring.slot(of_turn)].summed_over_rows());
  }

  INLINE void await_output(Output& output, Weights& weights, unsigned of_turn) {
    cute::warpgroup_wait<0>();
    pin(output);
    pin(weights);
    shared.value_ring.release(of_turn);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void attnlayers_hopper_forward(const __grid_constant__ Params p) {
  const Intervals& intervals = p.call.visibility.intervals;
  if (threadIdx.x == 32) p.key.prefetch(), p.query.prefetch(), p.value.prefetch();
  run_roles<Shared>(
      [&](Shared& shared) { load_queries_and_keys(p, shared); }, [&](Shared& shared) { load_values(p, shared); },
      [&](Shared& shared) { shared.pipeline.load_planes(p.call.scoring, intervals.row_count, intervals.column_count); },
      [&](Shared& shared, int group) { Consumer{p.call, shared, Rota(group)}.run(); });
}
