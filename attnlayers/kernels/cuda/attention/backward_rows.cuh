// What both kernel families do between the backward pass's products: from scores and d weights to weights and d scores.
// A warp's 16 rows are keys if the kernel owns keys, else queries.
#pragma once
#include "dropout.cuh"
#include "tile_scheduler.cuh"
#include "scores.cuh"
#include "term_gradients.cuh"

enum class BiasGradient {
  kNone,
  kStored,  // each element has one writer; in the inputs' 16-bit type, with rows padded to 16 keys
  kAdded,   // atomically, in float32
  kPerKey,  // summed over queries, to (batch, heads, 1, k_len) in float32
};
constexpr BiasGradient kBiasGradient = BiasGradient::BIAS_GRADIENT;
static_assert(kOwnsKeys || kBiasGradient == BiasGradient::kNone);

struct BackwardCall {
  Visibility visibility;
  Scoring scoring;
  Dropout dropout;
  TileScheduler scheduler;
  Workspace workspace;
  View grad_owned;  // dK or dQ
  View grad_value, grad_bias;
  TermGradients grad_term;
  int head_dim, value_dim;
  float scale;

  INLINE int q_len() const { return kOwnsKeys ? visibility.intervals.column_count : visibility.intervals.row_count; }
  INLINE int k_len() const { return kOwnsKeys ? visibility.intervals.row_count : visibility.intervals.column_count; }

  INLINE const RowStatistics* statistics(const Corner& corner) const {
    const int batch_head = scheduler.batch_head(corner.batch, corner.head);
    return workspace.statistics + int64_t(batch_head) * workspace.statistics_blocks + corner.query / 16;
  }
};

// A fragment covers kColumns of a tile's columns, from `tile_column` on.
template <int kTileQ, int kTileK, int kColumns>
struct BackwardRows {
  static constexpr int kTileRows = kOwnsKeys ? kTileK : kTileQ, kTileColumns = kOwnsKeys ? kTileQ : kTileK;
  using TileScorer = Scorer<kTileQ, kTileK>;
  using Planes = typename TileScorer::Tiles;
  using Statistics = RowStatistics[kTileQ / 16];
  using Relative = cute::conditional_t<kOwnsKeys, RelativeByKey<kTileQ, kTileK>, RelativeByQuery<kTileQ, kTileK>>;
  using Scalars = ScalarGradients<kColumns>;
  using Vectors = VectorGradients<kTileQ, kTileK>;
  using TermScratch = cute::conditional_t<kLearnsVectors, typename Vectors::Scratch,
                                          cute::conditional_t<kLearnsScalars, typename Scalars::Scratch, uint4>>;

  const BackwardCall& call;
  const WorkTile<kTileColumns>& work;
  const int warp_row, tile_column;
  const RowMask<kColumns> row_mask;
  const Philox draws;
  const ScalarTerm<kTileQ, kTileK> scalar_term;
  const Relative relative;
  Vectors vector_gradients;
  float bias_sums[2] = {};

  INLINE BackwardRows(const BackwardCall& call, const WorkTile<kTileColumns>& work,
                      const WorkTileInfo<kTileRows, kTileColumns>& info, int warp_row, int tile_column)
      : call(call),
        work(work),
        warp_row(warp_row),
        tile_column(tile_column),
        row_mask(info.template row_mask<kColumns>(warp_row)),
        draws(call.dropout, batch_head()),
        scalar_term(call.scoring.term, work.batch, work.head),
        relative(call.scoring.term, work.corner(0), warp_row, call.q_len()) {}

  INLINE int batch_head() const { return call.scheduler.batch_head(work.batch, work.head); }

  struct Tile {
    int column;
    bool reads_mask;
    const Statistics& statistics;
    const Planes& planes;
    TermScratch& scratch;
    const Fragment<kColumns>&scores, &grad_weights;
  };

