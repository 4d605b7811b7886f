// Attention backward for sm_90a. A work tile owns a tile of keys, streams the queries that see it, keeps dK and dV in
// registers, and adds its share of dQ to the workspace.
//
// With 128 keys, each of the two consumers takes 64 of them. Wider heads leave registers for only 64 keys: then each
// consumer takes half of the queries for the scores, and half of the columns of dK and dV. In between, a crowded
// consumer keeps its 64 keys by never holding both the scores and the d weights.
#include "../backward_rows.cuh"
#include "work_queue.cuh"
#include "../../common/ping_pong.cuh"
#include "../../common/tma_tile.cuh"
#include "../../common/wgmma.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K;
constexpr bool kSharesKeys = kTileK == 64;
constexpr bool kAddsQuery = ADDS_QUERY;
constexpr bool kIsCrowded = !kSharesKeys && HEAD_DIM + VALUE_DIM > 256;
constexpr bool kReadsPosted = kSharesKeys || kIsCrowded, kPostsScores = kReadsPosted || kAddsQuery;
// Of the products that one consumer computes.
constexpr int kScoreColumns = SCORE_COLUMNS, kKeyColumns = KEY_COLUMNS, kValueColumns = VALUE_COLUMNS,
              kQueryColumns = QUERY_COLUMNS;

using ScoreMma = WGMMA(SCORE_COLUMNS, ELEMENT, SS)<gmma::Major::K, gmma::Major::K>;
using KeyMma = WGMMA(KEY_COLUMNS, ELEMENT, RS)<gmma::Major::K, gmma::Major::MN>;
using SharedKeyMma = WGMMA(KEY_COLUMNS, ELEMENT, SS)<gmma::Major::K, gmma::Major::MN>;
using ValueMma = WGMMA(VALUE_COLUMNS, ELEMENT, RS)<gmma::Major::K, gmma::Major::MN>;
using SharedValueMma = WGMMA(VALUE_COLUMNS, ELEMENT, SS)<gmma::Major::K, gmma::Major::MN>;
using QueryMma = WGMMA(QUERY_COLUMNS, ELEMENT, SS)<gmma::Major::MN, gmma::Major::MN>;
using Rows = BackwardRows<kTileQ, kTileK, kScoreColumns>;
using Work = WorkTile<kTileQ>;

struct Params {
  TensorMap query, key, value, grad_out;
  BackwardCall call;
};

struct Shared {
  Tile<kTileK, HEAD_DIM, KEY_SLAB> keys[OWNED_STAGES];
  Tile<kTileK, VALUE_DIM, VALUE_SLAB> values[OWNED_STAGES];
  Tile<kTileQ, HEAD_DIM, QUERY_SLAB> queries[STAGES];
  Tile<kTileQ, VALUE_DIM, GRAD_OUT_SLAB> grad_outs[STAGES];
  // Two slots of transposed d scores, and after them, if the consumers share keys, two of weights.
  Tile<kTileK, kTileQ, 64> posted[kSharesKeys ? 4 : 2];
  Rows::Statistics statistics[STAGES];
  Rows::TermScratch term_scratch;
  WorkQueue<kTileQ, kTileK> queue;
  Pipeline<OWNED_STAGES> key_pipeline;
  Pipeline<STAGES> query_pipeline;
  Pipeline<2> posted_pipeline;
  Barrier padded_keys_landed, padded_queries_landed;

  INLINE void init() {
    queue.init();
    key_pipeline.init(2, kConsumerWarps);
    query_pipeline.init(3, 32 * kConsumerWarps);
    posted_pipeline.init(kConsumerWarps, kConsumerWarps);
    padded_keys_landed.init(1);
    padded_queries_landed.init(1);
  }
};

INLINE void load_queries(const Params& p, Shared& shared) {
  ZeroingLoader loader{shared.padded_queries_landed};
  unsigned turn = 0;
  shared.queue.start(p.call.scheduler, p.call.visibility, [&](const Work& work) {
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int query = work.column_at(step), slot = shared.query_pipeline.slot(turn);
      Barrier& filled = shared.query_pipeline.full_barrier(turn);
      shared.query_pipeline.producer_acquire(turn);
      if (cute::elect_one_sync()) {
        filled.arrive_and_expect_tx(sizeof(Rows::Statistics));
        cute::SM90_BULK_COPY_G2S::copy(p.call.statistics(work.corner(query)), reinterpret_cast<uint64_t*>(&filled),
                                       shared.statistics[slot], sizeof(Rows::Statistics));
      }
      loader.load(shared.queries[slot], p.query, filled, work.batch, work.head, query, work.real.columns,
                  p.call.q_len());
      loader.load(shared.grad_outs[slot], p.grad_out, filled, work.batch, work.head, query, work.real.columns,
                  p.call.q_len());
    }
  });
}

