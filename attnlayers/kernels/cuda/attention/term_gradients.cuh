// A position term's gradients. The table's is summed for each diagonal j - i, and the host folds those into its
// entries: here, all the diagonals beyond the table would add to one address.
#pragma once
#include "relative_keys.cuh"
#include "workspace.cuh"

constexpr bool kLearnsScalars = TERM_GRADIENT && kHasScalarTerm, kLearnsVectors = TERM_GRADIENT && kHasVectorTerm;

// Among those that compute.
INLINE int own_warp() { return uniform(threadIdx.x / 32 % WARPS); }

// Both are zeroed float32, (batch or 1, heads, slots). For deterministic sums each writer has a slot of its own.
struct TermGradients {
  View by_diagonal, by_query;  // a slot holds (diagonals, HEAD_DIM or 1), and the gate's (q_len)
  int first_diagonal, diagonals;
};

// Of a scalar term, from one warp's fragment whose rows are keys.
template <int kColumns>
struct ScalarGradients {
  static constexpr int kWidth = kColumns + 8;
  struct Scratch {
    alignas(16) float rows[WARPS][8][kWidth];
  };

  float (&rows)[8][kWidth];
  // A thread first adds up its two rows.
  float by_diagonal[kWidth / 4], by_query[kColumns / 4];

  template <class AnyScratch>
  INLINE explicit ScalarGradients(AnyScratch& scratch)
      : rows(reinterpret_cast<Scratch&>(scratch).rows[kLearnsScalars ? own_warp() : 0]) {
    CUTE_UNROLL for (float& sum : by_diagonal) sum = kNoAddend;
    CUTE_UNROLL for (float& sum : by_query) sum = kNoAddend;
  }

  INLINE void note(int i, float grad_entry, float grad_gate) {
    by_diagonal[2 * (i / 4 + 1 - half_of(i)) + i % 2] += grad_entry;
    by_query[2 * (i / 4) + i % 2] += grad_gate;
  }

  // Once the eight elements from `first` on are noted, the diagonals that they complete leave the registers.
  INLINE void post_block(int first) {
    post(by_diagonal, first / 2, first + 8 < kColumns / 2 ? first / 2 + 4 : kWidth / 4);
  }

  // `corner` is the fragment's.
  INLINE void add_to(const TermGradients& to, const Corner& corner, int rank, int q_len) {
    const int slot = rank * WARPS + own_warp();
    auto add = [&](const View& sums, int at, int count, float sum) {
      if (unsigned(at) < count)
        atomicAdd(reinterpret_cast<float*>(sums.row(corner.batch, corner.head, slot)) + at, sum);
    };
    const int highest = corner.key - corner.query + 15 - to.first_diagonal;
    sum_rows<1, kWidth>([&](int at, float sum) { add(to.by_diagonal, highest - at, to.diagonals, sum); });
    if constexpr (kIsGated) {
      post(by_query, 0, kColumns / 4);
      sum_rows<0, kColumns>([&](int at, float sum) { add(to.by_query, corner.query + at, q_len, sum); });
    }
  }

 private:
  INLINE void post(const float* own, int first, int end) {
    CUTE_UNROLL for (int n = first; n < end; n += 2) {
      reinterpret_cast<float2&>(rows[fragment_row(0)][fragment_column(2 * n)]) = {own[n], own[n + 1]};
    }
  }

  // Calls use(column, sum) over the warp's eight rows, each moved kSkew columns further left than the one before.
  template <int kSkew, int kPosted, class Use>
  INLINE void sum_rows(Use use) const {
    __syncwarp();
    CUTE_UNROLL for (int first = 0; first < kPosted + 7 * kSkew; first += 32) {
      const int column = first + lane();
      float sum = kNoAddend;
      CUTE_UNROLL for (int row = 0; row < 8; ++row) {
        const int from = column - kSkew * (7 - row);
        if (unsigned(from) < kPosted) sum += rows[row][from];
      }
      if (column < kPosted + 7 * kSkew) use(column, sum);
    }
    __syncwarp();
  }
};

