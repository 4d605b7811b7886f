// A pipeline of shared-memory slots between producer warps and consumer warps, on mbarriers.
#pragma once
#include <cutlass/arch/barrier.h>

#include "numerics.cuh"

using Barrier = cutlass::arch::ClusterTransactionBarrier;

INLINE void arrive_for_warp(Barrier& barrier) {
  __syncwarp();
  if (lane() == 0) barrier.arrive();
}

// Each side counts its own turns, and turn t uses slot t % kStages.
template <int kStages>
struct Pipeline {
  Barrier full_barriers[kStages], empty_barriers[kStages];

  INLINE void init(int producers, int consumers) {
    for (int slot = 0; slot < kStages; ++slot) {
      full_barriers[slot].init(producers);
      empty_barriers[slot].init(consumers);
    }
  }

  static INLINE int slot(unsigned turn) { return turn % kStages; }
  INLINE auto& full_barrier(unsigned turn) { return full_barriers[slot(turn)]; }
  INLINE void consumer_wait(unsigned turn) { full_barrier(turn).wait(turn / kStages & 1); }
  INLINE void producer_acquire(unsigned turn) { empty_barriers[slot(turn)].wait(~(turn / kStages) & 1); }

  // Each is called by a whole warp.
  INLINE void producer_commit(unsigned turn) { arrive_for_warp(full_barrier(turn)); }
  INLINE void consumer_release(unsigned turn) { arrive_for_warp(empty_barriers[slot(turn)]); }

  // For a pipeline whose counts are in threads. It costs more, but compute-sanitizer cannot follow __syncwarp.
  INLINE void producer_commit_thread(unsigned turn) { full_barrier(turn).arrive(); }
  INLINE void consumer_release_thread(unsigned turn) { empty_barriers[slot(turn)].arrive(); }

  // As `producer_commit_thread`, but the slot also waits for this thread's cp.async copies.
  INLINE void producer_commit_async(unsigned turn) {
    cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&full_barrier(turn)));
    producer_commit_thread(turn);
  }
};
