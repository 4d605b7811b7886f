// Which columns of the scores each row sees: an interval or a union of them, and optionally the blocks on a list.
// Rows are queries and columns are keys, except in a kernel that owns keys, which is given the transpose.
#pragma once
#include "../common/fragment.cuh"

constexpr bool kSparse = SPARSE;
constexpr bool kListsMask = LISTS_MASK;  // whether the lists, if there are any, come from list_tiles.cu
constexpr int kParts = UNION_PARTS;      // the most intervals of a row

// Bounds come from the user unchecked, so they are clamped on the way in. A null pointer leaves that side open.
struct Span {
  const int64_t *start, *end;
  INLINE bool is_open() const { return !start && !end; }
  INLINE Range read(int64_t start_at, int64_t end_at, int length) const {
    return {start ? int(clamp<int64_t>(start[start_at], 0, length)) : 0,
            end ? int(clamp<int64_t>(end[end_at], 0, length)) : length};
  }
};

// What is not padding.
struct Sample {
  Range columns, rows;
};

struct Intervals {
  Span columns, rows;  // (batch)
  Span per_row;        // (parts, batch or 1, period)
  int64_t start_part_stride, end_part_stride;
  int parts;
  int start_stride, end_stride;    // of per_row, between samples
  int min_diagonal, max_diagonal;  // bounds on column - row
  int row_count, column_count;
  int period, packed_heads;  // row_count is their product: grouped heads may share a tile

  INLINE Sample sample(int batch) const {
    if (columns.is_open() && rows.is_open()) return {{0, column_count}, {0, period}};
    return {columns.read(batch, batch, column_count), rows.read(batch, batch, period)};
  }

  // Whether `band_of` says all that `columns_of` does.
  INLINE bool is_band() const { return per_row.is_open() && packed_heads == 1; }

  INLINE Range band_of(const Sample& sample, int row) const {
    const int end = sample.rows.covers(row, 1) ? min(sample.columns.end, row + max_diagonal + 1) : 0;
    return {max(sample.columns.start, row + min_diagonal), end};
  }

  INLINE Range columns_of(const Sample& sample, int batch, int row, int part) const {
    if (row >= row_count || (part > 0 && part >= parts)) return {0, 0};
    if (row >= period) row %= period;
    const Range band = band_of(sample, row);
    const Range own = per_row.read(part * start_part_stride + int64_t(batch) * start_stride + row,
                                   part * end_part_stride + int64_t(batch) * end_stride + row, column_count);
    return {max(own.start, band.start), min(own.end, band.end)};
  }
};

struct Blocks {
  const int *counts, *indices, *order;  // per row of listed blocks: how many, which, and the rows fullest first
  const bool* layout;                   // null unless listed blocks may be visible in part only
  int batch_stride, head_stride;        // in whole layouts
  int listed_rows, listed_columns;      // how many listed blocks there are
  int listed_height, listed_width;      // and their size in tokens
  int layout_size, layout_row_stride, layout_column_stride;
  int layout_height, layout_width;  // a layout block's size in tokens

  INLINE int64_t layout_index(int batch, int head) const { return int64_t(batch) * batch_stride + head * head_stride; }
};

struct Visibility {
  Intervals intervals;
  Blocks blocks;

  INLINE bool reads_memory() const {
    return kSparse || kListsMask || !intervals.columns.is_open() || !intervals.rows.is_open() ||
           !intervals.per_row.is_open();
  }
};

// What a thread's two rows see of a fragment that is kColumns wide.
template <int kColumns>
struct RowMask {
  static_assert(kColumns < 256, "a row's bits must fit in 63");
  Range ranges[kParts][2];

  INLINE bool is_empty(int half) const {
    return !in_any_part(half, [](Range range) { return !range.is_empty(); });
  }

  // The same answer for the whole warp. Most tiles are seen whole, and pay for this test only.
  INLINE bool sees_all(const Blocks& blocks, int first_column) const {
    auto covers = [&](Range range) { return range.covers(first_column, kColumns); };
    const bool inside = in_any_part(0, covers) && in_any_part(1, covers);
    return __all_sync(kWholeWarp, inside) && !(kSparse && blocks.layout);
  }

  struct Bits {
    uint64_t rows[2];
    INLINE bool shows(int i) const {
      const int bit = i / 4 * 2 + i % 2;
      return uint32_t(rows[half_of(i)] >> bit / 32 * 32) & 1u << bit % 32;
    }
  };

  INLINE Bits bits(const Blocks& blocks, int batch, int head, int first_row, int first_column) const {
    Bits visible;
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      int last = 0;
      visible.rows[half] = 0;
      CUTE_UNROLL for (const auto& part : ranges) {
        const Range range = part[half].relative_to(first_column);
        if (kParts == 1 || (max(range.start, 0) < min(range.end, kColumns))) visible.rows[half] |= within(range);
        last = max(last, part[half].end);
      }
      if (!kSparse || !blocks.layout || !visible.rows[half]) continue;
      const bool* layout_row = blocks.layout + blocks.layout_index(batch, head) * blocks.layout_size +
                               (first_row + fragment_row(half)) / blocks.layout_height * blocks.layout_row_stride;
      const int width = blocks.layout_width, end = min(last, first_column + kColumns);
      CUTE_NO_UNROLL for (int block = first_column / width; block * width < end;
                          ++block) if (!layout_row[block * blocks.layout_column_stride]) visible.rows[half] &=
          ~within(Range{block * width, block * width + width}.relative_to(first_column));
    }
    return visible;
  }

  // In a union, where a few global rows make a whole tile walk everything, it returns false if the warp sees nothing.
  INLINE bool hide(Fragment<kColumns>& scores, const Blocks& blocks, int batch, int head, int first_row,
                   int first_column) const {
    if (sees_all(blocks, first_column)) return true;
    const Bits visible = bits(blocks, batch, head, first_row, first_column);
    if (kParts > 1 && !__any_sync(kWholeWarp, visible.rows[0] || visible.rows[1])) return false;
    CUTE_UNROLL for (int i = 0; i < kColumns / 2; ++i) if (!visible.shows(i)) scores[i] = minus_infinity();
    return true;
  }

 private:
  template <class Test>
  INLINE bool in_any_part(int half, Test test) const {
    bool passes = false;
    CUTE_UNROLL for (const auto& part : ranges) passes |= test(part[half]);
    return passes;
  }

  // One bit for each of this thread's columns that lies before `column`.
  static INLINE uint64_t before(int column) {
    column = clamp(column, 0, kColumns);
    return (1ull << (column / 8 * 2 + clamp(column % 8 - lane() % 4 * 2, 0, 2))) - 1;
  }
  static INLINE uint64_t within(Range range) { return before(range.end) & ~before(range.start); }
};