// Of the term with vectors. The warps post the d logits skewed, and then share out two products with them.
template <int kTileQ, int kTileK>
struct VectorGradients {
  // Query i has key j in column j + 15 - i % 16. What is never posted stays 0.
  using Scratch = PaddedTile<kTileQ, kTileK + 16>;
  using Term = VectorTile<kTileQ, kTileK>;
  // A warp keeps some columns of 16 in every kTileQ diagonals.
  static constexpr int kQueryBlocks = kTileQ / 16, kSpans = kTileK / kTileQ + 1;
  static constexpr int kKeptColumns = kLearnsVectors && OWNS_KEYS ? HEAD_DIM * kQueryBlocks / WARPS : 8;
  static_assert(kKeptColumns % 8 == 0 && (!kLearnsVectors || !OWNS_KEYS || kTileK % kTileQ == 0));

  Fragment<kKeptColumns> sums[kSpans] = {};

  // d query = skewed d logits · table. It is summed in the workspace, after dQ if that is there.
  static INLINE void add_to_query(const Workspace& workspace, const Scratch& scratch, const Term& term, int batch_head,
                                  int first_query) {
    constexpr int kColumns = HEAD_DIM % 64 == 0 && HEAD_DIM / 64 * kQueryBlocks >= WARPS ? 64 : 32;
    CUTE_NO_UNROLL for (int piece = own_warp(); piece < HEAD_DIM / kColumns * kQueryBlocks; piece += WARPS) {
      const int query = piece % kQueryBlocks * 16, column = piece / kQueryBlocks * kColumns;
      Fragment<kColumns> grad_query[1] = {};
      add_tile_times<false, kTileK + 16>(grad_query, scratch, query, term.table.from(kTileQ - 16 - query, column), 0);
      workspace.add_to_query(grad_query[0], batch_head, first_query + query, ADDS_QUERY * HEAD_DIM + column);
    }
  }

  // d table = skewed d logitsᵀ · query. The next tile of queries meets all but kTileQ of these diagonals again, so if
  // that one `follows`, their sums stay in registers.
  INLINE void add_to_table(const TermGradients& to, const Scratch& scratch, const Term& term, const Corner& corner,
                           int slot, bool follows) {
    const int own_row = own_warp() % kQueryBlocks * 16, column = own_warp() / kQueryBlocks * kKeptColumns;
    const auto& posted = scratch.from(0, own_row);
    const auto& queries = term.queries.from(0, column);
#pragma unroll kElementBytes == 2 ? 16 : 1
    for (int query = 0; query < kTileQ; query += 16) {
      Operand<16> grad_logits[kSpans] = {};
      CUTE_UNROLL for (int span = 0; span < kSpans; ++span) {
        const int at = span * kTileQ - (kTileQ - 16 - query);
        if (unsigned(own_row + at) <= kTileK) posted.template fetch_block<true>(grad_logits[span], query, at);
      }
      add_times(sums, grad_logits, queries.from(query));
    }
    float* const table = reinterpret_cast<float*>(to.by_diagonal.row(corner.batch, corner.head, slot)) + column;
    const int first = corner.key - corner.query - (kTileQ - 1) + own_row - to.first_diagonal;
    CUTE_NO_UNROLL for (int span = kSpans - 1; span >= 0; --span) {
      add_rows(sums[kSpans - 1], table, first + span * kTileQ, to.diagonals);
      CUTE_UNROLL for (int i = 0; i < kKeptColumns / 2; ++i) {
        CUTE_UNROLL for (int n = kSpans - 1; n > 0; --n) sums[n][i] = sums[n - 1][i];
        sums[0][i] = 0;
      }
      if (follows) break;
    }
  }

 private:
  static INLINE void add_rows(const Fragment<kKeptColumns>& rows, float* table, int first_row, int row_count) {
    CUTE_UNROLL for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(half);
      if (unsigned(row) >= row_count) continue;
      float* const start = table + int64_t(row) * HEAD_DIM + fragment_column(0);
      CUTE_UNROLL for (int i = 2 * half; i < kKeptColumns / 2; i += 4) {
        float* const target = start + column_step(i);
#if __CUDA_ARCH__ >= 900
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(rows[i]), "f"(rows[i + 1]));
#else
        atomicAdd(target, rows[i]), atomicAdd(target + 1, rows[i + 1]);
#endif
      }
    }
  }
};