  // Only a careful pass handles the dense mask, the intervals' edges, and large maxima or biases.
  INLINE bool needs_care(int column, bool reads_mask, const Statistics& statistics) const {
    bool has_large_max = false;
    CUTE_UNROLL for (int query = 0; query < kTileQ; query += 32) {
      const RowStatistics& rows = statistics[(query + lane()) % kTileQ / 16];
      has_large_max |= rows.row_max[lane() % 16] != 0;
#if HAS_BIAS
      has_large_max |= rows.bias_shift[lane() % 16] != 0;
#endif
    }
    return !row_mask.sees_all(call.visibility.blocks, column + tile_column) || __any_sync(kWholeWarp, has_large_max) ||
           (TileScorer::MaskTile::kPresent && reads_mask);
  }

  // The weights are dropped, but neither they nor the d scores are scaled yet: `store` does that.
  INLINE void differentiate(const Tile& tile, bool is_careful, Operand<kColumns>& weights,
                            Operand<kColumns>& grad_scores) {
    Fragment<kColumns> related;
    if constexpr (kHasVectorTerm)
      relative.template for_each<kColumns>(tile.planes.term, first_query(), first_key(), [&](int i, float term) {
        related[i] = fmaf(term, call.scoring.term.ratio, call.scoring.transformed(tile.scores[i]));
      });
    Scalars sums(tile.scratch);
    if (!is_careful) pass<false>(tile, related, weights, grad_scores, sums);
    else pass<true>(tile, related, weights, grad_scores, sums);
    if constexpr (kLearnsScalars) {
      const Corner corner = {work.batch, work.head, tile.column + tile_column, work.row + warp_row};
      sums.add_to(call.grad_term, corner, rank(), call.q_len());
    }
  }

  // The d scores of a call with no feature, from weights that were rounded already.
  INLINE void grad_scores_from(const Operand<kColumns>& weights, const Fragment<kColumns>& grad_weights,
                               const Statistics& statistics, Operand<kColumns>& grad_scores) const {
    CUTE_UNROLL for (int i = 0; i < kColumns / 2; i += 2) {
      const float2 weight = Element::unpack(weights[i / 2]), delta = statistic(statistics, &RowStatistics::delta, i);
      grad_scores[i / 2] =
          Element::pack(weight.x * (grad_weights[i] - delta.x), weight.y * (grad_weights[i + 1] - delta.y));
    }
  }

  // For all the warps, once all have differentiated this step's tile.
  INLINE void add_vector_gradients(int step, const Planes& planes, const TermScratch& scratch) {
    if constexpr (kLearnsVectors) {
      const Corner corner = work.corner(work.column_at(step));
      if constexpr (ADDS_QUERY || !kOwnsKeys)
        Vectors::add_to_query(call.workspace, scratch, planes.term, batch_head(), corner.query);
      if constexpr (kOwnsKeys) {
        const bool follows = step + 1 < work.steps && work.column_at(step + 1) == corner.query + kTileQ;
        vector_gradients.add_to_table(call.grad_term, scratch, planes.term, corner, rank(), follows);
      }
    }
  }

  // For all the warps, before a barrier that precedes their first tile.
  static INLINE void prepare(TermScratch& scratch) {
    if constexpr (kLearnsVectors) scratch.template zero<32 * WARPS>(threadIdx.x % (32 * WARPS));
  }

