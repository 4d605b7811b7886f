// The term with vectors, as in Transformer-XL. A warp multiplies its queries with the entries of all the diagonals that
// its scores meet, and skews the product by shuffles. That stays within the warp, so it is on mma.sync in every family.
#pragma once
#include "mma_sync.cuh"
#include "position_term.cuh"

// For a fragment whose rows are queries. Row r finds its column c in column c + 15 - r of the product.
template <int kTileQ, int kTileK>
struct RelativeByQuery {
  static constexpr int kDepth = HEAD_DIM * kElementBytes / 32;
  static constexpr bool kKeepsQueries = kHasVectorTerm && kElementBytes == 2;  // float32 reads them for each tile

  const char* sources[2];
  int row_bytes;
  Factor<Element> queries[kKeepsQueries ? kDepth : 1];

  INLINE RelativeByQuery(const PositionTerm& term, const Corner& corner, int warp_row, int q_len)
      : row_bytes(term.dim * kElementBytes) {
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const int row = min(corner.query + warp_row + fragment_row(half), q_len - 1);
      sources[half] = term.query.row(corner.batch, corner.head, row) + lane() % 4 * 4;
    }
    CUTE_UNROLL for (int depth = 0; kKeepsQueries && depth < kDepth; ++depth) queries[depth] = read_queries(depth);
  }

  INLINE Factor<Element> read_queries(int depth) const {
    Factor<Element> rows;
    CUTE_UNROLL for (int word = 0; word < 4; ++word) {
      const int byte = 32 * depth + word / 2 * 16;
      rows.words[word] = byte < row_bytes ? *reinterpret_cast<const uint32_t*>(sources[word % 2] + byte) : 0;
    }
    return rows;
  }

  // Calls use(i, the term of element i), for a fragment that starts at this query and key of the tile.
  template <int kColumns, class Use>
  INLINE void for_each(const VectorTile<kTileQ, kTileK>& tile, int query, int key, Use use) const {
    constexpr int kElements = kColumns / 2, kGroup = 32;  // a group's products are independent, and overlap
    const auto& entries = tile.table.from(key - query + kTileQ - 16);
    const int skew = 7 - fragment_row(0);
    Fragment<kColumns + 16> products[1] = {};
    CUTE_UNROLL for (int first = 0; first < kElements; first += kGroup) {
      const int end = min(first + kGroup, kElements);
#pragma unroll kKeepsQueries ? kDepth : 2
      for (int depth = 0; depth < kDepth; ++depth) {
        Factor<Element> rows[1] = {kKeepsQueries ? queries[depth] : read_queries(depth)}, columns;
        rows[0].prepare();
        CUTE_UNROLL for (int i = first ? first + 8 : 0; i < end + 8; i += 8) {
          entries.template read<false, false>(columns.words, 2 * i, 32 * depth);
          multiply_16_columns(products, i, rows, columns);
        }
      }
      CUTE_UNROLL for (int i = first; i < end; i += 2) {
        float pair[2];  // from an even and an odd column of the product
        CUTE_UNROLL for (int odd = 0; odd < 2; ++odd) {
          const float* sent = products[0] + i + odd + (half_of(i) ? 0 : 4);
          pair[odd] = __shfl_sync(kWholeWarp, fragment_column(odd) < skew ? sent[4] : sent[0],
                                  lane() + (skew + 1 - odd) / 2, 4);
        }
        use(i, skew & 1 ? pair[1] : pair[0]), use(i + 1, skew & 1 ? pair[0] : pair[1]);
      }
    }
  }
};

// For a fragment whose rows are keys. In each 16 columns, column c finds its row r in row r + 15 - c of the product.
template <int kTileQ, int kTileK>
struct RelativeByKey {
  INLINE RelativeByKey(const PositionTerm&, const Corner&, int, int) {}

  template <int kColumns, class Use>
  INLINE void for_each(const VectorTile<kTileQ, kTileK>& tile, int query, int key, Use use) const {
    const auto& entries = tile.table.from(key - query + kTileQ - kColumns);
    const auto& queries = tile.queries.from(query);
    CUTE_UNROLL for (int first = 0; first < kColumns / 2; first += 8) {
      __syncwarp();  // else ptxas starts later blocks early, and spills
      Fragment<16> products[2] = {};
      // One step at a time, as `RelativeByQuery` sums them.
      add_times_transposed<1>(products, entries, kColumns - 16 - 2 * first, queries, 2 * first);
      CUTE_UNROLL for (int i = 0; i < 8; ++i) {
        auto sent = [&](int eight_rows) { return products[eight_rows / 2][i / 4 * 4 + eight_rows % 2 * 2 + i % 2]; };
        const int skew = 7 - fragment_column(i % 2), eight_rows = half_of(i) + 1 - i / 4;
        use(first + i, __shfl_sync(kWholeWarp, fragment_row(0) < skew ? sent(eight_rows + 1) : sent(eight_rows),
                                   lane() + 4 * skew));
      }
    }
  }
};
