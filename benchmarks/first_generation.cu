// Attention with FlashAttention's first idea alone: tiles in shared memory and an online softmax, so that no score
// reaches global memory. It has no tensor cores and no asynchronous copies; every product is a float32 FMA.
//
// A block owns a tile of one head's queries. A team of neighbouring lanes shares a few of those rows, and each lane
// keeps a small patch of their scores and outputs in registers, so that a value read from shared memory is used often.
#include <cuda_fp16.h>

constexpr int kTeamLanes = 8, kTeams = THREADS / kTeamLanes;
constexpr int kRows = TILE_Q / kTeams, kKeys = TILE_K / kTeamLanes, kColumns = HEAD_DIM / kTeamLanes;  // of one lane
static_assert(TILE_Q % kTeams == 0 && TILE_K % kTeamLanes == 0 && HEAD_DIM % kTeamLanes == 0);

// Tensors are contiguous (batch * heads, length, HEAD_DIM).
struct Params {
  const half *query, *key, *value;
  half* out;
  int q_len, k_len, causal;
  float scale;
};

// The padding starts neighbouring rows in different banks.
struct Tiles {
  float query[TILE_Q][HEAD_DIM + PADDING], key[TILE_K][HEAD_DIM + PADDING], value[TILE_K][HEAD_DIM + PADDING];
  float weights[TILE_Q][TILE_K + PADDING];
};
static_assert(sizeof(Tiles) == SHARED_BYTES);

// Rows past `length` become zeros.
template <int kTileRows>
__device__ void load_tile(float (&tile)[kTileRows][HEAD_DIM + PADDING], const half* head, int first, int length) {
  const half2* pairs = reinterpret_cast<const half2*>(head + size_t(first) * HEAD_DIM);
#pragma unroll 8
  for (int pair = threadIdx.x; pair < kTileRows * HEAD_DIM / 2; pair += THREADS) {
    const int row = 2 * pair / HEAD_DIM, column = 2 * pair % HEAD_DIM;
    const float2 wide = first + row < length ? __half22float2(pairs[pair]) : float2{};
    tile[row][column] = wide.x, tile[row][column + 1] = wide.y;
  }
}

__device__ float team_max(float x) {
  for (int distance = 1; distance < kTeamLanes; distance *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

__device__ float team_sum(float x) {
  for (int distance = 1; distance < kTeamLanes; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

// Without the second bound, the compiler spills registers to fit more blocks.
extern "C" __global__ __launch_bounds__(THREADS, 1) void first_generation(const Params p) {
  extern __shared__ __align__(16) float shared[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(shared);
  const float minus_infinity = __int_as_float(0xff800000);
  const int team = threadIdx.x / kTeamLanes, lane = threadIdx.x % kTeamLanes;
  auto row = [&](int i) { return team + i * kTeams; };
  auto column = [&](int j) { return lane + j * kTeamLanes; };

  const int query_tiles = (p.q_len + TILE_Q - 1) / TILE_Q, first_query = blockIdx.x % query_tiles * TILE_Q;
  const size_t head = blockIdx.x / query_tiles;
  const size_t query_offset = head * p.q_len * HEAD_DIM, key_offset = head * p.k_len * HEAD_DIM;
  auto keys_seen_by = [&](int query) { return p.causal ? min(query + 1, p.k_len) : p.k_len; };

  float peak[kRows], total[kRows] = {}, out[kRows][kColumns] = {};
  for (int i = 0; i < kRows; ++i) peak[i] = minus_infinity;
  load_tile(tiles.query, p.query + query_offset, first_query, p.q_len);

  for (int first_key = 0; first_key < keys_seen_by(first_query + TILE_Q - 1); first_key += TILE_K) {
    load_tile(tiles.key, p.key + key_offset, first_key, p.k_len);
    load_tile(tiles.value, p.value + key_offset, first_key, p.k_len);
    __syncthreads();

    float scores[kRows][kKeys] = {};
#pragma unroll 8
    for (int dim = 0; dim < HEAD_DIM; ++dim)
      for (int i = 0; i < kRows; ++i)
        for (int j = 0; j < kKeys; ++j) scores[i][j] += tiles.query[row(i)][dim] * tiles.key[column(j)][dim];

    // Every row sees key 0, so its peak is finite from the first tile on.
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float top = peak[i];
      for (int j = 0; j < kKeys; ++j) {
        const bool is_visible = first_key + column(j) < keys_seen_by(first_query + row(i));
        scores[i][j] = is_visible ? scores[i][j] * p.scale : minus_infinity;
        top = fmaxf(top, scores[i][j]);
      }
      top = team_max(top);
      const float correction = __expf(peak[i] - top);
      peak[i] = top, total[i] *= correction;
      for (int j = 0; j < kColumns; ++j) out[i][j] *= correction;
      for (int j = 0; j < kKeys; ++j) {
        const float weight = __expf(scores[i][j] - top);
        tiles.weights[row(i)][column(j)] = weight, total[i] += weight;
      }
    }
    __syncwarp();  // a team reads only the weights that it wrote

#pragma unroll 8
    for (int key = 0; key < TILE_K; ++key)
      for (int i = 0; i < kRows; ++i)
        for (int j = 0; j < kColumns; ++j) out[i][j] += tiles.weights[row(i)][key] * tiles.value[key][column(j)];
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float factor = 1 / team_sum(total[i]);
    const int query = first_query + row(i);
    if (query >= p.q_len) continue;
    half* to = p.out + query_offset + size_t(query) * HEAD_DIM;
    for (int j = 0; j < kColumns; ++j) to[column(j)] = __float2half(out[i][j] * factor);
  }
}
