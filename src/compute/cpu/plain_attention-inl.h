// Plain attention for a strip of queries. The lanes are queries, so the softmax moves nothing between them.
#if defined(MILLRACE_PLAIN_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_PLAIN_ATTENTION_INL_H
#undef MILLRACE_PLAIN_ATTENTION_INL_H
#else
#define MILLRACE_PLAIN_ATTENTION_INL_H
#endif

#include "compute/cpu/many_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// Row r of `sums` becomes the sum over t of terms[t] times factors[r][t], or factors[t][r]. Both have a strip's width.
template <bool kIsTransposed, size_t kRows = kTileRows>
HWY_NOINLINE void sum_strips(Rows factors, size_t first_row, const float* terms, float* sums) {
  const Wide d;
  const size_t rows = kIsTransposed ? factors.width : factors.count;
  const size_t term_count = kIsTransposed ? factors.count : factors.width;
  for (; first_row + kRows <= rows; first_row += kRows, sums += kRows * kStripOutputs) {
    for (size_t first = 0; first < term_count; first += arithmetic::kChainTerms) {
      Vector chains[kRows * kStripVectors];
      MILLRACE_UNROLL
      for (Vector& chain : chains) chain = hn::Zero(d);
      const size_t end = std::min(term_count, first + arithmetic::kChainTerms);
      _Pragma("GCC unroll 4") for (size_t term = first; term < end; ++term) {
        Vector strip[kStripVectors];
        MILLRACE_UNROLL
        for (size_t index = 0; index < kStripVectors; ++index)
          strip[index] = in_register(hn::LoadU(d, terms + term * kStripOutputs + index * kLanes));
        MILLRACE_UNROLL
        for (size_t index = 0; index < kRows * kStripVectors; ++index) {
          const size_t row = first_row + index / kStripVectors;
          const Vector factor = hn::Set(d, kIsTransposed ? factors.row(term)[row] : factors.row(row)[term]);
          chains[index] = in_register(fused(strip[index % kStripVectors], factor, chains[index]));
        }
      }
      MILLRACE_UNROLL
      for (size_t index = 0; index < kRows * kStripVectors; ++index) {
        float* sum = sums + index * kLanes;
        hn::StoreU(hn::Add(first == 0 ? hn::Zero(d) : hn::LoadU(d, sum), chains[index]), d, sum);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (first_row < rows) sum_strips<kIsTransposed, kRows - 1>(factors, first_row, terms, sums);
  }
}

// Turns one vector of queries' products into weights, and returns their largest score. A page has fewer positions than
// a sum over one row has chains, so their total is that sum's halvings alone.
HWY_INLINE Vector weigh_scores(float* scores, size_t positions, float score_scale, Vector& total) {
  static_assert(kPagePositions <= arithmetic::kSumLanes);
  const Wide d;
  const auto score_at = [&](size_t position) HWY_ATTR {
    return hn::Mul(hn::LoadU(d, scores + position * kStripOutputs), hn::Set(d, score_scale));
  };
  Vector maximum = hn::Set(d, -INFINITY);
  for (size_t position = 0; position < positions; ++position)
    maximum = hn::IfThenElse(hn::Gt(score_at(position), maximum), score_at(position), maximum);
  Vector weights[kPagePositions];
  for (size_t position = 0; position < kPagePositions; ++position) {
    weights[position] = position < positions ? exp_of(d, hn::Sub(score_at(position), maximum)) : hn::Zero(d);
    hn::StoreU(weights[position], d, scores + position * kStripOutputs);
  }
  for (size_t half = kPagePositions / 2; half > 0; half /= 2) {
    for (size_t index = 0; index < half; ++index) weights[index] = hn::Add(weights[index], weights[index + half]);
  }
  total = weights[0];
  return maximum;
}

inline void attend_to_page(const QueryStrip& strip, Rows keys, Rows values, bool is_first, float* scratch) {
  const Wide d;
  const size_t width = keys.width;
  float* const page_sums = scratch + kPagePositions * kStripOutputs;
  sum_strips<false>(keys, 0, strip.queries, scratch);
  Vector maxima[kStripVectors];
  for (size_t index = 0; index < kStripVectors; ++index) {
    Vector total;
    maxima[index] = weigh_scores(scratch + index * kLanes, keys.count, strip.score_scale, total);
    hn::StoreU(total, d, page_sums + width * kStripOutputs + index * kLanes);
  }
  sum_strips<true>(values, 0, scratch, page_sums);

  if (is_first) std::copy_n(page_sums, (width + 1) * kStripOutputs, strip.sums);
  for (size_t lane = 0; lane < kStripOutputs; lane += kLanes) {
    const Vector later = maxima[lane / kLanes];
    const Vector earlier = is_first ? later : hn::LoadU(d, strip.maxima + lane);
    const Vector both = hn::IfThenElse(hn::Gt(later, earlier), later, earlier);
    hn::StoreU(both, d, strip.maxima + lane);
    if (is_first) continue;
    const Vector earlier_share = exp_of(d, hn::Sub(earlier, both));
    const Vector later_share = exp_of(d, hn::Sub(later, both));
    for (size_t at = lane; at < (width + 1) * kStripOutputs; at += kStripOutputs) {
      const Vector kept = hn::Mul(hn::LoadU(d, strip.sums + at), earlier_share);
      hn::StoreU(fused(hn::LoadU(d, page_sums + at), later_share, kept), d, strip.sums + at);
    }
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
