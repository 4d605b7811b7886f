// The product on mma.sync, for a few tokens: weights go straight from memory to registers, once.
// A thread takes 16 neighbouring columns of both operands, since the order within a sum is free.
#include "mma.cuh"

// A warp has FEATURE_TILES x TOKEN_TILES fragments. SPLITS warps lie along the width.
constexpr int kFeatures = 16 * FEATURE_TILES, kTokens = 8 * TOKEN_TILES;
constexpr int kChunkWidth = 4 * kPieceWidth;

struct Params {
  Tokens tokens;
  Layer layer;
  int token_tiles;
};

struct alignas(16) Bytes {
  uint32_t words[4];
};

// Weights are read once, and should not push the tokens out of L1.
INLINE Bytes stream(const int8_t* source) {
  Bytes bytes;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bytes.words[0]), "=r"(bytes.words[1]), "=r"(bytes.words[2]), "=r"(bytes.words[3])
               : "l"(source));
  return bytes;
}

struct Chunk {
  Bytes weights[FEATURE_TILES][2] = {}, levels[TOKEN_TILES] = {};
  uint32_t outlier_bits[TOKEN_TILES] = {};

  INLINE void load(const Params& p, const TokenTile& tile, int feature, int token, int column) {
    if (column >= p.tokens.width) return;
    CUTE_UNROLL for (int i = 0; i < 2 * FEATURE_TILES; ++i) weights[i / 2][i % 2] =
        stream(p.layer.row(tile.group, feature + 8 * i, p.tokens.width) + column);
    CUTE_UNROLL for (int j = 0; j < TOKEN_TILES; ++j) {
      if (token + 8 * j >= tile.end) continue;
      levels[j] = *reinterpret_cast<const Bytes*>(p.tokens.levels_at(token + 8 * j, column));
      outlier_bits[j] = *p.tokens.bits_at(token + 8 * j, column);
    }
  }
};

struct Sums {
  uint32_t inliers[FEATURE_TILES][TOKEN_TILES][4] = {};
  float outliers[FEATURE_TILES][TOKEN_TILES][4] = {};

  INLINE void add_inliers(const Chunk& chunk) {
    CUTE_UNROLL for (int word = 0; word < 4; word += 2) {
      CUTE_UNROLL for (int i = 0; i < FEATURE_TILES; ++i) {
        const uint32_t *upper = chunk.weights[i][0].words + word, *lower = chunk.weights[i][1].words + word;
        CUTE_UNROLL for (int j = 0; j < TOKEN_TILES; ++j)
            mma<InlierMma>(inliers[i][j], {upper[0], lower[0], upper[1], lower[1]}, chunk.levels[j].words[word],
                           chunk.levels[j].words[word + 1]);
      }
    }
  }

  // The weights are in registers already, so a chunk with outliers costs no second read of them.
  INLINE void add_outliers(const Chunk& chunk, const Tokens& tokens, int token, int column) {
    uint32_t any_bits = 0;
    CUTE_UNROLL for (uint32_t bits : chunk.outlier_bits) any_bits |= bits;
    if (!__any_sync(kWholeWarp, any_bits)) return;

    Piece pieces[TOKEN_TILES] = {};
    CUTE_UNROLL for (int j = 0; j < TOKEN_TILES; ++j) if (chunk.outlier_bits[j]) pieces[j] =
        tokens.piece(token + 8 * j, column);
    CUTE_UNROLL for (int word = 0; word < 4; ++word) {
      uint32_t left[FEATURE_TILES][4];
      CUTE_UNROLL for (int i = 0; i < 4 * FEATURE_TILES; ++i) left[i / 4][i % 4] =
          weight_pair_in(chunk.weights[i / 4][i % 2].words[word], half_of(i));
      CUTE_UNROLL for (int j = 0; j < TOKEN_TILES; ++j) {
        auto only_outliers = [&](int pair) {
          const float2 values = Element::unpack(pieces[j].pairs[pair]);
          const uint32_t bits = chunk.outlier_bits[j] >> 2 * pair;
          return float2{bits & 1 ? values.x : 0, bits & 2 ? values.y : 0};
        };
        float2 low = only_outliers(2 * word), high = only_outliers(2 * word + 1);
        CUTE_UNROLL for (int term = 0; term < kTerms; ++term) {
          const uint32_t low_term = take_term(low), high_term = take_term(high);
          CUTE_UNROLL for (int i = 0; i < FEATURE_TILES; ++i)
              mma<OutlierMma>(outliers[i][j], left[i], low_term, high_term);
        }
      }
    }
  }
};

