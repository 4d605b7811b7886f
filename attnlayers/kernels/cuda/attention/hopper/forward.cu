// Attention forward for sm_90a: Q·Kᵀ, softmax and P·V in one launch. Each consumer takes 64 query rows.
#include "../forward_rows.cuh"
#include "work_queue.cuh"
#include "../../common/ping_pong.cuh"
#include "../../common/tma_tile.cuh"
#include "../../common/wgmma.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K;
constexpr bool kOverlaps = OVERLAPS;

using ScoreMma = WGMMA(TILE_K, ELEMENT, SS)<gmma::Major::K, gmma::Major::K>;
using OutputMma = WGMMA(VALUE_DIM, ELEMENT, RS)<gmma::Major::K, gmma::Major::MN>;
using SumMma = WGMMA(8, ELEMENT, RS)<gmma::Major::K, gmma::Major::K>;
using Rows = ForwardRows<kTileQ, kTileK>;
using Work = WorkTile<kTileK>;

struct Params {
  TensorMap query, key, value;
  ForwardCall call;
};

struct Shared {
  Tile<kTileQ, HEAD_DIM, HEAD_SLAB> queries[OWNED_STAGES];
  Tile<kTileK, HEAD_DIM, HEAD_SLAB> keys[STAGES];
  Tile<kTileK, VALUE_DIM, VALUE_SLAB> values[STAGES];
  alignas(16) uint32_t ones[kSumsRounded ? 32 : 1];
  WorkQueue<kTileQ, kTileK> queue;
  Pipeline<OWNED_STAGES> query_pipeline;
  Pipeline<STAGES> key_pipeline, value_pipeline;
  Barrier padded_values_landed;

  INLINE void init() {
    if constexpr (kSumsRounded) {
      for (uint32_t& pair : ones) pair = Element::pack(1, 1);
      cutlass::arch::fence_view_async_shared();
    }
    queue.init();
    query_pipeline.init(1, kConsumerWarps);
    key_pipeline.init(1, kConsumerWarps);
    value_pipeline.init(1, kConsumerWarps);
    padded_values_landed.init(1);
  }
};

// Where the lane's piece of a tile of keys lies. Looking that up overlaps the wait for a free stage.
INLINE Slot own_piece(const Params& p, const Work& work, int key) {
  return kPaged ? p.call.pages.locate(work.batch, key + lane() % (kTileK / kPagePiece) * kPagePiece) : Slot{};
}

// Their padding needs no cleaning: it only reaches scores that are then hidden.
INLINE void load_queries_and_keys(const Params& p, Shared& shared) {
  unsigned query_turn = 0, turn = 0;
  shared.queue.start(p.call.scheduler, p.call.visibility, [&](const Work& work) {
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int key = work.column_at(step);
      const Slot piece = own_piece(p, work, key);
      shared.key_pipeline.producer_acquire(turn);
      auto& keys = shared.keys[shared.key_pipeline.slot(turn)];
      Barrier& filled = shared.key_pipeline.full_barrier(turn);
      if constexpr (kPaged) keys.load_pieces<kPagePiece>(p.key, filled, piece.page, work.key_head, piece.row);
      else keys.load(p.key, filled, work.batch, work.key_head, key);
      if (step > 0) continue;
      // After the first keys, whose slot comes free sooner.
      shared.query_pipeline.producer_acquire(query_turn);
      shared.queries[shared.query_pipeline.slot(query_turn)].load(
          p.query, shared.query_pipeline.full_barrier(query_turn), work.batch, work.head, work.row);
      ++query_turn;
    }
  });
}

INLINE void load_values(const Params& p, Shared& shared) {
  ZeroingLoader loader{shared.padded_values_landed};
  unsigned turn = 0;
  shared.queue.follow([&](const Work& work) {
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int key = work.column_at(step);
      const Slot piece = own_piece(p, work, key);
      const Range real = work.real.columns;
      shared.value_pipeline.producer_acquire(turn);
      auto& values = shared.values[shared.value_pipeline.slot(turn)];
      Barrier& filled = shared.value_pipeline.full_barrier(turn);
      if constexpr (kPaged) {
        loader.load(values, filled, !real.covers(key, kTileK), real.relative_to(key), [&](Barrier& landed) {
          values.load_pieces<kPagePiece>(p.value, landed, piece.page, work.key_head, piece.row);
        });
      } else {
        loader.load(values, p.value, filled, work.batch, work.key_head, key, real,
                    p.call.visibility.intervals.column_count);
      }
    }
  });
}

struct Consumer {
  const ForwardCall& call;
  Shared& shared;
  const PingPong ping_pong;
  unsigned query_turn = 0, turn = 0;

