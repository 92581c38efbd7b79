// Kernels over single rows.
#if defined(MILLRACE_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_ELEMENTWISE_INL_H
#undef MILLRACE_ELEMENTWISE_INL_H
#else
#define MILLRACE_ELEMENTWISE_INL_H
#endif

#include <cmath>

#include "compute/cpu/vector-inl.h"
#include "compute/operands.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

inline float dot(const float* left, const float* right, size_t count) {
  constexpr size_t kChains = 4;
  const Wide d;
  Vector sums[kChains] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  size_t index = 0;
  for (; index + kChains * kLanes <= count; index += kChains * kLanes) {
    MILLRACE_UNROLL
    for (size_t chain = 0; chain < kChains; ++chain) {
      const size_t at = index + chain * kLanes;
      sums[chain] = hn::MulAdd(hn::LoadU(d, left + at), hn::LoadU(d, right + at), sums[chain]);
    }
  }
  float sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]))));
  for (; index < count; ++index) sum += left[index] * right[index];
  return sum;
}

inline void add_scaled(const float* from, float factor, float* to, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(hn::MulAdd(hn::Set(d, factor), hn::LoadU(d, from + at), hn::LoadU(d, to + at)), d, to + at);
  });
}

inline void scale(float factor, float* values, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Set(d, factor), hn::LoadU(d, values + at)), d, values + at);
  });
}

inline void rms_norm(const float* input, const float* weight, float epsilon, float* output, size_t count) {
  const float factor = 1 / std::sqrt(dot(input, input, count) / static_cast<float>(count) + epsilon);
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(d, weight + at), hn::Mul(hn::LoadU(d, input + at), hn::Set(d, factor))), d,
               output + at);
  });
}

inline float exponentiate(float* values, float offset, size_t count) {
  float sum = 0;
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    const auto powers = exp_of(d, hn::Sub(hn::LoadU(d, values + at), hn::Set(d, offset)));
    hn::StoreU(powers, d, values + at);
    sum += hn::GetLane(hn::SumOfLanes(d, powers));
  });
  return sum;
}

inline void activate_glu(float* gate, const float* up, GluCaps caps, size_t count) {
  for_each_vector(count, [&](auto d, size_t at) HWY_ATTR {
    const auto logit = hn::LoadU(d, gate + at);
    const auto opening = hn::Mul(soft_cap(d, logit, caps.gate), sigmoid_of(d, logit));
    hn::StoreU(hn::Mul(opening, soft_cap(d, hn::LoadU(d, up + at), caps.up)), d, gate + at);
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
