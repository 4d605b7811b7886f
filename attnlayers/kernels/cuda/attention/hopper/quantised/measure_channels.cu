// Finds each sequence's `Channel`s. A block takes 32 channels of the sequences that start in its tile of keys.
#include "quantised.cuh"

struct Params {
  Source key, value;
  Quantised quantised;
};

constexpr int kWidth = 32, kPerThread = 8, kPieces = kWidth / kPerThread, kWarps = THREADS / 32;

struct Summary {
  float sum, lowest, highest;  // of the keys
  uint32_t value_absmax;

  static INLINE Summary of_nothing() { return {0, -minus_infinity(), minus_infinity(), 0}; }
  INLINE void add(const Summary& other) {
    sum += other.sum, lowest = fminf(lowest, other.lowest), highest = fmaxf(highest, other.highest);
    value_absmax = max(value_absmax, other.value_absmax);
  }
  INLINE Summary of_lane(int distance) const {
    auto theirs = [&](auto own) { return __shfl_xor_sync(kWholeWarp, own, distance); };
    return {theirs(sum), theirs(lowest), theirs(highest), theirs(value_absmax)};
  }
  INLINE Channel channel(int keys) const {
    Channel found = {Element::part(Element::pack(sum / keys, 0), 0), 0, 0};
    found.key_exponent = magnitude(fmaxf(highest - found.mean(), found.mean() - lowest)) >> 23;
    found.value_exponent = value_absmax >> 23;
    return found;
  }
};

INLINE void measure(const Params& p, int batch_head, int first_channel, Range sequence) {
  __shared__ Summary by_warp[kWarps][kWidth];
  const int batch = batch_head / p.quantised.heads, head = batch_head % p.quantised.heads;
  const int piece = threadIdx.x % kPieces * kPerThread;
  Summary own[kPerThread];
  CUTE_UNROLL for (Summary& summary : own) summary = Summary::of_nothing();
  constexpr int kAtOnce = 4, kStride = THREADS / kPieces;
  CUTE_NO_UNROLL for (int key = sequence.start + threadIdx.x / kPieces; key < sequence.end; key += kAtOnce * kStride) {
    Elements<kPerThread> keys[kAtOnce], values[kAtOnce];
    CUTE_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const int row = min(key + n * kStride, sequence.end - 1);
      keys[n] = p.key.read<kPerThread>(batch, head, row, first_channel + piece);
      values[n] = p.value.read<kPerThread>(batch, head, row, first_channel + piece);
    }
    CUTE_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const float counts = key + n * kStride < sequence.end;  // a repeat of the last key changes only the sum
      CUTE_UNROLL for (int i = 0; i < kPerThread; ++i) own[i].add(
          {keys[n][i] * counts, keys[n][i], keys[n][i], magnitude(values[n][i])});
    }
  }
  CUTE_UNROLL for (int i = 0; i < kPerThread; ++i) {
    CUTE_UNROLL for (int distance = kPieces; distance < 32; distance *= 2) own[i].add(own[i].of_lane(distance));
    if (lane() < kPieces) by_warp[threadIdx.x / 32][piece + i] = own[i];
  }
  __syncthreads();
  if (threadIdx.x < kWidth) {
    Summary all = Summary::of_nothing();
    CUTE_UNROLL for (const auto& of_warp : by_warp) all.add(of_warp[threadIdx.x]);
    p.quantised.channels_of(batch_head, sequence.start)[first_channel + threadIdx.x] =
        all.channel(sequence.end - sequence.start);
  }
  __syncthreads();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attnlayers_measure_channels(const __grid_constant__ Params p) {
  grid_dependency_wait();
  const Quantised& quantised = p.quantised;
  const int tiles = quantised.sequences ? quantised.tiles : 1, unit = blockIdx.x / (kDim / kWidth);
  const int batch_head = unit / tiles, batch = batch_head / quantised.heads;
  const Range real = quantised.real_keys.read(batch, batch, quantised.k_len);
  const int first = quantised.sequences ? unit % tiles * kTileK : real.start, end = min(first + kTileK, real.end);
  CUTE_NO_UNROLL for (int key = max(first, real.start); key < end;) {
    const Range sequence = quantised.sequence_of(batch, key);
    if (sequence.start == key && !sequence.is_empty())
      measure(p, batch_head, blockIdx.x % (kDim / kWidth) * kWidth, sequence);
    key = max(key + 1, sequence.end);
  }
}