  INLINE void run() {
    const int warp_row = (threadIdx.x / 32 - 4) * 16;
    shared.queue.follow([&](const Work&, const auto& info) { return info.template row_mask<kTileK>(warp_row); },
                        [&](const Work& work, const RowMask<kTileK>& row_mask) {
                          Rows rows(call, work, row_mask, warp_row);
                          Output output = {};
                          if (work.steps > 0) {
                            shared.query_pipeline.consumer_wait(query_turn);
                            if constexpr (kOverlaps) attend_overlapped(work, row_mask, rows, output);
                            else attend_in_order(work, row_mask, rows, output);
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
  INLINE void attend_in_order(const Work& work, const RowMask<kTileK>& row_mask, Rows& rows, Output& output) {
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      Scores scores;
      Weights weights;
      const int key = work.column_at(step);
      shared.key_pipeline.consumer_wait(turn);
      issue_scores(scores);
      shared.value_pipeline.consumer_wait(turn);
      cute::warpgroup_wait<0>();
      update_max(scores, rows, row_mask, key, step == 0, step == work.steps - 1, work.reads_mask(step));
      rows.softmax.rescale(output);
      exponentiate(scores, rows, key);
      pack_operand(scores, weights);
      issue_output(rows, output, weights, turn);
      await_output(rows, output, weights, turn);
      rows.softmax.fold_rounded_sum();
    }
  }

  // The softmax of one tile runs under the P·V product of the tile before it.
  INLINE void attend_overlapped(const Work& work, const RowMask<kTileK>& row_mask, Rows& rows, Output& output) {
    Scores scores;
    Weights weights;
    const int first_key = work.column_at(0);
    shared.key_pipeline.consumer_wait(turn);
    issue_scores(scores);
    cute::warpgroup_wait<0>();
    update_max(scores, rows, row_mask, first_key, true, work.steps == 1, work.reads_mask(0));
    exponentiate(scores, rows, first_key);
    pack_operand(scores, weights);
    ++turn;
    CUTE_NO_UNROLL for (int step = 1; step < work.steps; ++step, ++turn) {
      const int key = work.column_at(step);
      shared.key_pipeline.consumer_wait(turn);
      ping_pong.await(PingPongOn::kMma);
      issue_scores(scores);
      shared.value_pipeline.consumer_wait(turn - 1);
      issue_output(rows, output, weights, turn - 1);
      ping_pong.pass(PingPongOn::kMma);
      cute::warpgroup_wait<1>();
      update_max(scores, rows, row_mask, key, false, step == work.steps - 1, work.reads_mask(step));
      if constexpr (kPingPongOn == PingPongOn::kExp) {
        // P·V is short here. Once it is over, the weights can be packed between the exponentials.
        await_output(rows, output, weights, turn - 1);
        rows.softmax.rescale(output);
        exponentiate(scores, rows, key);
        pack_operand(scores, weights);
      } else {
        exponentiate(scores, rows, key);
        // This wait returns at once. It stops ptxas from sinking the exponentials below the wait for P·V, which with
        // three consumers costs less than the wait itself.
        pin(scores);
        if constexpr (kConsumers != 3) shared.value_pipeline.consumer_wait(turn - 1);
        await_output(rows, output, weights, turn - 1);
        pack_operand(scores, weights);
        rows.softmax.rescale(output);
      }
    }
    shared.value_pipeline.consumer_wait(turn - 1);
    issue_output(rows, output, weights, turn - 1);
    await_output(rows, output, weights, turn - 1);
  }

  INLINE void issue_scores(Scores& scores) {
    const auto& queries = shared.queries[shared.query_pipeline.slot(query_turn)];
    issue_product<ScoreMma, HEAD_DIM>(scores, queries.summed_over_columns(64 * ping_pong.group),
                                      shared.keys[shared.key_pipeline.slot(turn)].summed_over_columns());
  }

  INLINE void update_max(Scores& scores, Rows& rows, const RowMask<kTileK>& row_mask, int key, bool is_first,
                         bool is_last, bool reads_mask) {
    pin(scores);
    shared.key_pipeline.consumer_release(turn);
    if (is_last) shared.query_pipeline.consumer_release(query_turn);
    rows.apply_planes(scores, shared.queue.await_planes(turn), row_mask, key, is_first, reads_mask);
    shared.queue.release_planes(turn);
    if constexpr (!kOverlaps) pin(scores);  // else ptxas spills one of them
    rows.update_max(scores, row_mask, key);
  }

  INLINE void exponentiate(Scores& scores, Rows& rows, int key) {
    // Of four consumers one is always waiting, and an early hand-over keeps the unit busy while it starts.
    constexpr int kTurnLength = kConsumers == 4 ? kTileK / 2 * 5 / 8 : kTileK / 2;
    ping_pong.await(PingPongOn::kExp);
    rows.exponentiate(scores, key, [&](int done) {
      if (done == kTurnLength) ping_pong.pass(PingPongOn::kExp, rows.softmax.row_sum[0] + rows.softmax.row_sum[1]);
    });
  }

  INLINE void issue_output(Rows& rows, Output& output, Weights& weights, unsigned of_turn) {
    const auto values = shared.values[shared.value_pipeline.slot(of_turn)].summed_over_rows();
    if constexpr (kSumsRounded) {
      // With no strides in its descriptor, one core matrix stands for the whole operand.
      const uint64_t ones = cute::cast_smem_ptr_to_uint(shared.ones) / 16;
      pin(rows.softmax.rounded_sum);
      issue_accumulate<OutputMma>(output, weights, values, [&] {
        accumulate<SumMma>(rows.softmax.rounded_sum, weights, [ones](int) { return ones; });
      });
      pin(rows.softmax.rounded_sum);
    } else {
      issue_accumulate<OutputMma>(output, weights, values);
    }
  }

  INLINE void await_output(Rows& rows, Output& output, Weights& weights, unsigned of_turn) {
    cute::warpgroup_wait<0>();
    pin(output);
    pin(weights);
    if constexpr (kSumsRounded) pin(rows.softmax.rounded_sum);
    shared.value_pipeline.consumer_release(of_turn);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attnlayers_hopper_forward(
    const __grid_constant__ Params p) {
  const Intervals& intervals = p.call.visibility.intervals;
  if (threadIdx.x == 32) p.key.prefetch(), p.query.prefetch(), p.value.prefetch();
  run_roles<Shared>([&](Shared& shared) { load_queries_and_keys(p, shared); },
                    [&](Shared& shared) { load_values(p, shared); },
                    [&](Shared& shared) { shared.queue.assist(p.call, intervals.row_count, intervals.column_count); },
                    [&](Shared& shared, int group) { Consumer{p.call, shared, PingPong(group)}.run(); });
}
