// Division by a number that the host knows.
#pragma once
#include "../common/numerics.cuh"

// Divides numbers below 2^31 by one product. The hardware has none, and dividing would outlast a short work tile.
struct Divisor {
  unsigned value, reciprocal, shift;

  struct Result {
    int quotient, remainder;
  };

  INLINE Result divide(unsigned number) const {
    const unsigned quotient = __umulhi(2 * number, reciprocal) >> shift;
    return {int(quotient), int(number - quotient * value)};
  }
};