INLINE void load_keys(const Params& p, Shared& shared) {
  ZeroingLoader loader{shared.padded_keys_landed};
  unsigned turn = 0;
  shared.queue.follow([&](const Work& work) {
    const int slot = shared.key_pipeline.slot(turn);
    Barrier& filled = shared.key_pipeline.full_barrier(turn);
    shared.key_pipeline.producer_acquire(turn++);
    loader.load(shared.keys[slot], p.key, filled, work.batch, work.key_head, work.row, work.real.rows, p.call.k_len());
    loader.load(shared.values[slot], p.value, filled, work.batch, work.key_head, work.row, work.real.rows,
                p.call.k_len());
  });
}

struct Consumer {
  const BackwardCall& call;
  Shared& shared;
  const PingPong ping_pong;
  const int warp_row = uniform(threadIdx.x / 32 % 4 * 16);
  unsigned key_turn = 0, turn = 0;

  INLINE void run() {
    Fragment<kKeyColumns> grad_key = {};
    Fragment<kValueColumns> grad_value = {};
    Rows::prepare(shared.term_scratch);
    shared.queue.follow([&](const Work& work,
                            const auto& info) { return Rows(call, work, info, first_key() + warp_row, first_query()); },
                        [&](const Work& work, Rows& rows) {
                          if (work.steps > 0) differentiate(work, rows, grad_key, grad_value);
                          rows.store(grad_key, grad_value, column_part());
                        });
  }

 private:
  INLINE int first_key() const { return kSharesKeys ? 0 : 64 * ping_pong.group; }
  INLINE int first_query() const { return kSharesKeys ? kScoreColumns * ping_pong.group : 0; }
  INLINE int column_part() const { return kSharesKeys ? ping_pong.group : 0; }

