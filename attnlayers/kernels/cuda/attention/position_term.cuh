// A position term adds query[i] · table[n] to a score, where n follows from the diagonal j - i. A tile of scores meets
// only kTileQ + kTileK - 1 diagonals, whose entries are staged beside the planes.
#pragma once
#include "padded_tile.cuh"

enum class Term {
  kNone,
  kSlope,  // -table[0] * |n|
  kScalars,
  kGatedScalars,  // this and the two before it are float32, and count as part of the bias
  kVectors,       // like the inputs; see relative_keys.cuh
};
constexpr Term kTerm = Term::TERM;
constexpr bool kIsGated = kTerm == Term::kGatedScalars, kHasScalarTable = kIsGated || kTerm == Term::kScalars;
constexpr bool kHasScalarTerm = kHasScalarTable || kTerm == Term::kSlope, kHasVectorTerm = kTerm == Term::kVectors;

struct PositionTerm {
  View table, query;
  const int64_t* offset;  // (batch or 1), or null
  int64_t center;
  int offset_stride, entries, dim;
  float ratio;  // of its scale to `Scoring::factor`

  // n on a diagonal, not yet clamped to the table. It is kept where adding any length cannot overflow.
  INLINE int entry(int batch, int diagonal) const {
    return clamp<int64_t>(center - (offset ? offset[batch * offset_stride] : 0) + diagonal, -(1 << 30), 1 << 30);
  }

  INLINE int first_entry(const Corner& corner, int tile_q) const {
    return entry(corner.batch, corner.key - corner.query - (tile_q - 1));
  }
};

struct NoTermTile {
  template <int kThreads>
  INLINE void stage(const PositionTerm&, const Corner&, Range, int) {}
};

// In these two, the score of a tile's query i and key j finds its entry at j - i + kTileQ - 1.
template <int kTileQ, int kTileK>
struct ScalarTile {
  alignas(16) float table[kTileQ + kTileK];
  float gates[kIsGated ? kTileQ : 4];

  template <int kThreads>
  INLINE void stage(const PositionTerm& term, const Corner& corner, Range real_queries, int thread) {
    auto copy = [&](float& target, const View& from, int row, bool is_real) {
      const float* source = reinterpret_cast<const float*>(from.row(corner.batch, corner.head, row));
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(*source, target, is_real);
    };
    const int first = term.first_entry(corner, kTileQ);
    CUTE_NO_UNROLL for (int at = thread; at < kTileQ + kTileK; at += kThreads)
        copy(table[at], term.table, clamp(first + at, 0, term.entries - 1), true);
    CUTE_NO_UNROLL for (int at = thread; kIsGated && at < kTileQ; at += kThreads)
        copy(gates[at], term.query, corner.query + at, real_queries.covers(corner.query + at, 1));
  }
};

template <int kTileQ, int kTileK>
struct VectorTile {
  PaddedTile<kTileQ + kTileK, HEAD_DIM> table;
  PaddedTile<OWNS_KEYS ? kTileQ : 1, HEAD_DIM> queries;  // a kernel that owns them keeps them in registers

  template <int kThreads>
  INLINE void stage(const PositionTerm& term, const Corner& corner, Range real_queries, int thread) {
    const int first = term.first_entry(corner, kTileQ);
    table.template gather<kThreads>(term.table, corner, term.dim, thread,
                                    [&](int row) { return clamp(first + row, 0, term.entries - 1); });
    if constexpr (OWNS_KEYS)
      queries.template gather<kThreads>(term.query, corner, term.dim, thread, [&](int row) {
        return real_queries.covers(corner.query + row, 1) ? corner.query + row : -1;
      });
  }
};

template <int kTileQ, int kTileK>
using TermTile = cute::conditional_t<kHasVectorTerm, VectorTile<kTileQ, kTileK>,
                                     cute::conditional_t<kHasScalarTable, ScalarTile<kTileQ, kTileK>, NoTermTile>>;

// Adding it changes nothing, so the compiler drops the addition.
constexpr float kNoAddend = -0.f;

// A scalar term within one head.
template <int kTileQ, int kTileK>
struct ScalarTerm {
  float slope;
  int shift;

  INLINE ScalarTerm(const PositionTerm& term, int batch, int head) {
    if constexpr (kTerm == Term::kSlope)
      slope = *reinterpret_cast<const float*>(term.table.row(batch, head, 0)), shift = term.entry(batch, 0);
  }

  // Goes by steps from a thread's first element. Elements on one diagonal share their load or their product.
  struct Reader {
    const float *table, *gates;
    float slope;
    int distance;

    // Beyond 2^24 a distance rounds. Where such keys may have weight, both passes must round it alike: kCareful.
    template <bool kCareful>
    INLINE float entry(int query_step, int key_step) const {
      const int step = key_step - query_step;
      if constexpr (kHasScalarTable) return table[step];
      const float own = kCareful ? float(distance + step) : float(distance) + step;
      return kHasScalarTerm ? __fmul_rn(-slope, fabsf(own)) : kNoAddend;
    }
    INLINE float gated(float value, int query_step) const {
      return kIsGated ? __fmul_rn(value, gates[query_step]) : value;
    }
    INLINE float at(int query_step, int key_step) const {
      return gated(entry<false>(query_step, key_step), query_step);
    }

    // No element of the thread's has more than this, if the slope is positive.
    INLINE float ceiling() const { return -slope * max(max(distance - 8, -distance - kTileK), 0); }

    // As for a bias tensor, the lowest float hides a key. That shows only in a row without a moderate bias.
    INLINE float hiding_at(int query_step, int key_step) const {
      const float value = gated(entry<true>(query_step, key_step), query_step);
      return kHasScalarTable ? F32::as_bias({value}).x : value;
    }
  };

  INLINE Reader reader(const TermTile<kTileQ, kTileK>& tile, const Corner& corner, int query, int key) const {
    if constexpr (kHasScalarTable) return {tile.table + (key - query + kTileQ - 1), tile.gates + query};
    if constexpr (kHasScalarTerm) return {nullptr, nullptr, slope, shift + (corner.key + key - corner.query - query)};
    return {};
  }
};
