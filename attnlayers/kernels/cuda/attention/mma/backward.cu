// Attention backward on mma.sync, for sm_80 and later. A block does one work tile.
//
// Owning keys, it streams queries, keeps dK and dV in registers and may add its share of dQ to the workspace.
// Owning queries, it streams keys and keeps dQ, which needs no atomic addition. The products are the same, mirrored.
#include "../backward_rows.cuh"
#include "../mma_sync.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K, kStages = STAGES;
constexpr bool kAddsQuery = ADDS_QUERY;
constexpr int kOwned = kOwnsKeys ? kTileK : kTileQ, kStreamed = kOwnsKeys ? kTileQ : kTileK, kWarps = THREADS / 32;
// A warp keeps kFragments * 16 owned rows. If they do not fit its registers, two or four partners each keep a part of
// the columns, compute a part of the scores, and swap those through shared memory.
constexpr int kFragments = FRAGMENTS, kRowWarps = kOwned / 16 / kFragments, kPartners = kWarps / kRowWarps;
constexpr bool kPaired = kPartners > 1, kPostsScores = kPaired || kAddsQuery;
constexpr int kKeptColumns = HEAD_DIM / kPartners, kValueColumns = VALUE_DIM / kPartners;
constexpr int kScoreColumns = kStreamed > 16 * kPartners ? kStreamed / kPartners : 16;
using Rows = BackwardRows<kTileQ, kTileK, kScoreColumns>;
using Work = WorkTile<kStreamed>;

struct Params {
  View query, key, value, grad_out;
  BackwardCall call;
};

// Keys and values, or queries and the output's gradient.
template <int kRows, bool kAreKeys>
struct TilePair {
  HeadTile<kRows, HEAD_DIM, kFragments == 2> scoring;
  HeadTile<kRows, VALUE_DIM, kFragments == 2> weighted;

  INLINE void load(const Params& p, const Work& work, int row, Range real) {
    const int head = kAreKeys ? work.key_head : work.head;
    scoring.load(kAreKeys ? p.key : p.query, work.batch, head, row, real, p.call.head_dim);
    weighted.load(kAreKeys ? p.value : p.grad_out, work.batch, head, row, real, p.call.value_dim);
  }
};

struct Shared {
  TilePair<kOwned, kOwnsKeys> owned;
  TilePair<kStreamed, !kOwnsKeys> streamed[kStages];
  PaddedTile<kPostsScores ? kOwned : 1, kStreamed> grad_scores;
  PaddedTile<kPaired ? kOwned : 1, kStreamed> weights;
  Rows::Statistics statistics[kStages];
  Rows::Planes planes[kStages];
  Rows::TermScratch term_scratch;
  WorkTileInfo<kOwned, kStreamed> info;

