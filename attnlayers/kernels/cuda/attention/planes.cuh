// Planes are the tensors that broadcast to the scores: the bias and the dense mask.
//
// Their rows start wherever an odd length puts them, which the TMA unit refuses. So cp.async stages the
// aligned 16-byte pieces around each row, and the reader adds the row's own skew.
#pragma once
#include "../common/fragment.cuh"

// What a plane varies over, within one head.
enum class Varies { kAbsent, kByQuery, kByKey, kByBoth };

INLINE int skew_of(const char* address) { return reinterpret_cast<uint64_t>(address) % 16; }

INLINE void copy_piece(char* target, const char* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
               "l"(source)
               : "memory");
}

// A tensor's last piece may be short.
INLINE void copy_piece_up_to(char* target, const char* source, const char* end) {
  if (source + 16 <= end) return copy_piece(target, source);
  CUTE_NO_UNROLL for (; source < end; ++source, ++target)* target = *source;
}

// How a plane is read from shared memory. Pairs must be aligned.
enum class Reads { kPairs, kSingles, kEither };

template <class Stored, Varies kVaries, int kTileQ, int kTileK>
struct PlaneTile {
  using Bits = typename Stored::Bits;
  using Pair = typename Stored::Pair;
  static constexpr bool kPresent = kVaries != Varies::kAbsent;
  static constexpr int kRows = kVaries == Varies::kByBoth ? kTileQ : kVaries == Varies::kByKey ? 1 : 0;
  static constexpr int kRowBytes = kTileK * sizeof(Bits);
  // Room for the skew, which also moves neighbouring rows to different banks.
  static constexpr int kPitch = kRowBytes + (sizeof(Bits) == 4 ? 32 : 16);

  alignas(16) char bytes[kRows ? kRows * kPitch : 16];

  // Rows and keys beyond the tensor are left as they were: the intervals hide them.
  // Tiles start at multiples of 16 queries and keys, so a row's skew is the same in all of them.
  template <int kThreads>
  INLINE void stage(const View& plane, const char* end, const Corner& corner, int q_len, int k_len, int thread) {
    if constexpr (kRows > 0) {
      // A thread's rows lie a multiple of 16 bytes apart, so they share one skew.
      constexpr int kRowStep = kRows == 1 ? 1 : sizeof(Bits) == 1 ? 16 : 8, kLanes = kThreads / kRowStep;
      const int first_row = thread / kLanes;
      const char* start = plane.row(corner.batch, corner.head, corner.query + first_row) + corner.key * sizeof(Bits);
      const int skew = skew_of(start);
      const int wanted = skew + min(kTileK, k_len - corner.key) * sizeof(Bits);
      const int rows_left = q_len - corner.query - first_row;
      CUTE_NO_UNROLL for (int offset = thread % kLanes * 16; offset < wanted; offset += kLanes * 16) {
        const char* source = start - skew + offset;
        char* target = bytes + first_row * kPitch + offset;
        if (source + (min(rows_left, kRows) - 1) * plane.row_stride + 16 > end) {
          CUTE_NO_UNROLL for (int row = 0; row < min(rows_left, kRows); row += kRowStep)
              copy_piece_up_to(target + row * kPitch, source + row * plane.row_stride, end);
          continue;
        }
        CUTE_UNROLL for (int row = 0; row < kRows; row += kRowStep) {
          if (row < rows_left) copy_piece(target + row * kPitch, source);
          source += kRowStep * plane.row_stride;
          asm volatile("" : "+l"(source));  // else every row's address is hoisted into registers that a loader lacks
        }
      }
    }
  }

  // One value, for a kernel whose fragments may be transposed. The query is given in two parts, since the skew is
  // the same at every 16th row and the compiler can then share it.
  INLINE Bits at(const View& plane, const Corner& corner, int q_len, int query, int query_step, int key) const {
    if constexpr (kVaries == Varies::kByQuery) {
      return *reinterpret_cast<const Bits*>(
          plane.row(corner.batch, corner.head, min(corner.query + query + query_step, q_len - 1)));
    } else if constexpr (kRows == 1) {
      return *reinterpret_cast<const Bits*>(bytes + skew_of(plane.row(corner.batch, corner.head, 0)) +
                                            key * sizeof(Bits));
    } else {
      const int skew = skew_of(plane.row(corner.batch, corner.head, query + query_step % (sizeof(Bits) == 1 ? 16 : 8)));
      return *reinterpret_cast<const Bits*>(bytes + (query * kPitch + skew + key * int(sizeof(Bits))) +
                                            query_step * kPitch);
    }
  }

  // Where a thread finds its two rows; the same for every key tile.
  struct Reader {
    int offsets[2];
    Pair constants[2];
    bool pairs_aligned;

    INLINE Reader(const View& plane, const Corner& corner, int warp_row, int q_len) {
      CUTE_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = warp_row + fragment_row(half);
        if constexpr (kVaries == Varies::kByQuery) {
          const Bits value =
              *reinterpret_cast<const Bits*>(plane.row(corner.batch, corner.head, min(corner.query + row, q_len - 1)));
          constants[half] = Stored::join(value, value);
        } else if constexpr (kPresent) {
          const int staged_row = kRows == 1 ? 0 : row;
          offsets[half] = staged_row * kPitch +
                          skew_of(plane.row(corner.batch, corner.head, corner.query + staged_row)) +
                          fragment_column(0) * sizeof(Bits);
        }
      }
      pairs_aligned = kRows == 0 || (reinterpret_cast<uint64_t>(plane.data) | plane.batch_stride | plane.head_stride |
                                     plane.row_stride) %
                                            sizeof(Pair) ==
                                        0;
    }

    // The thread's n-th pair of a row.
    INLINE Pair pair(const PlaneTile& tile, int half, int n) const {
      if constexpr (kVaries == Varies::kByQuery) return constants[half];
      const Bits* values = reinterpret_cast<const Bits*>(tile.bytes + offsets[half]) + 8 * n;
      return Stored::join(values[0], values[1]);
    }

    // Calls apply(i, pair) with the plane's values for fragment elements i and i + 1.
    template <Reads kReads = Reads::kEither, class Apply>
    INLINE void for_each_pair(const PlaneTile& tile, Apply apply) const {
      if constexpr (kVaries == Varies::kByQuery) {
        CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 2) apply(i, constants[half_of(i)]);
      } else if (kReads == Reads::kPairs || (kReads == Reads::kEither && pairs_aligned)) {
        walk(tile, apply, [](const char* at) { return *reinterpret_cast<const Pair*>(at); });
      } else {
        walk(tile, apply, [](const char* at) {
          return Stored::join(reinterpret_cast<const Bits*>(at)[0], reinterpret_cast<const Bits*>(at)[1]);
        });
      }
    }

    template <class Apply, class Load>
    INLINE void walk(const PlaneTile& tile, Apply apply, Load load) const {
      CUTE_UNROLL for (int i = 0; i < kTileK / 2; i += 4) {
        const char* columns = tile.bytes + 2 * i * sizeof(Bits);
        const Pair upper = load(columns + offsets[0]);
        apply(i, upper);
        apply(i + 2, kRows == 1 ? upper : load(columns + offsets[1]));
      }
    }
  };
};
