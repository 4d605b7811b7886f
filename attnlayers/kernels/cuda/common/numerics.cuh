// Element types and scalar instructions.
#pragma once
#include <cute/arch/util.hpp>

#define INLINE __device__ __forceinline__

constexpr float kLog2E = 1.4426950409f;
constexpr unsigned kWholeWarp = ~0u;

INLINE float minus_infinity() { return __int_as_float(0xff800000); }
INLINE int lane() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same across the warp, so that it may live in a uniform register.
INLINE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

template <class T>
INLINE T clamp(T value, T low, T high) {
  return max(low, min(value, high));
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Programmatic dependent launch: a Hopper kernel may start while the stream's previous kernel still runs. Every thread
// calls this before it touches global memory; the next kernel may then start its own set-up.
INLINE void grid_dependency_wait() {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Transposes an 8x8 matrix of 16-bit values, of which each thread holds a pair.
INLINE uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE float hide_lowest(float x, uint32_t lowest_bits) {
  return x == __uint_as_float(lowest_bits) ? minus_infinity() : x;
}

// Elements travel two at a time, as a Pair. as_bias widens one, and turns the type's lowest finite value into -inf.
struct F16 {
  using Bits = uint16_t;
  using Pair = uint32_t;
  static INLINE Pair join(Bits low, Bits high) { return __byte_perm(low, high, 0x5410); }
  static INLINE Bits part(Pair pair, int high) { return pair >> 16 * high; }
  static INLINE Pair pack(float low, float high) {
    Pair pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE float2 unpack(Pair pair) {
    float2 wide;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(pair));
    return wide;
  }
  static INLINE float2 as_bias(Pair pair) {
    uint32_t is_lowest;
    asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(is_lowest) : "r"(pair), "r"(0xfbfffbff));
    return unpack(pair ^ (is_lowest & (0xfbfffbff ^ 0xfc00fc00)));
  }
};

struct BF16 {
  using Bits = uint16_t;
  using Pair = uint32_t;
  static INLINE Pair join(Bits low, Bits high) { return F16::join(low, high); }
  static INLINE Bits part(Pair pair, int high) { return F16::part(pair, high); }
  static INLINE Pair pack(float low, float high) {
    Pair pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE float2 unpack(Pair pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }
  static INLINE float2 as_bias(Pair pair) {
#if HOPPER
    uint32_t is_lowest;
    asm("set.eq.u32.bf16x2 %0, %1, %2;" : "=r"(is_lowest) : "r"(pair), "r"(0xff7fff7f));
    return unpack(pair ^ (is_lowest & (0xff7fff7f ^ 0xff80ff80)));
#else
    return {hide_lowest(unpack(pair).x, 0xff7f0000), hide_lowest(unpack(pair).y, 0xff7f0000)};
#endif
  }
};

struct F32 {
  using Bits = float;
  using Pair = float2;
  static INLINE Pair join(Bits low, Bits high) { return {low, high}; }
  static INLINE Bits part(Pair pair, int high) { return high ? pair.y : pair.x; }
  static INLINE Pair pack(float low, float high) { return {low, high}; }
  static INLINE float2 unpack(Pair pair) { return pair; }
  static INLINE float2 as_bias(Pair pair) { return {hide_lowest(pair.x, 0xff7fffff), hide_lowest(pair.y, 0xff7fffff)}; }
};

struct Bool {
  using Bits = uint8_t;
  using Pair = uint16_t;
  static INLINE Pair join(Bits low, Bits high) { return low | high << 8; }
};

// The type of the inputs, the outputs and their gradients.
using Element = ELEMENT;
using Pair = Element::Pair;
constexpr int kElementBytes = sizeof(Element::Bits);

// A 4-D tensor whose last dim is contiguous. Strides are in bytes, and 0 where it broadcasts.
struct View {
  char* data;
  int64_t batch_stride, head_stride, row_stride;

  INLINE char* row(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

struct Range {
  int start, end;
  INLINE bool is_empty() const { return start >= end; }
  INLINE bool covers(int first, int count) const { return start <= first && first + count <= end; }
  INLINE Range relative_to(int origin) const { return {start - origin, end - origin}; }
};

// The corner of a tile of scores.
struct Corner {
  int batch, head, query, key;
};
