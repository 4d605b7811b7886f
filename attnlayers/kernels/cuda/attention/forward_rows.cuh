// What both kernel families do with 16 query rows between their two products, and after the last.
#pragma once
#include "dropout.cuh"
#include "outputs.cuh"
#include "page_table.cuh"
#include "relative_keys.cuh"
#include "tile_scheduler.cuh"
#include "scores.cuh"

constexpr bool kKeepsResidual = RESIDUAL, kSumsRounded = kKeepsResidual && !kDropout, kPaged = PAGED;

struct ForwardCall {
  Visibility visibility;
  Scoring scoring;
  Dropout dropout;
  TileScheduler scheduler;
  Outputs outputs;
  PageTable pages;
};

template <int kTileQ, int kTileK>
struct ForwardRows {
  using Place = TileScheduler::Place;
  using TileScorer = Scorer<kTileQ, kTileK>;
  using Planes = typename TileScorer::Tiles;
  using TermReader = typename TileScorer::TermReader;

  const ForwardCall& call;
  const WorkTile<kTileK>& work;
  const int first_row;
  const TileScorer scorer;
  const RelativeByQuery<kTileQ, kTileK> relative;
  const Philox draws;
  OnlineSoftmax<kSumsRounded> softmax;
  // A bias of -1e9 throughout a row would round its scores away, so a large maximum is taken off the bias first.
  PerRow bias_max;             // over the visible keys so far; 0 stands for any that is moderate
  bool is_settled = false;     // whether it is 0 throughout the warp, and no longer watched
  bool is_weightless = false;  // whether a slope or a union leaves the warp no weight in this tile

  INLINE ForwardRows(const ForwardCall& call, const WorkTile<kTileK>& work, const RowMask<kTileK>& row_mask,
                     int warp_row)
      : call(call),
        work(work),
        first_row(work.row + warp_row),
        scorer(call.scoring, work.corner(0), warp_row, call.visibility.intervals.row_count),
        relative(call.scoring.term, work.corner(0), warp_row, call.visibility.intervals.row_count),
        draws(call.dropout, call.scheduler.batch_head(work.batch, work.head)) {
    // Else a row that sees nothing would have its warp search every tile for its maximum.
    CUTE_UNROLL for (int half = 0; half < 2; ++half) if (row_mask.is_empty(half)) softmax.row_max[half] = 0;
    bias_max.own = PerRow::pick(softmax.row_max[0], softmax.row_max[1]);
  }

  INLINE void apply_planes(Fragment<kTileK>& scores, const Planes& planes, const RowMask<kTileK>& row_mask, int key,
                           bool is_first, bool reads_mask) {
    const int warp_row = first_row - work.row;
    is_weightless = false;
    scorer.transform(call.scoring, scores);
    if constexpr (kHasVectorTerm)
      relative.template for_each<kTileK>(planes.term, warp_row, 0, [&](int i, float term) {
        scores[i] = fmaf(term, call.scoring.term.ratio, scores[i]);
      });
    if constexpr (kHasBias) {
      const TermReader terms =
          scorer.term.reader(planes.term, work.corner(key), warp_row + fragment_row(0), fragment_column(0));
      if constexpr (kTerm == Term::kSlope && kSettles && !TileScorer::BiasTile::kPresent) {
        is_weightless = softmax.underflows(scores, call.scoring.factor, bias_max.own == 0 ? terms.ceiling() : 0);
        if (is_weightless) return;
      }
      if (kSettles && is_first && starts_moderate(planes, terms, row_mask, key)) bias_max.own = 0, is_settled = true;
      // Shifted and misaligned rows share one path: code that the main loop only jumps over still slows it.
      if (is_settled && scorer.bias.pairs_aligned) {
        scorer.template for_each_bias<Reads::kPairs>(planes, [&](int i, float bias) {
          scores[i] = fmaf(scores[i], call.scoring.factor, bias + terms.at(8 * half_of(i), column_step(i)));
        });
      } else {
        if (!is_settled) watch_bias(planes, terms, row_mask, key, reads_mask);
        const float shifts[2] = {bias_shift().of(0), bias_shift().of(1)};
        scorer.template for_each_bias<kSettles ? Reads::kSingles : Reads::kEither>(planes, [&](int i, float bias) {
          const float term = terms.hiding_at(8 * half_of(i), column_step(i));
          scores[i] = fmaf(scores[i], call.scoring.factor, bias - shifts[half_of(i)] + term);
        });
      }
    }
    if (reads_mask) scorer.apply_mask(planes, scores);
  }

