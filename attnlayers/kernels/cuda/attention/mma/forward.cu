// Attention forward on mma.sync, for sm_80 and later. A block does one work tile, and a warp takes kFragments * 16
// queries. V arrives under the Q·Kᵀ product, and the next K under the softmax and P·V.
#include "../forward_rows.cuh"
#include "../mma_sync.cuh"

constexpr int kTileQ = TILE_Q, kTileK = TILE_K, kFragments = kTileQ / 16 / (THREADS / 32);
using Rows = ForwardRows<kTileQ, kTileK>;

struct Params {
  View query, key, value;
  ForwardCall call;
  int head_dim;
};

struct Shared {
  HeadTile<kTileQ, HEAD_DIM> queries;
  HeadTile<kTileK, HEAD_DIM> keys;
  HeadTile<kTileK, VALUE_DIM> values;
  Rows::TileScorer::Tiles planes;
  WorkTileInfo<kTileQ, kTileK> info;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <int... M>
INLINE void attend(const Params& p, Shared& shared, cute::int_sequence<M...>) {
  const ForwardCall& call = p.call;
  const Intervals& intervals = call.visibility.intervals;
  const WorkTile<kTileK>& work = shared.info.work;
  const int warp_row = threadIdx.x / 32 * 16 * kFragments, steps = uniform(work.steps);
  Rows rows[] = {Rows(call, work, shared.info.row_mask<kTileK>(warp_row + 16 * M), warp_row + 16 * M)...};
  Fragment<VALUE_DIM> output[kFragments] = {};

  auto load = [&](auto& tile, const View& from, int key, int dim) {
    if constexpr (kPaged) tile.load_pages(from, call.pages, work.batch, work.key_head, key, work.real.columns, dim);
    else tile.load(from, work.batch, work.key_head, key, work.real.columns, dim);
  };
  auto load_keys = [&](int step) {
    const int key = work.column_at(step);
    load(shared.keys, p.key, key, p.head_dim);
    shared.planes.stage<THREADS>(call.scoring, work, step, work.corner(key), intervals.row_count,
                                 intervals.column_count, threadIdx.x);
  };
  if (steps > 0) {
    shared.queries.load(p.query, work.batch, work.head, work.row, {0, intervals.row_count}, p.head_dim);
    load_keys(0);
  }
  CUTE_NO_UNROLL for (int step = 0; step < steps; ++step) {
    const int key = work.column_at(step);
    Fragment<kTileK> scores[kFragments] = {};
    Operand<kTileK> weights[kFragments];
    await_copies();
    load(shared.values, p.value, key, call.outputs.value_dim);
    add_times_transposed(scores, shared.queries, warp_row, shared.keys);
    (rows[M].apply_planes(scores[M], shared.planes, shared.info.row_mask<kTileK>(warp_row + 16 * M), key, step == 0,
                          work.reads_mask(step)),
     ...);
    await_copies();
    if (step + 1 < steps) load_keys(step + 1);
    (rows[M].update_max(scores[M], shared.info.row_mask<kTileK>(warp_row + 16 * M), key), ...);
    (rows[M].exponentiate(scores[M], key, [](int) {}), ...);
    (pack_operand(scores[M], weights[M]), ...);
    (rows[M].softmax.rescale(output[M]), ...);
    add_times(output, weights, shared.values);
    if constexpr (kSumsRounded) {
      (add_row_sums(rows[M].softmax.rounded_sum, weights[M]), ...);
      (rows[M].softmax.fold_rounded_sum(), ...);
    }
  }
  (rows[M].store(output[M]), ...);
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        RESIDENT_BLOCKS) void attnlayers_mma_forward(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x < 32) shared.info.fill(p.call.scheduler, p.call.visibility, blockIdx.x);
  __syncthreads();
  attend(p, shared, cute::make_int_sequence<kFragments>{});
}
