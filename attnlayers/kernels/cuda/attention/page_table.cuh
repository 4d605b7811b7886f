// Where a sample's keys lie in a pool of pages, (pages, heads, page size, dim).
#pragma once
#include "divisor.cuh"

constexpr int kPagePiece = 16;  // tiles start at multiples of it, and so many keys always share a page

struct Slot {
  int page, row;
};

struct PageTable {
  const int* entries;  // (batch, columns). If null, sample b has page b alone.
  int stride, columns, pages;
  Divisor page_size;  // a multiple of kPagePiece, unless there is one column

  // Entries come from the user unchecked, so they are clamped.
  INLINE Slot locate(int batch, int key) const {
    if (!entries) return {batch, key};
    const auto [column, row] = page_size.divide(key);
    return {clamp(entries[int64_t(batch) * stride + min(column, columns - 1)], 0, pages - 1), row};
  }
};