  INLINE void load_step(const Params& p, const Work& work, int step) {
    const int column = work.column_at(step), stage = step % kStages;
    const Corner corner = work.corner(column);
    streamed[stage].load(p, work, column, work.real.columns);
    planes[stage].stage<THREADS>(p.call.scoring, work, step, corner, p.call.q_len(), p.call.k_len(), threadIdx.x);
    for (int piece = threadIdx.x; piece < sizeof(Rows::Statistics) / 16; piece += THREADS)
      cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(reinterpret_cast<const uint4*>(p.call.statistics(corner))[piece],
                                                   reinterpret_cast<uint4*>(statistics[stage])[piece]);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// dQ += d scores · K, cut into pieces of QUERY_ROWS by QUERY_COLUMNS for the warps.
INLINE void add_query_gradient(const Workspace& workspace, const Shared& shared, int batch_head, int first_query) {
  if constexpr (kAddsQuery) {
    constexpr int kRowPieces = kTileQ / QUERY_ROWS, kPieces = kRowPieces * (HEAD_DIM / QUERY_COLUMNS);
    CUTE_NO_UNROLL for (int first = 0; first < kPieces; first += kWarps) {
      const unsigned piece = first + threadIdx.x / 32;
      if (kPieces % kWarps && piece >= kPieces) break;
      const int query = piece % kRowPieces * QUERY_ROWS, column = piece / kRowPieces * QUERY_COLUMNS;
      Fragment<QUERY_COLUMNS> grad_query[QUERY_ROWS / 16] = {};
      add_tile_times<true, kTileK>(grad_query, shared.grad_scores, query, shared.owned.scoring, column);
      CUTE_UNROLL for (int m = 0; m < QUERY_ROWS / 16; ++m)
          workspace.add_to_query(grad_query[m], batch_head, first_query + query + 16 * m, column);
    }
  }
}

template <int... M>
INLINE void differentiate(const Params& p, Shared& shared, Fragment<kKeptColumns> (&grad_owned)[kFragments],
                          Fragment<kValueColumns> (&grad_value)[kFragments], cute::int_sequence<M...>) {
  const Work& work = shared.info.work;
  const int warp = threadIdx.x / 32, warp_row = warp % kRowWarps * 16 * kFragments, steps = uniform(work.steps);
  const int partner = kPaired ? warp / kRowWarps : 0, score_column = partner * kScoreColumns;
  Rows rows[] = {Rows(p.call, work, shared.info, warp_row + 16 * M, score_column)...};

  if (steps > 0) {
    shared.owned.load(p, work, work.row, work.real.rows);
    shared.load_step(p, work, 0);
  }
  CUTE_NO_UNROLL for (int step = 0; step < steps; ++step) {
    const int column = work.column_at(step), stage = step % kStages;
    const auto& streamed = shared.streamed[stage];
    await_copies();
    if (kStages == 2 && step + 1 < steps) shared.load_step(p, work, step + 1);

    Operand<kScoreColumns> weights[kFragments], grad_scores[kFragments];
    if (score_column < kStreamed) {
      Fragment<kScoreColumns> scores[kFragments] = {}, grad_weights[kFragments] = {};
      add_times_transposed(scores, shared.owned.scoring, warp_row, streamed.scoring, score_column);
      add_times_transposed(grad_weights, shared.owned.weighted, warp_row, streamed.weighted, score_column);
      const bool is_careful = (rows[M].needs_care(column, work.reads_mask(step), shared.statistics[stage]) | ...);
      auto pass = [&](bool careful) {
        (rows[M].differentiate({column, work.reads_mask(step), shared.statistics[stage], shared.planes[stage],
                                shared.term_scratch, scores[M], grad_weights[M]},
                               careful, weights[M], grad_scores[M]),
         ...);
      };
      // One branch around all the fragments lets their instructions overlap.
      if constexpr (kFragments == 1) pass(is_careful);
      else if (is_careful) pass(true);
      else pass(false);
      if constexpr (kPostsScores) (shared.grad_scores.store(grad_scores[M], warp_row + 16 * M, score_column), ...);
      if constexpr (kPaired && kOwnsKeys) (shared.weights.store(weights[M], warp_row + 16 * M, score_column), ...);
    }
    auto add = [&](auto& sum, const auto& own, const auto& posted, const auto& right, int columns) {
      if constexpr (kPaired) add_tile_times<false, kStreamed>(sum, posted, warp_row, right, partner * columns);
      else add_times(sum, own, right);
    };
    if (kPaired) __syncthreads();
    if constexpr (kOwnsKeys) add(grad_value, weights, shared.weights, streamed.weighted, kValueColumns);
    add(grad_owned, grad_scores, shared.grad_scores, streamed.scoring, kKeptColumns);

    if (kLearnsVectors && !kPaired) __syncthreads();
    (rows[M].add_vector_gradients(step, shared.planes[stage], shared.term_scratch), ...);
    if ((kAddsQuery && !kPaired && !kLearnsVectors) || kStages == 1) __syncthreads();
    if (kStages == 1 && step + 1 < steps) shared.load_step(p, work, step + 1);
    add_query_gradient(p.call.workspace, shared, rows[0].batch_head(), column);
  }
  (rows[M].store(grad_owned[M], grad_value[M], partner), ...);
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attnlayers_mma_backward(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  Fragment<kKeptColumns> grad_owned[kFragments] = {};
  Fragment<kValueColumns> grad_value[kFragments] = {};
  CUTE_NO_UNROLL for (int member = 0; member < p.call.scheduler.bundle_size(); ++member) {
    if (member) __syncthreads();
    if (threadIdx.x < 32) shared.info.fill(p.call.scheduler, p.call.visibility, blockIdx.x, member);
    Rows::prepare(shared.term_scratch);
    __syncthreads();
    differentiate(p, shared, grad_owned, grad_value, cute::make_int_sequence<kFragments>{});
  }
}
