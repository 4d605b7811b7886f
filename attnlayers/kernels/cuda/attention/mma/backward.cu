// Attention backward on mma.sync, for sm_80 and later. A block does one work tile.
//
// Owning keys, it streams queries, keeps dK and dV in registers and may add its share of dQ to the workspace.
// Owning queries, it streams keys and keeps dQ, which needs no atomic addition. The products are the same, mirrored.
#include "../backward_rows.cuh"
#include "../mma_sync.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K, kStages = STAGES;
constexpr bool kAddsQuery = ADDS_QUERY;
constexpr int kOwned = kOwnsKeys ? kTileK : kTileQ, kStreamed = kOwnsKeys ? kTileQ : kTileK, kWarps = THREADS / 32;
// A warp keeps 16 owned rows. If they do not fit its registers, two or four partners each keep a part of the columns,
// compute a part of the scores, and swap those through shared memory.
constexpr int kRowWarps = kOwned / 16, kPartners = kWarps / kRowWarps;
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
  PaddedTile<kRows, HEAD_DIM> scoring;
  PaddedTile<kRows, VALUE_DIM> weighted;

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

// dQ += d scores · K, cut into pieces of 16 queries by QUERY_COLUMNS for the warps.
INLINE void add_query_gradient(const Workspace& workspace, const Shared& shared, int batch_head, int first_query) {
  if constexpr (kAddsQuery) {
    constexpr int kRowPieces = kTileQ / 16, kPieces = kRowPieces * (HEAD_DIM / QUERY_COLUMNS);
    CUTE_NO_UNROLL for (int piece = threadIdx.x / 32; piece < kPieces; piece += kWarps) {
      const int query = piece % kRowPieces * 16, column = piece / kRowPieces * QUERY_COLUMNS;
      uint32_t grad_scores[1][kTileK / 4];
      Fragment<QUERY_COLUMNS> grad_query[1] = {};
      CUTE_UNROLL for (int key = 0; key < kTileK; key += 16) shared.grad_scores.read<false, true>(
          reinterpret_cast<uint32_t (&)[4]>(grad_scores[0][key / 4]), key, 2 * query);
      add_times(grad_query, grad_scores, shared.owned.scoring, column);
      workspace.add_to_query(grad_query[0], batch_head, first_query + query, column);
    }
  }
}

INLINE void differentiate(const Params& p, Shared& shared, Fragment<kKeptColumns> (&grad_owned)[1],
                          Fragment<kValueColumns> (&grad_value)[1]) {
  const Work& work = shared.info.work;
  const int warp = threadIdx.x / 32, warp_row = warp % kRowWarps * 16, steps = uniform(work.steps);
  const int partner = kPaired ? warp / kRowWarps : 0, score_column = partner * kScoreColumns;
  Rows rows(p.call, work, shared.info, warp_row, score_column);

  if (steps > 0) {
    shared.owned.load(p, work, work.row, work.real.rows);
    shared.load_step(p, work, 0);
  }
  CUTE_NO_UNROLL for (int step = 0; step < steps; ++step) {
    const int column = work.column_at(step), stage = step % kStages;
    const auto& streamed = shared.streamed[stage];
    await_copies();
    if (kStages == 2 && step + 1 < steps) shared.load_step(p, work, step + 1);

    Operand<kStreamed> weights[1], grad_scores[1];
    if (score_column < kStreamed) {
      Fragment<kScoreColumns> scores[1] = {}, grad_weights[1] = {};
      auto& own_weights = reinterpret_cast<Operand<kScoreColumns>&>(weights);
      auto& own_grad_scores = reinterpret_cast<Operand<kScoreColumns>&>(grad_scores);
      add_times_transposed(scores, shared.owned.scoring, warp_row, streamed.scoring, score_column);
      add_times_transposed(grad_weights, shared.owned.weighted, warp_row, streamed.weighted, score_column);
      rows.differentiate({column, work.reads_mask(step), shared.statistics[stage], shared.planes[stage],
                          shared.term_scratch, scores[0], grad_weights[0]},
                         own_weights, own_grad_scores);
      if constexpr (kPostsScores) shared.grad_scores.store(own_grad_scores, warp_row, score_column);
      if constexpr (kPaired) shared.weights.store(own_weights, warp_row, score_column);
    }
    if constexpr (kPaired) {
      __syncthreads();
      shared.weights.fetch(weights[0], warp_row);
      shared.grad_scores.fetch(grad_scores[0], warp_row);
    }
    if constexpr (kOwnsKeys) add_times(grad_value, weights, streamed.weighted, partner * kValueColumns);
    add_times(grad_owned, grad_scores, streamed.scoring, partner * kKeptColumns);

    if (kLearnsVectors && !kPaired) __syncthreads();
    rows.add_vector_gradients(step, shared.planes[stage], shared.term_scratch);
    if ((kAddsQuery && !kPaired && !kLearnsVectors) || kStages == 1) __syncthreads();
    if (kStages == 1 && step + 1 < steps) shared.load_step(p, work, step + 1);
    add_query_gradient(p.call.workspace, shared, rows.batch_head(), column);
  }
  rows.store(grad_owned[0], grad_value[0], partner);
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attnlayers_mma_backward(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  Fragment<kKeptColumns> grad_owned[1] = {};
  Fragment<kValueColumns> grad_value[1] = {};
  CUTE_NO_UNROLL for (int member = 0; member < p.call.scheduler.bundle_size(); ++member) {
    if (member) __syncthreads();
    if (threadIdx.x < 32) shared.info.fill(p.call.scheduler, p.call.visibility, blockIdx.x, member);
    Rows::prepare(shared.term_scratch);
    __syncthreads();
    differentiate(p, shared, grad_owned, grad_value);
  }
}