  // dQ needs both consumers' d scores. It is computed one step late, so that neither waits for the other.
  INLINE void differentiate(const Work& work, Rows& rows, Fragment<kKeyColumns>& grad_key,
                            Fragment<kValueColumns>& grad_value) {
    const auto& keys = shared.keys[shared.key_pipeline.slot(key_turn)];
    const auto& values = shared.values[shared.key_pipeline.slot(key_turn)];
    const int query_row = kTileQ == 128 ? 64 * ping_pong.group : 0,
              query_column = kTileQ == 128 ? 0 : kQueryColumns * ping_pong.group;
    int previous_query = 0;

    auto issue_previous_query = [&](Fragment<kQueryColumns>& grad_query) {
      shared.posted_pipeline.consumer_wait(turn - 1);
      issue_product<QueryMma, kTileK>(grad_query, shared.posted[(turn - 1) % 2].summed_over_rows(query_row),
                                      keys.summed_over_rows(query_column));
    };
    auto add_previous_query = [&](Fragment<kQueryColumns>& grad_query) {
      pin(grad_query);
      shared.posted_pipeline.consumer_release(turn - 1);
      call.workspace.add_to_query(grad_query, rows.batch_head(), previous_query + query_row + warp_row, query_column);
    };

    shared.key_pipeline.consumer_wait(key_turn);
    CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
      const int query = work.column_at(step), slot = shared.query_pipeline.slot(turn);
      const auto& queries = shared.queries[slot];
      const auto& grad_outs = shared.grad_outs[slot];
      Fragment<kScoreColumns> scores, grad_weights;
      Operand<kScoreColumns> weights, grad_scores;
      auto issue_grad_weights = [&] {
        issue_product<ScoreMma, VALUE_DIM>(grad_weights, values.summed_over_columns(first_key()),
                                           grad_outs.summed_over_columns(first_query()));
      };

      shared.query_pipeline.consumer_wait(turn);
      issue_product<ScoreMma, HEAD_DIM>(scores, keys.summed_over_columns(first_key()),
                                        queries.summed_over_columns(first_query()));
      if constexpr (!kIsCrowded) issue_grad_weights();
      if (step > 0) ping_pong.pass(PingPongOn::kMma);
      cute::warpgroup_wait<0>();
      pin(scores);
      if constexpr (!kIsCrowded) pin(grad_weights);
      const auto& planes = shared.queue.await_planes(turn);
      if constexpr (kLearnsVectors) await_consumers();  // who may still read the scratch
      rows.differentiate({query, work.reads_mask(step), shared.statistics[slot], planes, shared.term_scratch, scores,
                          kIsCrowded ? scores : grad_weights},
                         rows.needs_care(query, work.reads_mask(step), shared.statistics[slot]), weights, grad_scores);
      if constexpr (kIsCrowded) {  // those d scores were never used, and so not computed
        issue_grad_weights();
        issue_accumulate<ValueMma>(grad_value, weights, grad_outs.summed_over_rows());
        cute::warpgroup_wait<0>();
        pin(grad_weights), pin(grad_value), pin(weights);
        rows.grad_scores_from(weights, grad_weights, shared.statistics[slot], grad_scores);
      }
      if constexpr (!kLearnsVectors) shared.queue.release_planes(turn);
      if constexpr (kPostsScores) post(weights, grad_scores);

      auto issue_keys = [&] {
        const auto from_grad_outs = grad_outs.summed_over_rows(kValueColumns * column_part());
        const auto from_queries = queries.summed_over_rows(kKeyColumns * column_part());
        if constexpr (kSharesKeys) {
          shared.posted_pipeline.consumer_wait(turn);
          issue_product<SharedValueMma, kTileQ>(grad_value, posted_weights().summed_over_columns(), from_grad_outs,
                                                true);
        }
        if constexpr (kReadsPosted) {
          issue_product<SharedKeyMma, kTileQ>(grad_key, shared.posted[turn % 2].summed_over_columns(first_key()),
                                              from_queries, true);
        } else {
          issue_accumulate<ValueMma>(grad_value, weights, from_grad_outs);
          issue_accumulate<KeyMma>(grad_key, grad_scores, from_queries);
        }
      };
      auto await_keys = [&] {
        cute::warpgroup_wait<0>();
        pin(grad_key);
        pin(grad_value);
        if constexpr (!kReadsPosted) pin(weights), pin(grad_scores);
      };
      // Either barrier shows that the consumer's four warps have posted.
      if constexpr (kIsCrowded && kPingPongOn == PingPongOn::kNone)
        cutlass::arch::NamedBarrier::sync(128, ping_pong.group);
      ping_pong.await(PingPongOn::kMma);
      if (kAddsQuery && step > 0) {
        Fragment<kQueryColumns> grad_query;
        issue_previous_query(grad_query);
        issue_keys();
        cute::warpgroup_wait<kIsCrowded ? 1 : 2>();
        add_previous_query(grad_query);
        await_keys();
      } else {
        issue_keys();
        await_keys();
      }
      shared.query_pipeline.consumer_release_thread(turn);
      if constexpr (kReadsPosted && !kAddsQuery) shared.posted_pipeline.consumer_release(turn);
      if constexpr (kLearnsVectors) {
        await_consumers();
        rows.add_vector_gradients(step, planes, shared.term_scratch);
        shared.queue.release_planes(turn);
      }
      previous_query = query;
    }
    ping_pong.pass(PingPongOn::kMma);
    if constexpr (kAddsQuery) {
      Fragment<kQueryColumns> grad_query;
      issue_previous_query(grad_query);
      cute::warpgroup_wait<0>();
      add_previous_query(grad_query);
    }
    shared.key_pipeline.consumer_release(key_turn++);
  }

  static INLINE void await_consumers() { cutlass::arch::NamedBarrier::sync(32 * kConsumerWarps, kConsumers); }

  INLINE Tile<kTileK, kTileQ, 64>& posted_weights() const { return shared.posted[(kSharesKeys ? 2 : 0) + turn % 2]; }

  INLINE void post(const Operand<kScoreColumns>& weights, const Operand<kScoreColumns>& grad_scores) {
    shared.posted_pipeline.producer_acquire(turn);
    shared.posted[turn % 2].store(grad_scores, first_key() + warp_row, first_query());
    if constexpr (kSharesKeys) posted_weights().store(weights, warp_row, first_query());
    cutlass::arch::fence_view_async_shared();
    shared.posted_pipeline.producer_commit(turn);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void attnlayers_hopper_backward(const __grid_constant__ Params p) {
  run_roles<Shared>([&](Shared& shared) { load_queries(p, shared); }, [&](Shared& shared) { load_keys(p, shared); },
                    [&](Shared& shared) { shared.queue.assist(p.call, p.call.q_len(), p.call.k_len()); },
                    [&](Shared& shared, int group) { Consumer{p.call, shared, PingPong(group)}.run(); });
}
