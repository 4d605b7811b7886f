// Consumers take turns on the unit that limits them. Left alone they fall into step, and all leave it idle at once.
#pragma once
#include <cutlass/arch/barrier.h>

#include "../numerics.cuh"

enum class Turns { kNone, kProducts, kExponentials };
constexpr Turns kTurns = Turns(TURNS);

// `await` and `pass` do nothing unless the kernel takes turns at what they name.
struct Rota {
  int group;

  INLINE explicit Rota(int group) : group(group) {
    if (kTurns != Turns::kNone && group == CONSUMERS - 1) pass(kTurns);
  }

  INLINE void await(Turns at) const {
    if (at == kTurns) cutlass::arch::NamedBarrier::sync(256, group);
  }

  // ptxas moves arithmetic across a barrier, unless the barrier's number seems to depend on it: on `after`, a result of
  // the turn that is not negative.
  INLINE void pass(Turns at, float after = 0) const {
    const int next = group == CONSUMERS - 1 ? 0 : group + 1, zero = __float_as_uint(__saturatef(after)) >> 31;
    if (at == kTurns) cutlass::arch::NamedBarrier::arrive(256, at == Turns::kExponentials ? next + zero : next);
  }
};