// Integers add up exactly in any order. Floats get a slot for each split, so that results repeat.
struct Totals {
  static constexpr int kPitch = kFeatures + 4;  // spreads a fragment over the banks
  int inliers[kTokens][kPitch];
  float outliers[SPLITS][kTokens][kPitch];

  INLINE void clear() {
    for (int at = threadIdx.x; at < kTokens * kPitch; at += THREADS) inliers[at / kPitch][at % kPitch] = 0;
  }

  INLINE void add(const Sums& sums, int split) {
    CUTE_UNROLL for (int i = 0; i < FEATURE_TILES; ++i) {
      CUTE_UNROLL for (int j = 0; j < 4 * TOKEN_TILES; ++j) {
        const int feature = 16 * i + fragment_row(half_of(j)), token = fragment_column(j);
        atomicAdd(&inliers[token][feature], int(sums.inliers[i][j / 4][j % 4]));
        outliers[split][token][feature] = sums.outliers[i][j / 4][j % 4];
      }
    }
  }

  INLINE float sum(int token, int feature, float scale) const {
    float total = __fmul_rn(inliers[token][feature], scale);
    CUTE_UNROLL for (int split = 0; split < SPLITS; ++split) total += outliers[split][token][feature];
    return total;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attnlayers_int8_streaming(
    const __grid_constant__ Params p) {
  __shared__ Totals totals;
  // The kernel before this one only quantises, and lets this one start once all earlier work is done.
  const TokenTile tile = p.tokens.tile(blockIdx.x % p.token_tiles, kTokens);
  if (tile.first >= tile.end) return grid_dependency_wait();
  const int first_token = tile.first, first_feature = blockIdx.x / p.token_tiles * kFeatures;
  const int split = uniform(threadIdx.x / 32);
  const Affine affine = p.layer.affine(tile.group, first_feature + threadIdx.x % kFeatures);
  totals.clear();
  __syncthreads();
  grid_dependency_wait();

  const int feature = first_feature + lane() / 4, token = first_token + lane() / 4;
  Sums sums;
  constexpr int kStepWidth = CHUNKS * kChunkWidth;
  CUTE_NO_UNROLL for (int start = split * kStepWidth; start < p.tokens.width; start += SPLITS * kStepWidth) {
    const int column = start + lane() % 4 * kPieceWidth;
    Chunk chunks[CHUNKS];
    CUTE_UNROLL for (int c = 0; c < CHUNKS; ++c) chunks[c].load(p, tile, feature, token, column + c * kChunkWidth);
    CUTE_UNROLL for (int c = 0; c < CHUNKS; ++c) sums.add_inliers(chunks[c]);
    CUTE_UNROLL for (int c = 0; c < CHUNKS; ++c)
        sums.add_outliers(chunks[c], p.tokens, token, column + c * kChunkWidth);
  }
  totals.add(sums, split);
  __syncthreads();

  static_assert(THREADS % kFeatures == 0);
  const int column = threadIdx.x % kFeatures;
  if (first_feature + column >= p.layer.features) return;
  for (int row = threadIdx.x / kFeatures; row < tile.end - first_token; row += THREADS / kFeatures)
    p.layer.store(first_token + row, first_feature + column,
                  affine(totals.sum(row, column, p.tokens.scales[first_token + row])));
}
