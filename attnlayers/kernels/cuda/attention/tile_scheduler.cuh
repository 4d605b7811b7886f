// The tile scheduler. A work tile is one tile of rows of one head; this decides which comes when, and which column
// tiles it visits.
#pragma once
#include "divisor.cuh"
#include "stream_k.cuh"

constexpr bool kOwnsKeys = OWNS_KEYS;
constexpr bool kBundled = BUNDLED, kBalanced = BALANCED;  // the latter by stream-K, which takes the scheduler's place
constexpr bool kLastTileFirst = LAST_TILE_FIRST;          // so that a row's maximum need not rise with every tile

// Work tiles run through groups of heads whose columns fit in L2 together, and within a group the longest come first.
struct TileScheduler {
  int* next_work;  // zeroed. Null if all work tiles are equally long, and persistent blocks can simply stride.
  int work_tiles, row_tiles;
  int first_head, head_step;  // which of the batch * heads take part
  int first_rank;             // and from which of their row tiles on
  int leading;                // in a union, every head's first row tile comes before the groups: it may see everything
  int full_groups;
  Divisor work_per_group, heads_per_group, heads_in_last_group;
  Divisor heads, heads_per_key_head;
  Divisor splits;  // split-KV: work tiles that share one tile of rows, each taking some of its columns
  Divisor bundle;  // in GQA's backward pass, neighbouring heads that one block takes in turn, to sum their dK and dV
  int batch_size;

  // Called by a whole warp.
  INLINE int work_after(int index) const {
    if (!next_work) return index + gridDim.x;
    return gridDim.x + uniform(lane() == 0 ? atomicAdd(next_work, 1) : 0);
  }

  template <int kTileK>
  INLINE StreamK<kTileK> stream_k(const Intervals& intervals) const {
    return {intervals, batch_size, int(heads.value) * row_tiles};
  }

  INLINE int bundle_size() const { return kBundled ? bundle.value : 1; }
  INLINE Divisor::Result place_in_bundle(int head) const {
    return kBundled ? bundle.divide(head) : Divisor::Result{head, 0};
  }

  INLINE int batch_head(int batch, int head) const { return batch * heads.value + head; }

  struct Place {
    int batch, head, rank, split;
  };

  INLINE Place locate(int index) const {
    if (kParts > 1 && index < leading) {
      const auto [member, split] = splits.divide(index);
      const auto [batch, head] = heads.divide(first_head + member * head_step);
      return {batch, head, 0, split};
    }
    const auto [group, within] = work_per_group.divide(kParts > 1 ? index - leading : index);
    const auto [place, member] = (group < full_groups ? heads_per_group : heads_in_last_group).divide(within);
    const auto [batch, head] = heads.divide(first_head + (group * heads_per_group.value + member) * head_step);
    const auto [rank, split] = splits.divide(place);
    return {batch, head, rank + (kParts > 1), split};
  }
};

template <int kTileColumns>
struct alignas(16) WorkTile {
  static constexpr int kNoMoreWork = -1;

  int batch, head, row;
  int steps;  // column tiles to visit, or kNoMoreWork
  int first;  // the first column; with a list, the first tile's place among the listed ones
  int key_head, split, tiles_per_block;
  int index;  // the scheduler's
  Sample real;
  const int* list;
  int gap_start, gap_length;  // the columns that a union skips
  int first_slot, splits;     // as in a `Segment`

  // The only place that knows which tile a step visits.
  INLINE int column_at(int step) const {
    if constexpr (kSparse) {
      const unsigned place = first + in_order(step), block = place / tiles_per_block;
      return (place + (__ldg(list + block) - block) * tiles_per_block) * kTileColumns;
    }
    if (is_listed()) return (__ldg(list + first + in_order(step)) >> 1) * kTileColumns;
    const int column = first + in_order(step) * kTileColumns;
    return kParts > 1 && column >= gap_start ? column + gap_length : column;
  }

