// Stream-K: the key tiles of all work tiles are laid end to end, and each block takes an equal stretch of that line.
// The lengths are read here, on the device, so one long sample among short ones still has the whole card.
#pragma once
#include "visibility.cuh"

// What one block does of one work tile.
struct Segment {
  int batch, unit;                // a sample's units are its heads times its tiles of rows
  unsigned from, to, cost;        // costs are estimates, so the block takes that share of the steps there really are
  int first_slot, splits, split;  // the unit's partial results, and which of those is this one

  INLINE Range of(int steps) const { return {int(uint64_t(steps) * from / cost), int(uint64_t(steps) * to / cost)}; }
};

template <int kTileK>
struct StreamK {
  // In key tiles.
  static constexpr unsigned kStartCost = 1;  // of a work tile, so that even an empty one has a block
  static constexpr unsigned kMergeCost = 4, kLeastShare = 3;

  const Intervals& intervals;
  int batch_size, units;

  // For a whole warp.
  template <class Visit>
  INLINE void for_each_segment(Visit visit) const {
    unsigned total = 0, longest = 0;
    CUTE_NO_UNROLL for (int batch = lane(); batch < batch_size; batch += 32) {
      const unsigned cost = cost_of(batch);
      total += cost, longest = max(longest, cost);
    }
    total = __reduce_add_sync(kWholeWarp, total) * units, longest = __reduce_max_sync(kWholeWarp, longest);
    unsigned share = max(kLeastShare, (total + gridDim.x - 1) / gridDim.x);
    // Samples that are even enough are not worth cutting: all then cost the same, and each block takes one work tile.
    const bool stay_whole = batch_size * units <= gridDim.x && longest <= share + kMergeCost;
    if (stay_whole) share = longest, total = longest * batch_size * units;
    const unsigned end = min(total, (blockIdx.x + 1) * share);
    unsigned at = blockIdx.x * share;
    if (at >= end) return;
    unsigned sample_start = stay_whole ? blockIdx.x / units * units * longest : 0;
    int batch = stay_whole ? blockIdx.x / units : sample_at(at, sample_start);
    CUTE_NO_UNROLL while (at < end) {
      const unsigned cost = stay_whole ? longest : cost_of(batch), unit = (at - sample_start) / cost;
      const unsigned start = sample_start + unit * cost, stop = min(end, start + cost);
      const int first_block = start / share, last_block = (start + cost - 1) / share;
      // Each segment has a later block or a later unit than the one before it, so their sum numbers the slots.
      visit(Segment{batch, int(unit), at - start, stop - start, cost, first_block + batch * units + int(unit),
                    last_block - first_block + 1, int(blockIdx.x) - first_block});
      at = stop;
      if (unit == units - 1) sample_start += cost * units, ++batch;
    }
  }

 private:
  // The first query's keys and the last one's span those of the others, since no mask's bounds decrease.
  INLINE unsigned cost_of(int batch) const {
    Sample real = intervals.sample(batch);
    if (real.rows.is_empty()) return kStartCost;
    int keys = 0;
    CUTE_UNROLL for (int part = 0; part < kParts; ++part) keys +=
        max(0, intervals.columns_of(real, batch, real.rows.end - 1, part).end -
                   intervals.columns_of(real, batch, real.rows.start, part).start);
    return kStartCost + (min(keys, intervals.column_count) + kTileK - 1) / kTileK;
  }

  // The sample in whose stretch that place lies, and where that starts.
  INLINE int sample_at(unsigned place, unsigned& start) const {
    CUTE_NO_UNROLL for (int first = 0;; first += 32) {
      const unsigned own = first + lane() < batch_size ? cost_of(first + lane()) * units : 0;
      unsigned sum = own;
      CUTE_UNROLL for (int step = 1; step < 32; step *= 2) {
        const unsigned earlier = __shfl_up_sync(kWholeWarp, sum, step);
        if (lane() >= step) sum += earlier;
      }
      const int passed = __popc(__ballot_sync(kWholeWarp, start + sum <= place));
      if (passed) start += __shfl_sync(kWholeWarp, sum, passed - 1);
      if (passed < 32) return first + passed;
    }
  }
};
