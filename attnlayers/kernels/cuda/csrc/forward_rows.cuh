// What both kernel families do with 16 query rows between their two products, and after the last.
#pragma once
#include "dropout.cuh"
#include "outputs.cuh"
#include "schedule.cuh"
#include "scores.cuh"

struct ForwardCall {
  Visibility visibility;
  Scoring scoring;
  Dropout dropout;
  Schedule schedule;
  Outputs outputs;
};

template <int kTileQ, int kTileK>
struct ForwardRows {
  using TileScorer = Scorer<kTileQ, kTileK>;

  const ForwardCall& call;
  const Job<kTileK>& job;
  const int first_row;
  const TileScorer scorer;
  const Draws draws;
  OnlineSoftmax softmax;

  INLINE ForwardRows(const ForwardCall& call, const Job<kTileK>& job, const Sight<kTileK>& sight, int warp_row)
      : call(call),
        job(job),
        first_row(job.row + warp_row),
        scorer(call.scoring, job.corner(0), warp_row, call.visibility.intervals.row_count),
        draws(call.dropout, call.schedule.batch_head(job.batch, job.head)) {
    // Else a row that sees nothing would have its warp search every tile for a peak.
    CUTE_UNROLL for (int half = 0; half < 2; ++half) if (sight.ranges[half].is_empty()) softmax.peak[half] = 0;
  }

  INLINE void apply_planes(Fragment<kTileK>& scores, const typename TileScorer::Tiles& planes) const {
    scorer.apply(call.scoring, planes, scores);
  }

  // Hides what the rows do not see, and moves their peaks.
  INLINE void track(Fragment<kTileK>& scores, const Sight<kTileK>& sight, int key) {
    sight.hide(scores, call.visibility.blocks, job.batch, job.head, first_row, key);
    softmax.track(scores, call.scoring.pending_scale());
  }

  // Turns the tracked scores into weights that are not normalised yet.
  template <class Progress>
  INLINE void weigh(Fragment<kTileK>& scores, int key, Progress progress) {
    softmax.exponentiate(scores, call.scoring.pending_scale(), progress);
    draws.drop(call.dropout, scores, first_row, key);
  }

  template <int N>
  INLINE void store(const float (&output)[N]) const {
    const Outputs& to = call.outputs;
    const float totals[2] = {row_sum(softmax.sum[0]), row_sum(softmax.sum[1])};
    if (call.schedule.splits.value > 1) return store_part(output, totals);
    float factors[2];
    CUTE_UNROLL for (int half = 0; half < 2; ++half) factors[half] =
        totals[half] == 0 ? 0 : __fdividef(1, totals[half]);
    if (to.sinks || to.lse) {
      const Intervals& intervals = call.visibility.intervals;
      CUTE_UNROLL for (int half = 0; half < 2; ++half) {
        float sink = minus_infinity();
        if (exists(half)) sink = to.sink(job.head * intervals.packed_heads + row(half) / intervals.period);
        const RowResult result = finish_row(softmax.peak[half], totals[half], call.scoring.pending_scale(), sink);
        factors[half] = result.factor;
        if (records(half)) to.record(flat_row(half), result);
      }
    }
    char* const upper_row = to.out.row(job.batch, job.head, row(0));
    CUTE_UNROLL for (int half = 0; half < 2; ++half) store_row<Element>(
        output, half, boosted(factors[half]), upper_row + 8 * half * to.out.row_stride, columns(half));
  }

 private:
  template <int N>
  INLINE void store_part(const float (&output)[N], const float (&totals)[2]) const {
    const Outputs& to = call.outputs;
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const RowResult result =
          finish_row(softmax.peak[half], totals[half], call.scoring.pending_scale(), minus_infinity());
      const int64_t part = flat_row(half) * call.schedule.splits.value + job.split;
      char* const target = reinterpret_cast<char*>(to.partial_outputs + part * to.value_dim);
      store_row<F32>(output, half, boosted(result.factor), target, columns(half));
      if (records(half)) to.partial_normalisers[part] = result.normaliser;
    }
  }

  INLINE int row(int half) const { return first_row + fragment_row(half); }
  INLINE bool exists(int half) const { return row(half) < call.visibility.intervals.row_count; }
  INLINE bool records(int half) const { return exists(half) && lane() % 4 == 0; }
  INLINE int columns(int half) const { return exists(half) ? call.outputs.value_dim : 0; }
  INLINE float boosted(float factor) const { return kDropout ? factor * call.dropout.boost : factor; }
  INLINE int64_t flat_row(int half) const {
    return int64_t(call.schedule.batch_head(job.batch, job.head)) * call.visibility.intervals.row_count + row(half);
  }
};