  // Hides what the rows do not see, and moves their maxima.
  INLINE void update_max(Fragment<kTileK>& scores, const RowMask<kTileK>& row_mask, int key) {
    softmax.has_moved = false;
    if (!is_weightless)
      is_weightless = !row_mask.hide(scores, call.visibility.blocks, work.batch, work.head, first_row, key);
    if (!is_weightless) softmax.update_max(scores, call.scoring.pending_scale());
  }

  // Turns those scores into weights that are not normalised yet.
  template <class Progress>
  INLINE void exponentiate(Fragment<kTileK>& scores, int key, Progress progress) {
    if (is_weightless) {
      CUTE_UNROLL for (int i = 0; i < kTileK / 2; ++i) {
        asm volatile("and.b32 %0, %0, 0;" : "+f"(scores[i]));  // in place, or ptxas spills
        progress(i + 1);
      }
      return;
    }
    softmax.exponentiate(scores, call.scoring.pending_scale(), progress);
    draws.drop(call.dropout, scores, first_row, key);
  }

  template <int N>
  INLINE void store(const float (&output)[N]) const {
    const Outputs& to = call.outputs;
    const Place place = own_place();
    const float totals[2] = {quad_sum(softmax.row_sum[0]), quad_sum(softmax.row_sum[1])};
    if ((kBalanced ? work.splits : call.scheduler.splits.value) > 1) {
      return store_part(totals, place, true, [&](int half, float factor, float* target) {
        store_row<F32>(output, half, keep_scaled(factor), reinterpret_cast<char*>(target), columns(half));
      });
    }
    CUTE_UNROLL for (int half = 0; half < 2; ++half) if (kBalanced && records(half))
        to.part_ranges[flat_row(place, half)] = {};
    float factors[2];
    CUTE_UNROLL for (int half = 0; half < 2; ++half) factors[half] =
        totals[half] == 0 ? 0 : __fdividef(1, totals[half]);
    if (to.sinks || to.lse || to.stats) {
      const Intervals& intervals = call.visibility.intervals;
      CUTE_UNROLL for (int half = 0; half < 2; ++half) {
        float sink = minus_infinity();
        if (exists(half)) sink = to.sink(place.head * intervals.packed_heads + row(half) / intervals.period);
        const RowResult result = finish(half, totals[half], sink);
        factors[half] = result.factor;
        if (records(half)) to.record(flat_row(place, half), result);
      }
    }
    char* const upper_row = to.out.row(place.batch, place.head, row(0));
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      char* const target = upper_row + 8 * half * to.out.row_stride;
      const float factor = keep_scaled(factors[half]);
      if constexpr (kKeepsResidual) store_with_residual(output, half, factor, totals[half], target, place);
      else store_row<Element>(output, half, factor, target, columns(half));
    }
  }

  // For merge_splits.cu, which adds the sink. write(half, factor, target) stores the row's output.
  template <class Write>
  INLINE void store_part(const float (&totals)[2], const Place& place, bool has_stats, Write write) const {
    const Outputs& to = call.outputs;
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      RowResult result = finish(half, totals[half], minus_infinity());
      result.row_stats.gain = softmax.gain(half, totals[half]);
      const int tile_rows = min(kTileQ, call.visibility.intervals.row_count);
      const int64_t first = kBalanced ? work.first_slot * tile_rows + (row(half) - work.row) * work.splits
                                      : flat_row(place, half) * call.scheduler.splits.value;
      write(half, result.factor, to.partial_outputs + (first + place.split) * to.value_dim);
      if (!has_stats || !records(half)) continue;
      to.partial_stats[first + place.split] = result.row_stats;
      if (kBalanced && place.split == 0) to.part_ranges[flat_row(place, half)] = {int(first), int(first) + work.splits};
    }
  }

  INLINE int columns(int half) const { return exists(half) ? call.outputs.value_dim : 0; }

 private:
  // Finding it again frees two registers in the main loop, which `rounded_sum` needs. With planes they stay in use.
  INLINE Place own_place() const {
    if constexpr (HOPPER && kSumsRounded && !TileScorer::kStaged && !kBalanced)
      return call.scheduler.locate(work.index);
    else return {work.batch, work.head, 0, work.split};
  }

  // In 16 bits, a row stops watching its bias once it has seen a moderate one. Float32 has the time to go on.
  static constexpr bool kSettles = kElementBytes == 2;

  static INLINE bool is_moderate(float bias) { return fabsf(bias) <= kLargestFusedShift; }

  INLINE PerRow bias_shift() const { return {bias_max.own == minus_infinity() ? 0 : bias_max.own}; }

  // Spares most first tiles the search for their maximum.
  INLINE bool starts_moderate(const Planes& planes, const TermReader& terms, const RowMask<kTileK>& row_mask,
                              int key) const {
    if constexpr (TileScorer::MaskTile::kPresent) return false;
    auto starts = [&](int half) { return is_moderate(scorer.bias_pair(planes, terms, half, 0).x); };
    return row_mask.sees_all(call.visibility.blocks, key) && __all_sync(kWholeWarp, starts(0) & starts(1));
  }

  INLINE void watch_bias(const Planes& planes, const TermReader& terms, const RowMask<kTileK>& row_mask, int key,
                         bool reads_mask) {
    const auto visible = row_mask.bits(call.visibility.blocks, work.batch, work.head, first_row, key);
    const float before = bias_shift().own;
    float top = bias_max.own;
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const float largest = quad_max(scorer.largest_bias(planes, terms, reads_mask, half, visible.rows[half]));
      if (half == lane() % 2) top = fmaxf(top, largest);
    }
    bias_max.own = is_moderate(top) ? 0 : top;
    is_settled = kSettles && __all_sync(kWholeWarp, bias_max.own == 0);
    const PerRow moved = {before - bias_shift().own};
    CUTE_UNROLL for (int half = 0; half < 2; ++half) softmax.row_max[half] += moved.of(half);
  }

  INLINE RowResult finish(int half, float total, float sink) const {
    const float shift = kHasBias ? bias_shift().of(half) : 0;
    return finish_row(softmax.row_max[half], total, call.scoring.pending_scale(), shift, sink);
  }

  // An offset in the values passes whole only through weights that sum to 1 as they were rounded.
  template <int N, class Stored = Element>
  INLINE void store_with_residual(const float (&output)[N], int half, float factor, float total, char* target,
                                  const Place& place) const {
    const float exact_factor = factor * softmax.gain(half, total);
    const uint32_t keep = factor == 0 ? 0 : ~0u;
    auto rounded = [&](int i) { return Stored::pack(output[i] * factor, output[i + 1] * factor) & keep; };
    auto residual = [&](int i) {
      const float2 stored = Stored::unpack(rounded(i));
      return Stored::pack(fmaf(output[i], exact_factor, -stored.x), fmaf(output[i + 1], exact_factor, -stored.y));
    };
    char* const residual_row = call.outputs.residual.row(place.batch, place.head, row(half));
    CUTE_UNROLL for (int first = 0; first < N; first += 16) {
      store_pairs<N>(first, half, target, columns(half), rounded);
      store_pairs<N>(first, half, residual_row, columns(half), residual);
    }
  }

  INLINE int row(int half) const { return first_row + fragment_row(half); }
  INLINE bool exists(int half) const { return row(half) < call.visibility.intervals.row_count; }
  INLINE bool records(int half) const { return exists(half) && lane() % 4 == 0; }
  INLINE float keep_scaled(float factor) const { return kDropout ? factor * call.dropout.keep_scale : factor; }
  INLINE int64_t flat_row(const Place& place, int half) const {
    const int64_t batch_head = call.scheduler.batch_head(place.batch, place.head);
    return batch_head * call.visibility.intervals.row_count + row(half);
  }
};