  // Unless a later head of the bundle adds to them, writes dK or dQ, and dV, and zeroes them. Those are part `part`
  // of their columns.
  template <int N, int M>
  INLINE void store(float (&grad_owned)[N], float (&grad_value)[M], int part) const {
    const auto place = call.scheduler.place_in_bundle(work.head);
    const bool is_last = place.remainder == call.scheduler.bundle_size() - 1;
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const int row = work.row + warp_row + fragment_row(half);
      const bool exists = row < call.visibility.intervals.row_count;
      auto write = [&](const auto& gradient, int first_column, float factor, const View& to, int dim) {
        char* const target = to.row(work.batch, place.quotient, row) + first_column * kElementBytes;
        if (is_last) store_row<Element>(gradient, half, factor, target, exists ? dim - first_column : 0);
      };
      write(grad_owned, 2 * N * part, call.scale, call.grad_owned, call.head_dim);
      if constexpr (kOwnsKeys)
        write(grad_value, 2 * M * part, kDropout ? call.dropout.keep_scale : 1.f, call.grad_value, call.value_dim);
      if constexpr (kBiasGradient == BiasGradient::kPerKey) {
        // At most two warps add to a zero, so their order does not matter.
        const float sum = quad_sum(bias_sums[half]);
        if (exists && lane() % 4 == 0)
          atomicAdd(reinterpret_cast<float*>(call.grad_bias.row(work.batch, work.head, 0)) + row, sum);
      }
    }
    if (!is_last) return;
    CUTE_UNROLL for (float& sum : grad_owned) sum = 0;
    CUTE_UNROLL for (float& sum : grad_value) sum = 0;
  }

 private:
  // From the tile's corner, the fragment starts at the first query and key, and element i lies at a base plus a step.
  INLINE int first_query() const { return kOwnsKeys ? tile_column : warp_row; }
  INLINE int first_key() const { return kOwnsKeys ? warp_row : tile_column; }
  INLINE int query_base() const { return first_query() + (kOwnsKeys ? fragment_column(0) : fragment_row(0)); }
  INLINE int key_base() const { return first_key() + (kOwnsKeys ? fragment_row(0) : fragment_column(0)); }
  static INLINE constexpr int query_step(int i) { return kOwnsKeys ? column_step(i) : 8 * half_of(i); }
  static INLINE constexpr int key_step(int i) { return kOwnsKeys ? 8 * half_of(i) : column_step(i); }
  INLINE int key_of(int i) const { return key_base() + key_step(i); }

  // Among its head's work tiles in this launch, where that decides its slot.
  INLINE int rank() const { return call.grad_term.by_diagonal.row_stride ? call.scheduler.locate(work.index).rank : 0; }

  // One statistic for elements i and i + 1.
  INLINE float2 statistic(const Statistics& statistics, float (RowStatistics::*field)[16], int i) const {
    if constexpr (kOwnsKeys)
      return *reinterpret_cast<const float2*>(statistics[tile_column / 16 + i / 8].*field + fragment_column(i % 8));
    const float value = (statistics[warp_row / 16].*field)[fragment_row(half_of(i))];
    return {value, value};
  }

  template <bool kCareful>
  INLINE void pass(const Tile& tile, const Fragment<kColumns>& related, Operand<kColumns>& weights,
                   Operand<kColumns>& grad_scores, Scalars& sums) {
    const Corner corner = work.corner(tile.column);
    const auto terms = scalar_term.reader(tile.planes.term, corner, query_base(), key_base());
    const int first_row = work.row + warp_row, first_column = tile.column + tile_column;
    typename RowMask<kColumns>::Bits visible = {};
    if constexpr (kCareful)
      visible = row_mask.bits(call.visibility.blocks, work.batch, work.head, first_row, first_column);

    CUTE_UNROLL for (int first = 0; first < kColumns / 2; first += 8) {
      uint32_t block_draws[4] = {};
      if constexpr (kDropout && kOwnsKeys) draws.transposed_block(first_column + 2 * first, first_row, block_draws);
      if constexpr (kDropout && !kOwnsKeys) draws.block(first_row, first_column + 2 * first, block_draws);
      float grad_logits[8];
      CUTE_UNROLL for (int i = first; i < first + 8; i += 2) {
        const float2 shift = statistic(tile.statistics, &RowStatistics::shift, i);
        const float2 delta = statistic(tile.statistics, &RowStatistics::delta, i);
        const float2 row_max = kCareful ? statistic(tile.statistics, &RowStatistics::row_max, i) : float2{};
        float2 bias = bias_pair(tile, corner, i);
#if HAS_BIAS
        if constexpr (kCareful) {
          const float2 taken = statistic(tile.statistics, &RowStatistics::bias_shift, i);
          bias = {bias.x - taken.x, bias.y - taken.y};
        }
#endif
        float weight[2], grad_score[2];
        CUTE_UNROLL for (int e = 0; e < 2; ++e) {
          auto own = [e](float2 pair) { return e ? pair.y : pair.x; };
          const float transformed = call.scoring.transformed(tile.scores[i + e]);
          const float entry = terms.template entry<kCareful>(query_step(i + e), key_step(i + e));
          float score = kHasVectorTerm ? related[i + e] : transformed;
          if constexpr (kHasBias)
            score = fmaf(score, call.scoring.factor, own(bias) + terms.gated(entry, query_step(i + e)));
          if constexpr (kCareful) score -= own(row_max);
          const float exponent = fmaf(score, call.scoring.pending_scale() * kLog2E, -own(shift));
          const bool shown = !kCareful || (visible.shows(i + e) && mask_shows(tile, corner, i + e));
          const bool kept = !kDropout || call.dropout.keeps(block_draws[i % 8 / 2], e);
          const float undropped = fast_exp2(shown ? exponent : minus_infinity());
          const float grad_weight = kept ? tile.grad_weights[i + e] : 0.f;
          const float grad_logit = undropped * fmaf(grad_weight, kDropout ? call.dropout.keep_scale : 1.f, -own(delta));
          weight[e] = kept ? undropped : 0.f;
          grad_logits[i % 8 + e] = grad_logit;
          if constexpr (kLearnsScalars)
            sums.note(i + e, terms.gated(grad_logit, query_step(i + e)), grad_logit * entry);
          grad_score[e] =
              cute::is_same_v<ScoreTransform, ScaleOnly> ? grad_logit : grad_logit * ScoreTransform::slope(transformed);
        }
        weights[i / 2] = Element::pack(weight[0], weight[1]);
        grad_scores[i / 2] = Element::pack(grad_score[0], grad_score[1]);
      }
      report_bias(grad_logits, first_column + 2 * first, first_row);
      if constexpr (kLearnsScalars) sums.post_block(first);
      if constexpr (kLearnsVectors) {
        Element::Bits* const posted =
            &tile.scratch.element(query_base(), key_base() + 15 - (query_base() - first_query()));
        CUTE_UNROLL for (int i = first; i < first + 8; ++i) {
          const Pair pair = Element::pack(grad_logits[i % 8 & ~1], grad_logits[i % 8 | 1]);
          posted[query_step(i) * (Vectors::Scratch::kPitch / kElementBytes) + key_step(i) - query_step(i) % 16] =
              Element::part(pair, i % 2);
        }
      }
    }
  }

  INLINE float2 bias_pair(const Tile& tile, const Corner& corner, int i) const {
    if constexpr (!TileScorer::BiasTile::kPresent) return {kNoAddend, kNoAddend};
    auto at = [&](int i) {
      return tile.planes.bias.at(call.scoring.bias, corner, call.q_len(), query_base(), query_step(i), key_of(i));
    };
    return BIAS_ELEMENT::as_bias(BIAS_ELEMENT::join(at(i), at(i + 1)));
  }

  INLINE bool mask_shows(const Tile& tile, const Corner& corner, int i) const {
    if constexpr (!TileScorer::MaskTile::kPresent) return true;
    return !tile.reads_mask ||
           tile.planes.mask.at(call.scoring.mask, corner, call.q_len(), query_base(), query_step(i), key_of(i));
  }

  // Takes one 16x16 block whose rows are keys.
  template <class Stored = Element>
  INLINE void report_bias(const float (&block)[8], int query, int key) {
    if constexpr (kBiasGradient == BiasGradient::kPerKey) {
      CUTE_UNROLL for (int i = 0; i < 8; ++i) bias_sums[half_of(i)] += block[i];
    } else if constexpr (kBiasGradient == BiasGradient::kAdded) {
      CUTE_UNROLL for (int i = 0; i < 8; ++i) {
        const int row = query + fragment_column(i), column = key + fragment_row(half_of(i));
        if (row < call.q_len() && column < call.k_len())
          atomicAdd(reinterpret_cast<float*>(call.grad_bias.row(work.batch, work.head, row)) + column, block[i]);
      }
    } else if constexpr (kBiasGradient == BiasGradient::kStored && sizeof(typename Stored::Bits) == 2) {
      // After both transposes a thread holds eight neighbouring keys of one query.
      uint32_t words[4];
      CUTE_UNROLL for (int n = 0; n < 4; ++n) words[n] = transposed(Stored::pack(block[2 * n], block[2 * n + 1]));
      transpose_in_quad(words);
      const int row = query + fragment_row(lane() / 2 % 2), column = key + lane() % 2 * 8;
      if (row < call.q_len() && key < call.k_len())
        *reinterpret_cast<uint4*>(call.grad_bias.row(work.batch, work.head, row) + 2 * column) = {words[0], words[1],
                                                                                                  words[2], words[3]};
    }
  }
};
