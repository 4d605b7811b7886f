// From q·k to the logits of the softmax: transform, scale, position term, bias and dense mask, as the variant's macros
// select.
#pragma once
#include "planes.cuh"
#include "position_term.cuh"
#include "score_transforms.cuh"

using ScoreTransform = SCORE_TRANSFORM;
constexpr bool kHasBias = HAS_BIAS;  // a tensor, or a scalar term

struct Scoring {
  View bias, mask;
  const char *bias_end, *mask_end;
  float parameter;  // the transform's own
  float factor;     // positive
  PositionTerm term;

  INLINE float transformed(float score) const { return ScoreTransform::apply(score, parameter); }

  // The logits are the scores, once transformed and biased, times this. The softmax's exponent takes it for free.
  INLINE float pending_scale() const { return kHasBias ? 1.f : factor; }
};

template <int kTileQ, int kTileK>
struct Scorer {
  using BiasTile = PlaneTile<BIAS_ELEMENT, Varies::BIAS_VARIES, kTileQ, kTileK>;
  using MaskTile = PlaneTile<Bool, Varies::MASK_VARIES, kTileQ, kTileK>;
  static constexpr bool kStaged = BiasTile::kRows + MaskTile::kRows > 0 || kHasScalarTable || kHasVectorTerm;
  using TermReader = typename ScalarTerm<kTileQ, kTileK>::Reader;

  struct Tiles {
    BiasTile bias;
    MaskTile mask;
    TermTile<kTileQ, kTileK> term;

    template <int kThreads, class Work>
    INLINE void stage(const Scoring& scoring, const Work& work, int step, const Corner& corner, int q_len, int k_len,
                      int thread) {
      term.template stage<kThreads>(scoring.term, corner, work.real_queries(), thread);
      bias.template stage<kThreads>(scoring.bias, scoring.bias_end, corner, q_len, k_len, thread);
      if (work.reads_mask(step))
        mask.template stage<kThreads>(scoring.mask, scoring.mask_end, corner, q_len, k_len, thread);
    }
  };

  typename BiasTile::Reader bias;
  typename MaskTile::Reader mask;
  ScalarTerm<kTileQ, kTileK> term;

  INLINE Scorer(const Scoring& scoring, const Corner& corner, int warp_row, int q_len)
      : bias(scoring.bias, corner, warp_row, q_len),
        mask(scoring.mask, corner, warp_row, q_len),
        term(scoring.term, corner.batch, corner.head) {}

  INLINE void transform(const Scoring& scoring, Fragment<kTileK>& scores) const {
    CUTE_UNROLL for (float& score : scores) score = scoring.transformed(score);
  }

  // Calls use(i, the bias tensor's value for element i).
  template <Reads kReads, class Use>
  INLINE void for_each_bias(const Tiles& tiles, Use use) const {
    if constexpr (BiasTile::kPresent) {
      bias.template for_each_pair<kReads>(tiles.bias, [&](int i, typename BiasTile::Pair pair) {
        const float2 values = BIAS_ELEMENT::as_bias(pair);
        use(i, values.x), use(i + 1, values.y);
      });
    } else {
      CUTE_UNROLL for (int i = 0; i < kTileK / 2; ++i) use(i, kNoAddend);
    }
  }

  // The tensor and the scalar term together, for the thread's n-th pair of a row.
  INLINE float2 bias_pair(const Tiles& tiles, const TermReader& terms, int half, int n) const {
    float2 values = {kNoAddend, kNoAddend};
    if constexpr (BiasTile::kPresent) values = BIAS_ELEMENT::as_bias(bias.pair(tiles.bias, half, n));
    return {values.x + terms.hiding_at(8 * half, 8 * n), values.y + terms.hiding_at(8 * half, 8 * n + 1)};
  }

  // The largest bias among a thread's `visible` columns of one row. The loop stays rolled, which takes no registers.
  INLINE float largest_bias(const Tiles& tiles, const TermReader& terms, bool reads_mask, int half,
                            uint64_t visible) const {
    float largest = minus_infinity();
#pragma unroll kElementBytes == 4 ? 1 : 2
    for (int n = 0; n < kTileK / 8; ++n, visible >>= 2) {
      const float2 values = bias_pair(tiles, terms, half, n);
      Bool::Pair shown = 0xffff;
      if (MaskTile::kPresent && reads_mask) shown = mask.pair(tiles.mask, half, n);
      if (visible & 1 && shown & 0x00ff) largest = fmaxf(largest, values.x);
      if (visible & 2 && shown & 0xff00) largest = fmaxf(largest, values.y);
    }
    return largest;
  }

  INLINE void apply_mask(const Tiles& tiles, Fragment<kTileK>& scores) const {
    if constexpr (MaskTile::kPresent)
      mask.for_each_pair(tiles.mask, [&](int i, Bool::Pair pair) {
        if (!(pair & 0x00ff)) scores[i] = minus_infinity();
        if (!(pair & 0xff00)) scores[i + 1] = minus_infinity();
      });
  }
};
