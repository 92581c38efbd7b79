// Kernels over single rows.
#if defined(MILLRACE_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_ELEMENTWISE_INL_H
#undef MILLRACE_ELEMENTWISE_INL_H
#else
#define MILLRACE_ELEMENTWISE_INL_H
#endif

#include <algorithm>

#include "compute/cpu/vector-inl.h"
#include "compute/operands.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// A sum over one row. add_term(tag, index, chain) returns the chain with that term added.
template <typename AddTerm>
HWY_INLINE float row_sum(size_t count, AddTerm add_term) {
  alignas(64) float lanes[arithmetic::kSumLanes] = {};
  for (size_t first = 0; first < count; first += arithmetic::kSumLanes) {
    for_each_vector(std::min(arithmetic::kSumLanes, count - first), [&](auto d, size_t lane) HWY_ATTR {
      hn::StoreU(add_term(d, first + lane, hn::LoadU(d, lanes + lane)), d, lanes + lane);
    });
  }
  for (size_t half = arithmetic::kSumLanes / 2; half > 0; half /= 2) {
    for_each_vector(half, [&](auto d, size_t lane) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, lanes + lane), hn::LoadU(d, lanes + half + lane)), d, lanes + lane);
    });
  }
  return lanes[0];
}

inline float dot(const float* left, const float* right, size_t count) {
  return row_sum(count, [&](auto d, size_t at, auto chain)
                            HWY_ATTR { return fused(hn::LoadU(d, left + at), hn::LoadU(d, right + at), chain); });
}

inline float maximum(const float* values, size_t count) {
  const Wide d;
  Vector largest = hn::Set(d, -INFINITY);
  size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const Vector next = hn::LoadU(d, values + at);
    largest = hn::IfThenElse(hn::Gt(next, largest), next, largest);
  }
  float result = hn::GetLane(hn::MaxOfLanes(d, largest));
  for (; at < count; ++at) result = std::max(result, values[at]);
  return result;
}

inline void add_scaled(const float* from, float factor, float* to, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(fused(hn::Set(d, factor), hn::LoadU(d, from + at), hn::LoadU(d, to + at)), d, to + at);
  });
}

inline void scale(float factor, float* values, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Set(d, factor), hn::LoadU(d, values + at)), d, values + at);
  });
}

inline void rms_norm(const float* input, const float* weight, float epsilon, float* output, size_t count) {
  const float factor = arithmetic::norm_factor(dot(input, input, count), count, epsilon);
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(d, weight + at), hn::Mul(hn::LoadU(d, input + at), hn::Set(d, factor))), d,
               output + at);
  });
}

inline float exponentiate(float* values, float offset, size_t count) {
  return row_sum(count, [&](auto d, size_t at, auto chain) HWY_ATTR {
    const auto powers = exp_of(d, hn::Sub(hn::LoadU(d, values + at), hn::Set(d, offset)));
    hn::StoreU(powers, d, values + at);
    return hn::Add(chain, powers);
  });
}

inline void activate_glu(float* gate, const float* up, GluCaps caps, size_t count) {
  const auto gate_cap = arithmetic::SoftCap::of(caps.gate);
  const auto up_cap = arithmetic::SoftCap::of(caps.up);
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    const auto logit = hn::LoadU(d, gate + at);
    const auto opening = hn::Mul(soft_cap(d, logit, gate_cap), sigmoid_of(d, logit));
    hn::StoreU(hn::Mul(opening, soft_cap(d, hn::LoadU(d, up + at), up_cap)), d, gate + at);
  });
}

inline void activate_gelu(float* values, const arithmetic::GeluSeries& series, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    const auto x = hn::LoadU(d, values + at);
    const auto square = hn::Mul(x, x);
    const auto limit = hn::Set(d, arithmetic::kGeluSquareLimit);
    const auto slope = polynomial_of(d, series, hn::IfThenElse(hn::Lt(square, limit), square, limit));
    hn::StoreU(hn::Mul(x, sigmoid_of(d, hn::Mul(x, slope))), d, values + at);
  });
}

inline void rectify(float* values, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    const auto x = hn::LoadU(d, values + at);
    hn::StoreU(hn::IfThenZeroElse(hn::Lt(x, hn::Zero(d)), x), d, values + at);
  });
}

inline void apply_sigmoid_gate(const float* logits, float* values, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(d, values + at), sigmoid_of(d, hn::LoadU(d, logits + at))), d, values + at);
  });
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
