// What happens to q·k before the bias is added: logit = Scoring::factor * transform(q·k).
// `slope` takes the transform's result, and gives the logit's derivative by scale * q·k.
#pragma once
#include "../common/numerics.cuh"

struct ScaleOnly {
  static INLINE float apply(float score, float) { return score; }
  static INLINE float slope(float) { return 1; }
};

// The factor is the cap, and the parameter scale / cap.
struct Softcap {
  static INLINE float apply(float score, float parameter) {
    float x = score * parameter;
    if constexpr (kElementBytes == 4) return tanhf(x);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static INLINE float slope(float capped) { return fmaf(-capped, capped, 1.f); }
};
