// A tile in shared memory, as cp.async writes it and ldmatrix reads it.
#pragma once
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "../common/fragment.cuh"
#include "page_table.cuh"

INLINE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Any eight neighbouring rows lie in different banks: each row is padded to an odd number of 16-byte pieces, or else
// its pieces are swizzled. A swizzled tile has only `load`, `load_pages`, `read`, and `from` with no column.
template <int kRows, int kColumns, int kItemBytes = kElementBytes, bool kSwizzled = false>
struct PaddedTile {
  static constexpr int kRowBytes = kColumns * kItemBytes, kPitch = kSwizzled ? kRowBytes : kRowBytes + 16;
  static_assert(kSwizzled ? kPitch % 128 == 0 : kPitch / 16 % 2 == 1);
  static constexpr int kLanes = kRowBytes % 128 == 0 ? 8 : kRowBytes % 64 == 0 ? 4 : 2;  // that copy one row

  alignas(kSwizzled ? 128 : 16) char bytes[kRows * kPitch];

  // Called by the whole block. Rows outside `real` and columns from `dim` on arrive as zeros, and are never read.
  INLINE void load(const View& from, int batch, int head, int first_row, Range real, int dim) {
    constexpr int kRowStep = THREADS / kLanes;
    const int own_row = threadIdx.x / kLanes, own_offset = threadIdx.x % kLanes * 16;
    const Range kept = real.relative_to(first_row + own_row);
    const char* source = from.row(batch, head, first_row + own_row);
    // From sm100 on, sums with `own_offset` would be hoisted into registers that the widest kernels lack.
    constexpr bool kAvoidsSums = __CUDA_ARCH__ >= 1000;
    if (kAvoidsSums) asm("" : "+l"(source));
    source += own_offset;
    auto is_in_row = [&, width = dim * kElementBytes](int offset) {
      return kAvoidsSums ? offset < width - own_offset : own_offset + offset < width;
    };
    // Unrolled, float32's many copies would hoist more addresses than there are registers.
    constexpr bool kIsLong = kElementBytes == 4 && kColumns > 64;
#pragma unroll kIsLong ? 1 : kRows
    for (int row = 0; row < kRows; row += kRowStep, source += kRowStep * from.row_stride) {
      if (kRows % kRowStep && own_row + row >= kRows) break;
      CUTE_UNROLL for (int offset = 0; offset < kRowBytes; offset += kLanes * 16)
          cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
              *reinterpret_cast<const uint4*>(source + offset),
              *reinterpret_cast<uint4*>(bytes + (own_row + row) * kPitch + place(own_row + row, own_offset) + offset),
              is_in_row(offset) && kept.covers(row, 1));
    }
  }

  // Likewise from a pool of pages, with one look at the table for each piece of a page.
  INLINE void load_pages(const View& pool, const PageTable& table, int batch, int head, int first_row, Range real,
                         int dim) {
    constexpr int kRowStep = THREADS / kLanes, kStride = kRowStep < kPagePiece ? kPagePiece : kRowStep;
    const int own_row = threadIdx.x / kLanes, own_offset = threadIdx.x % kLanes * 16;
    const int width = dim * kItemBytes - own_offset;
    const Range kept = real.relative_to(first_row + own_row);
#pragma unroll kRowBytes> 256 ? 1 : kRows
    for (int piece = 0; piece < kRows; piece += kStride) {
      if (kRows % kStride && own_row + piece >= kRows) break;
      const Slot slot = table.locate(batch, first_row + own_row + piece);
      const char* source = pool.row(slot.page, head, slot.row) + own_offset;
      CUTE_UNROLL for (int row = 0; row < kStride; row += kRowStep, source += kRowStep * pool.row_stride)
          CUTE_UNROLL for (int offset = 0; offset < kRowBytes; offset += kLanes * 16)
              cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
                  *reinterpret_cast<const uint4*>(source + offset),
                  *reinterpret_cast<uint4*>(bytes + (own_row + piece + row) * kPitch +
                                            place(own_row + row, own_offset) + offset),
                  offset < width && kept.covers(piece + row, 1));
    }
  }

  // Likewise by any kThreads threads, with row r from `source_row(r)`, or zeros if that is negative.
  template <int kThreads, class SourceRow>
  INLINE void gather(const View& from, const Corner& corner, int dim, int thread, SourceRow source_row) {
    const int own_offset = thread % kLanes * 16, width = dim * kElementBytes - own_offset;
    const char* const head = from.row(corner.batch, corner.head, 0) + own_offset;
#pragma unroll kRowBytes> 128 ? 1 : 4
    for (int row = thread / kLanes; row < kRows; row += kThreads / kLanes) {
      const int source = source_row(row);
      CUTE_UNROLL for (int offset = 0; offset < kRowBytes; offset += kLanes * 16)
          cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
              *reinterpret_cast<const uint4*>(head + source * from.row_stride + offset),
              *reinterpret_cast<uint4*>(bytes + row * kPitch + own_offset + offset), offset < width && source >= 0);
    }
  }

  // The part from this corner on. Constant steps from there become the instructions' offsets, and take no registers.
  INLINE const PaddedTile& from(int row, int column = 0) const {
    return *reinterpret_cast<const PaddedTile*>(bytes + (row * kPitch + column * kItemBytes));
  }

  template <int kThreads>
  INLINE void zero(int thread) {
    CUTE_NO_UNROLL for (int piece = thread; piece < sizeof(bytes) / 16;
                        piece += kThreads) reinterpret_cast<uint4*>(bytes)[piece] = {};
  }

  // Writes a warp's 16 rows.
  template <int N>
  INLINE void store(const Pair (&operand)[N], int first_row, int first_column) {
    CUTE_UNROLL for (int n = 0; n < N; ++n) {
      const int row = first_row + fragment_row(half_of(2 * n)), column = first_column + fragment_column(2 * n);
      *reinterpret_cast<Pair*>(bytes + row * kPitch + column * kElementBytes) = operand[n];
    }
  }

  // Reads 16 rows by 32 bytes as four 8x8 matrices, which go down first if `kDownFirst`, else across.
  template <bool kDownFirst, bool kTransposed>
  INLINE void read(uint32_t* matrices, int row, int byte) const {
    const int own_row = kDownFirst ? lane() % 16 : lane() % 8 + lane() / 16 * 8;
    const int own_byte = (kDownFirst ? lane() / 16 : lane() / 8 % 2) * 16;
    const int moved = kSwizzled ? byte & 127 : 0;
    const auto& source = *reinterpret_cast<const cute::uint128_t*>(
        bytes + (own_row * kPitch + (place(lane(), own_byte) ^ moved)) + (row * kPitch + (byte ^ moved)));
    using Load = cute::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    Load::copy(source, matrices[0], matrices[1], matrices[2], matrices[3]);
  }

  // The 16x16 block from this corner on, or its transpose.
  template <bool kTransposed>
  INLINE void fetch_block(Operand<16>& operand, int row, int column) const {
    if constexpr (kElementBytes == 2) {
      read<!kTransposed, kTransposed>(reinterpret_cast<uint32_t*>(operand), row, 2 * column);
    } else {
      CUTE_UNROLL for (int i = 0; i < 8; ++i) {
        const int down = fragment_row(half_of(i)), across = fragment_column(i);
        reinterpret_cast<float*>(operand)[i] =
            __uint_as_float(kTransposed ? word(row + across, column + down) : word(row + down, column + across));
      }
    }
  }

  INLINE Element::Bits& element(int row, int column) {
    return reinterpret_cast<Element::Bits*>(bytes + row * kPitch)[column];
  }

  INLINE uint32_t word(int row, int column) const {
    return *reinterpret_cast<const uint32_t*>(bytes + row * kPitch + 4 * column);
  }

 private:
  // Where one of a row's first 128 bytes lies in it.
  static INLINE int place(unsigned row, int byte) { return kSwizzled ? byte ^ row % 8 * 16 : byte; }
};

// cp.async writes a padded row in twice the passes. A swizzle spares that but takes registers, so it is for wide heads,
// and for kernels that shared memory limits.
template <int kRows, int kColumns, bool kIsLimit = false>
using HeadTile = PaddedTile<kRows, kColumns, kElementBytes,
                            kElementBytes == 2 && kColumns % 64 == 0 && (kIsLimit || kColumns > 128)>;