  INLINE void keep_steps(Range kept) {
    first += kept.start * (is_listed() ? 1 : kTileColumns);
    steps = kept.end - kept.start;
  }

  // False if the dense mask is known to show that whole tile.
  INLINE bool reads_mask(int step) const { return !(kListsMask && list && __ldg(list + first + in_order(step)) & 1); }

  INLINE bool is_listed() const { return kSparse || (kListsMask && list); }
  INLINE int in_order(int step) const { return kLastTileFirst ? (step ? step : steps) - 1 : step; }
  INLINE Range real_queries() const { return kOwnsKeys ? real.columns : real.rows; }

  INLINE Corner corner(int column) const {
    return kOwnsKeys ? Corner{batch, head, column, row} : Corner{batch, head, row, column};
  }
};

template <int kTileRows, int kTileColumns>
struct WorkTileInfo {
  WorkTile<kTileColumns> work;
  Range ranges[kParts][kTileRows];

  template <int kColumns>
  INLINE RowMask<kColumns> row_mask(int warp_row) const {
    RowMask<kColumns> mask;
    CUTE_UNROLL for (int n = 0; n < 2 * kParts; ++n) mask.ranges[n / 2][n % 2] =
        ranges[n / 2][warp_row + fragment_row(n % 2)];
    return mask;
  }

  // Called by a whole warp, which all get the work tile back. It visits the tiles that any row sees.
  INLINE WorkTile<kTileColumns> fill(const TileScheduler& scheduler, const Visibility& visibility, int index,
                                     int member = 0) {
    WorkTile<kTileColumns> next = whole(scheduler, visibility, scheduler.locate(index), member);
    next.index = index;
    if (scheduler.splits.value > 1) {
      const int share = scheduler.splits.divide(next.steps + scheduler.splits.value - 1).quotient;
      const int skipped = min(next.steps, next.split * share);
      next.keep_steps({skipped, min(skipped + share, next.steps)});
    }
    if (lane() == 0) work = next;
    return next;
  }

  INLINE WorkTile<kTileColumns> fill(const TileScheduler& scheduler, const Visibility& visibility,
                                     const Segment& segment) {
    const int head = segment.unit / scheduler.row_tiles, rank = segment.unit % scheduler.row_tiles;
    WorkTile<kTileColumns> next = whole(scheduler, visibility, {segment.batch, head, rank, segment.split});
    next.keep_steps(segment.of(next.steps));
    next.first_slot = segment.first_slot, next.splits = segment.splits;
    if (lane() == 0) work = next;
    return next;
  }

 private:
  // A bundle's members take their rows in the order of its first head.
  INLINE WorkTile<kTileColumns> whole(const TileScheduler& scheduler, const Visibility& visibility,
                                      TileScheduler::Place place, int member = 0) {
    const auto [batch, head, rank, split] = place;
    const Intervals& intervals = visibility.intervals;
    WorkTile<kTileColumns> next = {batch, head + member};
    next.row = kTileRows * row_tile(visibility.blocks, batch, head, kOwnsKeys ? scheduler.first_rank + rank : rank,
                                    scheduler.row_tiles);
    next.key_head = scheduler.heads_per_key_head.divide(head).quotient;
    next.split = split;
    next.real = intervals.sample(batch);

    Range parts[kParts], seen;
    CUTE_UNROLL for (int part = 0; part < kParts; ++part) {
      parts[part] = fill_part(intervals, next, part);
      seen = part ? hull(seen, parts[part]) : parts[0];
    }
    if (!seen.is_empty()) {
      if (kSparse || (kListsMask && visibility.blocks.counts)) visit_listed(next, visibility.blocks, seen);
      else visit_all(next, seen, parts);
    }
    return next;
  }

  static INLINE Range hull(Range a, Range b) { return {min(a.start, b.start), max(a.end, b.end)}; }

