// Ping-pong scheduling. Consumers take turns on the unit that limits them. Left alone they fall into step, and all
// leave it idle at once.
#pragma once
#include <cutlass/arch/barrier.h>

#include "numerics.cuh"

enum class PingPongOn { kNone, kMma, kExp };
constexpr PingPongOn kPingPongOn = PingPongOn(PING_PONG_ON);

// `await` and `pass` do nothing unless the kernel takes turns at what they name.
struct PingPong {
  int group;

  INLINE explicit PingPong(int group) : group(group) {
    if (kPingPongOn != PingPongOn::kNone && group == CONSUMERS - 1) pass(kPingPongOn);
  }

  INLINE void await(PingPongOn at) const {
    if (at == kPingPongOn) cutlass::arch::NamedBarrier::sync(256, group);
  }

  // ptxas moves arithmetic across a barrier, unless the barrier's number seems to depend on it: on `after`, a result of
  // the turn that is not negative.
  INLINE void pass(PingPongOn at, float after = 0) const {
    const int next = group == CONSUMERS - 1 ? 0 : group + 1, zero = __float_as_uint(__saturatef(after)) >> 31;
    if (at == kPingPongOn) cutlass::arch::NamedBarrier::arrive(256, at == PingPongOn::kExp ? next + zero : next);
  }
};
