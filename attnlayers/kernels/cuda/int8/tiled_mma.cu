// The product on mma.sync, for many tokens. A block takes one tile, and a warp a quarter of its tokens and half of its
// features. As in tiled.cu, the integer sums are rescaled in their registers, and the outliers' product is added.
#include <cute/arch/copy_sm75.hpp>

#include "mma.cuh"

constexpr int kFeatures = 128, kTokens = TILE_TOKENS, kFragments = kTokens / 64;

struct Params {
  Tokens tokens;
  Layer layer;
  Gathered gathered;
  int token_tiles;
};

// Rows of 128 bytes, whose pieces are swizzled over the banks. They hold a window's levels, or a step's outliers.
template <int kRows>
struct Tile {
  uint4 pieces[kRows][8];

  INLINE uint4& at(int row, int piece) { return pieces[row][piece ^ row % 8]; }

  // source(row, piece) is where each lies.
  template <class Source>
  INLINE void load(Source source) {
    CUTE_UNROLL for (int first = 0; first < kRows; first += THREADS / 8) {
      const int row = first + threadIdx.x / 8, piece = threadIdx.x % 8;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(&at(row, piece))),
                   "l"(source(row, piece)));
    }
  }

  INLINE void read(uint32_t (&words)[4], int row, int piece) {
    cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<cute::uint128_t&>(at(row, piece)), words[0], words[1], words[2],
                                  words[3]);
  }
};

struct Stage {
  Tile<kFeatures> weights;
  Tile<kTokens> tokens;
};

struct Block {
  const Params& p;
  Stage* stages;
  const TokenTile tile;
  const int first_feature;
  const int inlier_turns = p.tokens.padded_width / kWindow,
            turns = inlier_turns + kTerms * p.gathered.lists[tile.index].steps;
  const int warp = threadIdx.x / 32, warp_token = warp / 2 * 16 * kFragments, warp_feature = warp % 2 * 64;

  INLINE void load(int turn) const {
    Stage& stage = stages[turn % STAGES];
    auto token = [&](int row) { return min(tile.first + row, tile.end - 1); };
    auto weights = [&](int row) { return p.layer.row(tile.group, first_feature + row, p.tokens.width); };
    if (turn < inlier_turns) {
      // Beyond the width the levels are 0, so any weights will do.
      stage.weights.load(
          [&](int row, int piece) { return weights(row) + min(turn * kWindow + 16 * piece, p.tokens.width - 16); });
      stage.tokens.load(
          [&](int row, int piece) { return p.tokens.levels_at(token(row), turn * kWindow + 16 * piece); });
    } else if (turn < turns) {
      const int64_t term = (turn - inlier_turns) % kTerms, index = (turn - inlier_turns) / kTerms * Gathered::kStep;
      stage.tokens.load([&](int row, int piece) {
        return p.gathered.values + (term * p.tokens.count + token(row)) * p.tokens.padded_width + index + 8 * piece;
      });
      const int* list = p.gathered.columns + int64_t(tile.index) * p.tokens.padded_width + index;
      const int2 columns = reinterpret_cast<const int2*>(list)[lane()];
#pragma unroll 8
      for (int row = warp; row < kFeatures; row += THREADS / 32)
        reinterpret_cast<uint32_t*>(&stage.weights.at(row, lane() / 4))[lane() % 4] =
            weight_pair(__ldg(weights(row) + columns.x), __ldg(weights(row) + columns.y));
    }
    asm volatile("cp.async.commit_group;");
  }

  template <class Mma, class Sum>
  INLINE void multiply(int turn, Sum (&sums)[kFragments][32]) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    load(turn + STAGES - 1);
    Stage& stage = stages[turn % STAGES];
    CUTE_UNROLL for (int piece = 0; piece < 8; piece += 2) {
      uint32_t left[kFragments][4], right[4];
      CUTE_UNROLL for (int m = 0; m < kFragments; ++m)
          stage.tokens.read(left[m], warp_token + 16 * m + lane() % 16, piece + lane() / 16);
      CUTE_UNROLL for (int i = 0; i < 32; i += 8) {
        stage.weights.read(right, warp_feature + 2 * i + lane() / 16 * 8 + lane() % 8, piece + lane() / 8 % 2);
        CUTE_UNROLL for (int m = 0; m < kFragments; ++m) {
          mma<Mma>(sums[m] + i, left[m], right[0], right[1]);
          mma<Mma>(sums[m] + i + 4, left[m], right[2], right[3]);
        }
      }
    }
  }

  INLINE int token_of(int m, int half) const { return tile.first + warp_token + 16 * m + fragment_row(half); }

  INLINE void run() const {
    CUTE_NO_UNROLL for (int turn = 0; turn < STAGES - 1; ++turn) load(turn);
    uint32_t integers[kFragments][32] = {};
    CUTE_NO_UNROLL for (int turn = 0; turn < inlier_turns; ++turn) multiply<InlierMma>(turn, integers);
    Fragment<64> sums[kFragments];
    CUTE_UNROLL for (int m = 0; m < kFragments; ++m) {
      CUTE_UNROLL for (int i = 0; i < 32; ++i) sums[m][i] =
          int(integers[m][i]) * p.tokens.scales[token_of(m, half_of(i))];
    }
    CUTE_NO_UNROLL for (int turn = inlier_turns; turn < turns; ++turn) multiply<OutlierMma>(turn, sums);

    const int first = first_feature + warp_feature;
    CUTE_UNROLL for (int i = 0; i < 32; ++i) {
      const Affine affine = p.layer.affine(tile.group, first + fragment_column(i));
      CUTE_UNROLL for (auto& fragment : sums) fragment[i] = affine(fragment[i]);
    }
    CUTE_UNROLL for (int m = 0; m < kFragments; ++m) {
      CUTE_UNROLL for (int half = 0; half < 2; ++half) {
        const int token = token_of(m, half), columns = token < tile.end ? p.layer.features - first : 0;
        if (p.layer.features % 8 == 0) {
          store_row<Element>(sums[m], half, 1, reinterpret_cast<char*>(p.layer.output(token, first)), columns);
          continue;
        }
        CUTE_UNROLL for (int i = 0; i < 32; ++i) if (half_of(i) == half && fragment_column(i) < columns)
            p.layer.store(token, first + fragment_column(i), sums[m][i]);
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void attnlayers_int8_tiled_mma(const __grid_constant__ Params p) {
  static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);
  extern __shared__ __align__(128) char shared_bytes[];
  grid_dependency_wait();
  const int2 place = tile_in_bands(blockIdx.x, p.token_tiles, (p.layer.features + kFeatures - 1) / kFeatures);
  const TokenTile tile = p.tokens.tile(place.x, kTokens);
  if (tile.first < tile.end) Block{p, reinterpret_cast<Stage*>(shared_bytes), tile, place.y * kFeatures}.run();
}