  // Returns the hull of the rows' intervals.
  INLINE Range fill_part(const Intervals& intervals, const WorkTile<kTileColumns>& next, int part) {
    Range seen = {intervals.column_count, 0};
    auto note = [&](int row, Range columns) {
      ranges[part][row] = columns;
      if (!columns.is_empty()) seen = hull(seen, columns);
    };
    // Straight code, since short work tiles wait for this.
    if (kParts == 1 && kTileRows % 32 == 0 && intervals.is_band()) {
      CUTE_UNROLL for (int row = 0; row < kTileRows; row += 32)
          note(row + lane(), intervals.band_of(next.real, next.row + row + lane()));
    } else {
      CUTE_NO_UNROLL for (int row = lane(); row < kTileRows; row += 32)
          note(row, intervals.columns_of(next.real, next.batch, next.row + row, part));
    }
    return {__reduce_min_sync(kWholeWarp, seen.start), __reduce_max_sync(kWholeWarp, seen.end)};
  }

  // Under a causal mask the last queries and the first keys have the most to do.
  static INLINE int row_tile(const Blocks& blocks, int batch, int head, unsigned rank, int tiles) {
    if constexpr (!kSparse && kParts > 1 && !kOwnsKeys) return rank ? tiles - rank : 0;
    if constexpr (!kSparse) return kOwnsKeys ? rank : tiles - 1 - rank;
    const unsigned per_block = blocks.listed_height / kTileRows;
    return blocks.order[blocks.layout_index(batch, head) * blocks.listed_rows + rank / per_block] * per_block +
           rank % per_block;
  }

  // Planes and dropout need tiles that start at multiples of 16. Row statistics and 8-bit keys lie in whole tiles.
  static INLINE void visit_all(WorkTile<kTileColumns>& work, Range seen, const Range (&parts)[kParts]) {
    constexpr int kAlignment = kOwnsKeys || WHOLE_TILES ? kTileColumns : 16;
    work.first = seen.start / kAlignment * kAlignment;
    auto tiles_up_to = [&](int end) { return (end - work.first + kTileColumns - 1) / kTileColumns; };
    if constexpr (kParts > 1) {
      const Range gap = widest_gap(parts, seen);
      work.gap_start = work.first + tiles_up_to(gap.start) * kTileColumns;
      work.gap_length = max(0, gap.end / kAlignment * kAlignment - work.gap_start);
    }
    work.steps = tiles_up_to(seen.end - work.gap_length);
  }

  static INLINE Range widest_gap(const Range (&parts)[kParts], Range seen) {
    Range widest = {seen.end, seen.end};
    CUTE_UNROLL for (const Range& before : parts) {
      Range gap = {before.end, seen.end};
      CUTE_UNROLL for (const Range& part : parts) if (part.end > gap.start) gap.end = min(gap.end, part.start);
      if (!before.is_empty() && gap.end - gap.start > widest.end - widest.start) widest = gap;
    }
    return widest;
  }

  // The list ascends, so its tiles inside the interval are those between two counts.
  static INLINE void visit_listed(WorkTile<kTileColumns>& work, const Blocks& blocks, Range seen) {
    const int64_t list_row =
        blocks.layout_index(work.batch, work.head) * blocks.listed_rows + work.row / blocks.listed_height;
    const int count = blocks.counts[list_row], per_block = blocks.listed_width / kTileColumns;
    const Range tiles = {seen.start / kTileColumns, (seen.end + kTileColumns - 1) / kTileColumns};
    work.list = blocks.indices + list_row * blocks.listed_columns;
    work.tiles_per_block = per_block;
    Range places = {0, 0};
    CUTE_NO_UNROLL for (int entry = lane(); entry < count; entry += 32) {
      const Range inside = tiles.relative_to((__ldg(work.list + entry) >> kListsMask) * per_block);
      places = {places.start + clamp(inside.start, 0, per_block), places.end + clamp(inside.end, 0, per_block)};
    }
    work.first = __reduce_add_sync(kWholeWarp, places.start);
    work.steps = __reduce_add_sync(kWholeWarp, places.end) - work.first;
  }
};
