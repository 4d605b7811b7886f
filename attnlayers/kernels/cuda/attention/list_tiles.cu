// Lists the tiles in which a bool mask shows anything, for the kernel that follows. A block takes one row of tiles.
// An entry is twice the tile's number, plus 1 if the mask shows all of it.
#include "../common/numerics.cuh"

struct Params {
  View mask;
  const char* mask_end;
  int *counts, *indices;
  int heads, listed_rows, listed_columns;
  int min_diagonal, max_diagonal;  // bounds on column - row, outside which nothing is listed
  int q_len, k_len, tile_q, tile_k, rows_are_keys;
  int piece_shift;  // 2 to this power of 16-byte pieces cover a tile's row
  int lanes;        // that share a tile: a power of 2, up to 32
};

constexpr unsigned kShows = 1, kHides = 2;
constexpr int kThreads = 1024, kBatch = 4;

INLINE unsigned nonzero_bytes(uint32_t word) { return __vsetne4(word, 0) * 0x01020408 >> 24; }

// What a tile holds, for all the lanes that share it.
INLINE unsigned scan(const Params& p, const Corner& corner) {
  const int rows = p.mask.row_stride ? min(p.tile_q, p.q_len - corner.query) : 1;
  const int width = min(p.tile_k, p.k_len - corner.key);
  const unsigned group = kWholeWarp >> 32 - p.lanes << (lane() & -p.lanes);
  const char* const origin = p.mask.row(corner.batch, corner.head, corner.query) + corner.key;
  unsigned found = 0;
  for (int first = 0; first < rows << p.piece_shift && found != (kShows | kHides); first += kBatch * p.lanes) {
    uint4 words[kBatch] = {};
    unsigned inside[kBatch];
    CUTE_UNROLL for (int n = 0; n < kBatch; ++n) {
      const int at = first + n * p.lanes + (lane() & p.lanes - 1), row = at >> p.piece_shift;
      const char* const start = origin + row * p.mask.row_stride;
      const int column = 16 * (at - (row << p.piece_shift)) - reinterpret_cast<uint64_t>(start) % 16;
      inside[n] = row < rows ? (1 << clamp(width - column, 0, 16)) - 1 & ~0u << max(-column, 0) : 0;
      if (inside[n] && start + column + 16 > p.mask_end) found = kShows | kHides;  // the last piece may be short
      else if (inside[n]) words[n] = *reinterpret_cast<const uint4*>(start + column);
    }
    CUTE_UNROLL for (int n = 0; n < kBatch; ++n) {
      const unsigned shown = nonzero_bytes(words[n].x) | nonzero_bytes(words[n].y) << 4 |
                             nonzero_bytes(words[n].z) << 8 | nonzero_bytes(words[n].w) << 12;
      found |= (shown & inside[n] ? kShows : 0) | (~shown & inside[n] ? kHides : 0);
    }
    found = __reduce_or_sync(group, found);
  }
  return found;
}

extern "C" __global__ __launch_bounds__(kThreads) void attnlayers_list_tiles(const __grid_constant__ Params p) {
  const int height = p.rows_are_keys ? p.tile_k : p.tile_q, width = p.rows_are_keys ? p.tile_q : p.tile_k;
  const int row = blockIdx.x % p.listed_rows * height, batch_head = blockIdx.x / p.listed_rows;
  const int batch = batch_head / p.heads, head = batch_head % p.heads;
  const Range tiles = {max(row + p.min_diagonal, 0) / width,
                       min((row + height + p.max_diagonal + width - 1) / width, p.listed_columns)};
  int* const list = p.indices + int64_t(blockIdx.x) * p.listed_columns;
  grid_dependency_wait();

  for (int tile = tiles.start + threadIdx.x / p.lanes; tile < tiles.end; tile += kThreads / p.lanes) {
    const int column = tile * width;
    const unsigned found = scan(p, {batch, head, p.rows_are_keys ? column : row, p.rows_are_keys ? row : column});
    if (threadIdx.x % p.lanes == 0) list[tile] = found;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  int count = 0;
  for (int first = tiles.start; first < tiles.end; first += 32) {
    const int tile = first + lane(), found = tile < tiles.end ? list[tile] : 0;
    const unsigned listed = __ballot_sync(kWholeWarp, found & kShows);
    if (found & kShows) list[count + __popc(listed & (1u << lane()) - 1)] = 2 * tile + (found == kShows);
    count += __popc(listed);
  }
  if (lane() == 0) p.counts[blockIdx.x] = count;
}
