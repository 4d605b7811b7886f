// The frame of a persistent, warp-specialised kernel.
//
// Warpgroup 0 is the producer. Its first warp leads: it takes work tiles and posts them. The second follows, and the
// other two stage the bias, the dense mask and the position term. A union takes so long to plan that the third leads,
// if it has nothing to stage. All later warpgroups are consumers.
#pragma once
#include <cutlass/arch/reg_reconfig.h>

#include "../tile_scheduler.cuh"
#include "../scores.cuh"
#include "../../common/pipeline.cuh"

constexpr int kConsumers = CONSUMERS, kConsumerWarps = 4 * kConsumers;

template <int kTileQ, int kTileK>
struct WorkQueue {
  static constexpr int kPlaneThreads = 64;
  static constexpr bool kHasPlanes = Scorer<kTileQ, kTileK>::kStaged, kLeadsApart = kParts > 1 && !kHasPlanes;
  using Info = WorkTileInfo<kOwnsKeys ? kTileK : kTileQ, kOwnsKeys ? kTileQ : kTileK>;
  using Work = decltype(Info::work);
  using Planes = typename Scorer<kTileQ, kTileK>::Tiles;

  Planes planes[PLANE_STAGES];
  Info infos[2];
  Pipeline<PLANE_STAGES> plane_pipeline;
  Pipeline<2> info_pipeline;

  INLINE void init() {
    plane_pipeline.init(kPlaneThreads, 32 * kConsumerWarps);
    info_pipeline.init(32, 32 * kConsumerWarps + 32 + (kHasPlanes ? kPlaneThreads : 32 * kLeadsApart));
  }

  // For the first warp, which calls body(work) for every work tile that is not empty.
  template <class Body>
  INLINE void start(const TileScheduler& scheduler, const Visibility& visibility, Body body) {
    if constexpr (kLeadsApart) grid_dependency_wait(), follow(body);
    else lead(scheduler, visibility, body);
  }

  // A work tile is taken only when the last one's loads are on their way, so no block hoards work that another could
  // start.
  template <class Body>
  INLINE void lead(const TileScheduler& scheduler, const Visibility& visibility, Body body) {
    // Unless it takes tensors to plan the first work tile, that overlaps the previous kernel too.
    if (visibility.reads_memory()) grid_dependency_wait();
    unsigned turn = 0;
    auto post = [&](const auto&... which) {
      info_pipeline.producer_acquire(turn);
      const Work work = infos[info_pipeline.slot(turn)].fill(scheduler, visibility, which...);
      info_pipeline.producer_commit_thread(turn);
      if (turn == 0) grid_dependency_wait();
      if (work.steps > 0) body(work);
      ++turn;
    };
    if constexpr (kBalanced) {
      scheduler.stream_k<kTileK>(visibility.intervals).for_each_segment(post);
    } else {
      for (int index = blockIdx.x; index < scheduler.work_tiles; index = scheduler.work_after(index))
        CUTE_NO_UNROLL for (int member = 0; member < scheduler.bundle_size(); ++member) post(index, member);
    }
    info_pipeline.producer_acquire(turn);
    if (lane() == 0) infos[info_pipeline.slot(turn)].work.steps = Work::kNoMoreWork;
    info_pipeline.producer_commit_thread(turn);
  }

  // Calls body(work, read(work, info)) for every work tile. The info is given back in between.
  template <class Read, class Body>
  INLINE void follow(Read read, Body body) {
    for (unsigned turn = 0;; ++turn) {
      info_pipeline.consumer_wait(turn);
      const Info& info = infos[info_pipeline.slot(turn)];
      Work work = info.work;
      work.steps = uniform(work.steps);
      if (work.steps == Work::kNoMoreWork) return;
      auto state = read(work, info);
      info_pipeline.consumer_release_thread(turn);
      body(work, state);
    }
  }

  template <class Body>
  INLINE void follow(Body body) {
    follow([](const Work&, const Info&) { return 0; },
           [&](const Work& work, int) {
             if (work.steps > 0) body(work);
           });
  }

  // For the third warp and the fourth.
  template <class Call>
  INLINE void assist(const Call& call, int q_len, int k_len) {
    if constexpr (kLeadsApart) {
      if (threadIdx.x / 32 == 2) lead(call.scheduler, call.visibility, [](const Work&) {});
    }
    if constexpr (kHasPlanes) {
      unsigned turn = 0;
      follow([&](const Work& work) {
        CUTE_NO_UNROLL for (int step = 0; step < work.steps; ++step, ++turn) {
          const Corner corner = work.corner(work.column_at(step));
          plane_pipeline.producer_acquire(turn);
          planes[plane_pipeline.slot(turn)].template stage<kPlaneThreads>(call.scoring, work, step, corner, q_len,
                                                                          k_len, threadIdx.x % kPlaneThreads);
          plane_pipeline.producer_commit_async(turn);
        }
      });
      asm volatile("cp.async.wait_all;" ::: "memory");
    }
  }

  INLINE const Planes& await_planes(unsigned turn) {
    if constexpr (kHasPlanes) plane_pipeline.consumer_wait(turn);
    return planes[plane_pipeline.slot(turn)];
  }

  INLINE void release_planes(unsigned turn) {
    if constexpr (kHasPlanes) plane_pipeline.consumer_release_thread(turn);
  }
};

template <class Shared, class Lead, class Follow, class Stage, class Consume>
INLINE void run_roles(Lead lead, Follow follow, Stage stage, Consume consume) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  // The producers hand their registers to the consumers. A lone consumer has all it can address already.
  constexpr bool kTradesRegisters = kConsumers * RESIDENT_BLOCKS > 1;
  const int warp = uniform(threadIdx.x / 32);
  if (warp > 0) grid_dependency_wait();
  if (warp < 4) {
    if constexpr (kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == 0) lead(shared);
    else if (warp == 1) follow(shared);
    else stage(shared);
  } else {
    if constexpr (kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    consume(shared, warp / 4 - 1);
  }
}
