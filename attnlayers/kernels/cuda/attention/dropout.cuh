// Dropout without a stored mask: each 16x16 block of scores draws its bits from its own place and the call's seed.
#pragma once
#include "../common/fragment.cuh"

constexpr bool kDropout = DROPOUT;

struct Dropout {
  const uint2* seed;
  // Draws are 16 bits, read as float16 so that one instruction compares two. Those below the low half of this are
  // dropped; or, if its top bit is set, kept.
  uint32_t threshold;
  float keep_scale;  // 1 / (1 - p)

  INLINE bool keeps(uint32_t pair_of_draws, int which) const {
    int low, high;
    asm("{.reg .pred drops, p, q; setp.ge.s32 drops, %4, 0; setp.lt.xor.f16x2 p|q, %2, %3, drops;"
        "selp.s32 %0, 1, 0, p; selp.s32 %1, 1, 0, q;}"
        : "=r"(low), "=r"(high)
        : "r"(pair_of_draws), "r"(__byte_perm(threshold, 0, 0x1010)), "r"(threshold));
    return which ? high : low;
  }
};

struct Philox {
  uint2 stream = {};

  INLINE Philox(const Dropout& dropout, int batch_head) {
    if constexpr (kDropout) stream = {dropout.seed->x + batch_head, dropout.seed->y};
  }

  // A pair of draws for each pair of the block's fragment: Philox-4x32 with seven rounds, the fewest that pass
  // BigCrush. The seed is in the counter, which leaves the round keys constant and costs them no registers.
  INLINE void block(int query, int key, uint32_t (&draws)[4]) const {
    uint4 state = {unsigned(key) / 16, 2 * unsigned(query) + lane(), stream.x, stream.y};
    CUTE_UNROLL for (uint32_t round = 1; round <= 7; ++round) {
      const uint64_t low = uint64_t(0xD2511F53) * state.x, high = uint64_t(0xCD9E8D57) * state.z;
      state = {uint32_t(high >> 32) ^ state.y ^ round * 0x9E3779B9, uint32_t(high),
               uint32_t(low >> 32) ^ state.w ^ round * 0xBB67AE85, uint32_t(low)};
    }
    draws[0] = state.x, draws[1] = state.y, draws[2] = state.z, draws[3] = state.w;
  }

  // The same draws, for a fragment whose rows are keys.
  INLINE void transposed_block(int query, int key, uint32_t (&draws)[4]) const {
    uint32_t plain[4];
    block(query, key, plain);
    CUTE_UNROLL for (int n = 0; n < 4; ++n) draws[n] = transposed(plain[n / 2 + n % 2 * 2]);
  }

  // Zeroes the dropped weights. `keep_scale` is applied to the output.
  template <int N>
  INLINE void drop(const Dropout& dropout, float (&weights)[N], int query, int key) const {
    if constexpr (kDropout) {
      CUTE_UNROLL for (int first = 0; first < N; first += 8) {
        uint32_t draws[4];
        block(query, key + 2 * first, draws);
        CUTE_UNROLL for (int i = 0; i < 8; ++i) if (!dropout.keeps(draws[i / 2], i % 2)) weights[first + i] = 0;
      }
    }
  }
};
