// A ring of shared-memory slots between the warps that fill them and the warps that read them.
#pragma once
#include <cutlass/arch/barrier.h>

#include "../numerics.cuh"

using Barrier = cutlass::arch::ClusterTransactionBarrier;

INLINE void arrive_for_warp(Barrier& barrier) {
  __syncwarp();
  if (lane() == 0) barrier.arrive();
}

// Each side counts its own turns, and turn t uses slot t % kSlots.
template <int kSlots>
struct Ring {
  Barrier filled_barriers[kSlots], drained_barriers[kSlots];

  INLINE void init(int publishers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled_barriers[slot].init(publishers);
      drained_barriers[slot].init(readers);
    }
  }

  static INLINE int slot(unsigned turn) { return turn % kSlots; }
  INLINE auto& filled(unsigned turn) { return filled_barriers[slot(turn)]; }
  INLINE void wait_until_filled(unsigned turn) { filled(turn).wait(turn / kSlots & 1); }
  INLINE void wait_until_free(unsigned turn) { drained_barriers[slot(turn)].wait(~(turn / kSlots) & 1); }

  // Each is called by a whole warp.
  INLINE void publish(unsigned turn) { arrive_for_warp(filled(turn)); }
  INLINE void release(unsigned turn) { arrive_for_warp(drained_barriers[slot(turn)]); }

  // For a ring whose counts are in threads. It costs more, but compute-sanitizer cannot follow __syncwarp.
  INLINE void publish_own(unsigned turn) { filled(turn).arrive(); }
  INLINE void release_own(unsigned turn) { drained_barriers[slot(turn)].arrive(); }

  // As `publish_own`, but the slot also waits for this thread's cp.async copies.
  INLINE void publish_copies(unsigned turn) {
    cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&filled(turn)));
    publish_own(turn);
  }
};
