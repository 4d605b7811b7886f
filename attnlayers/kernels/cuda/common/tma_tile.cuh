// A tile of 16-bit elements in shared memory, as the TMA unit writes it and wgmma reads it.
#pragma once
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "fragment.cuh"
#include "pipeline.cuh"

struct alignas(64) TensorMap {
  uint64_t opaque[16];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// The columns are cut into slabs of one swizzle span, and each slab holds all the rows.
template <int kRows, int kColumns, int kSlab>
struct alignas(1024) Tile {
  static constexpr int kHeight = kRows, kSlabs = (kColumns + kSlab - 1) / kSlab;
  static constexpr int kRowBytes = 2 * kSlab, kSlabBytes = kRows * kRowBytes;

  char slabs[kSlabs][kSlabBytes];

  // Called by one warp. What lies beyond the tensor arrives as zeros.
  INLINE void load(const TensorMap& map, Barrier& landed, int batch, int head, int row, int column = 0) {
    if (!cute::elect_one_sync()) return;
    landed.arrive_and_expect_tx(sizeof(slabs));
    load_box(0, map, landed, batch, head, row, column);
  }

  // Likewise in pieces of kPiece rows. Lane n loads piece n, from a place of its own.
  template <int kPiece>
  INLINE void load_pieces(const TensorMap& map, Barrier& landed, int batch, int head, int row) {
    if (lane() == 0) landed.arrive_and_expect_tx(sizeof(slabs));
    __syncwarp();
    if (lane() < kRows / kPiece) load_box(lane() * kPiece, map, landed, batch, head, row, 0);
    __syncwarp();
  }

  // Called by one warp. The swizzle moves data only within a row.
  INLINE void zero_rows_outside(Range kept) {
    zero_rows(0, clamp(kept.start, 0, kRows));
    zero_rows(clamp(kept.end, 0, kRows), kRows);
    cutlass::arch::fence_view_async_shared();
  }

  // Writes a warp's 16 rows. The writer must fence before wgmma reads them.
  template <int N>
  INLINE void store(const uint32_t (&operand)[N], int first_row, int first_column) {
    static_assert(kSlab == 64);
    const int row = first_row + lane() % 16;
    CUTE_UNROLL for (int i = 0; i < N; i += 4) {
      const unsigned piece = first_column / 8 + i / 2 + lane() / 16;
      char* target = slabs[piece / 8] + row * kRowBytes + (piece % 8 ^ lane() % 8) * 16;
      cute::SM90_U32x4_STSM_N::copy(operand[i], operand[i + 1], operand[i + 2], operand[i + 3],
                                    *reinterpret_cast<cute::uint128_t*>(target));
    }
  }

  // The tile as an operand of wgmma. Each gives the descriptor of the 16 columns or rows from `depth` on.
  INLINE auto summed_over_columns(int first_row = 0) const {
    return [start = descriptor(slabs[0] + first_row * kRowBytes)](int depth) {
      return start + (depth / kSlab * kSlabBytes + depth % kSlab * 2) / 16;
    };
  }
  // `first_column` starts a slab.
  INLINE auto summed_over_rows(int first_column = 0) const {
    return [start = descriptor(slabs[first_column / kSlab])](int depth) { return start + depth * kRowBytes / 16; };
  }

 private:
  INLINE void load_box(int tile_row, const TensorMap& map, Barrier& landed, int batch, int head, int row, int column) {
    // With few queries each key is read once, and should not push anything out of L2.
    constexpr uint64_t kEvictFirst = 0x12F0000000000000, kEvictNormal = 0x1000000000000000;
    constexpr uint64_t kEviction = EVICTS_FIRST ? kEvictFirst : kEvictNormal;
    CUTE_UNROLL for (int slab = 0; slab < kSlabs; ++slab)
        cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&landed), kEviction,
                                     slabs[slab] + tile_row * kRowBytes, column + slab * kSlab, row, head, batch);
  }

  static INLINE uint64_t descriptor(const char* start) {
    constexpr uint64_t kSwizzle = kSlab == 64 ? 1 : kSlab == 32 ? 2 : 3;
    constexpr uint64_t kLayout = uint64_t(kSlabBytes / 16) << 16 | uint64_t(8 * kRowBytes / 16) << 32 | kSwizzle << 62;
    return kLayout | cute::cast_smem_ptr_to_uint(start) / 16;
  }

  INLINE void zero_rows(int start, int end) {
    CUTE_NO_UNROLL for (int at = start * kRowBytes + lane() * 16; at < end * kRowBytes; at += 32 * 16)
            CUTE_UNROLL for (int slab = 0; slab < kSlabs; ++slab) *
        reinterpret_cast<uint4*>(slabs[slab] + at) = {};
  }
};

// Loads tiles with zeros in place of their padding, since a weight of 0 does not stop a NaN. One warp uses it.
struct ZeroingLoader {
  Barrier& landed;
  unsigned turn = 0;

  template <class AnyTile>
  INLINE void load(AnyTile& tile, const TensorMap& map, Barrier& filled, int batch, int head, int row, Range real,
                   int length) {
    const bool has_padding = !real.covers(row, min(AnyTile::kHeight, length - row));
    load(tile, filled, has_padding, real.relative_to(row),
         [&](Barrier& barrier) { tile.load(map, barrier, batch, head, row); });
  }

  // start(barrier) starts the copy.
  template <class AnyTile, class Start>
  INLINE void load(AnyTile& tile, Barrier& filled, bool has_padding, Range kept, Start start) {
    start(has_padding ? landed : filled);
    if (!has_padding) return;
    landed.wait(turn++ & 1);
    tile.zero_rows_outside(kept);
    arrive_for_warp(filled);
  }
};
