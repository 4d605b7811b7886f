// What the backward pass keeps per query row between its launches.
#pragma once
#include "../common/fragment.cuh"

// For 16 rows. weight = exp2((score - row_max) * scale * log2(e) - shift), and d score = weight * (d weight - delta).
struct alignas(16) RowStatistics {
  float shift[16];  // +inf for a row that sees no key
  float delta[16];
  float row_max[16];  // 0, unless the row's is too large to fold into the shift
#if HAS_BIAS
  float bias_shift[16];
#endif
};

struct Workspace {
  RowStatistics* statistics;            // (batch * heads, statistics_blocks), padded to whole query tiles
  float* query_sums;                    // dQ before scaling, in float32; null if a kernel of its own computes dQ
  int statistics_blocks, query_blocks;  // of 16 rows, per head
  int query_columns;

  // dQ lies in 16x8 pieces in the order of the accumulator's registers, so that a warp's additions are contiguous.
  INLINE float* query_piece(int batch_head, int query, int column) const {
    return query_sums + (int64_t(batch_head) * query_blocks + query / 16) * 16 * query_columns + column * 16;
  }
  // Element i lies at the thread's base plus a step. Hopper adds a thread's four values with one instruction.
  static INLINE int base_in_piece() { return lane() * (HOPPER ? 4 : 1); }
  static INLINE constexpr int step_in_piece(int i) { return HOPPER ? i / 4 * 128 + i % 4 : i * 32; }

  template <int N>
  INLINE void add_to_query(const float (&fragment)[N], int batch_head, int query, int column) const {
    if (query / 16 >= query_blocks) return;
    float* const base = query_piece(batch_head, query, column) + base_in_piece();
    CUTE_UNROLL for (int i = 0; i < N; i += HOPPER ? 4 : 1) {
#if HOPPER
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(base + step_in_piece(i)), "f"(fragment[i]),
                   "f"(fragment[i + 1]), "f"(fragment[i + 2]), "f"(fragment[i + 3]));
#else
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(base + step_in_piece(i)), "f"(fragment[i]));
#endif
    }
  }
};
