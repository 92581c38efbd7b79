// Loops that do nothing but use one resource, so that benchmarks can measure what the machine allows.
#if defined(MILLRACE_CEILING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_CEILING_INL_H
#undef MILLRACE_CEILING_INL_H
#else
#define MILLRACE_CEILING_INL_H
#endif

#include "compute/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

inline double saturate_arithmetic(size_t iterations) {
  constexpr size_t kChains = kHas32Registers ? 24 : 12;
  const Wide d;
  // Volatile, so that the compiler can neither fold the loop nor drop it.
  volatile float opaque = 0.5F;
  const Vector factor = hn::Set(d, opaque);
  Vector sums[kChains];
  MILLRACE_UNROLL
  for (Vector& sum : sums) sum = hn::Iota(d, opaque);
  for (size_t iteration = 0; iteration < iterations; ++iteration) {
    MILLRACE_UNROLL
    for (Vector& sum : sums) sum = fused(sum, factor, factor);
  }
  MILLRACE_UNROLL
  for (const Vector& sum : sums) opaque = hn::GetLane(sum);
  return static_cast<double>(iterations * kChains * kLanes * 2);
}

inline void saturate_memory(const float* values, size_t count, size_t streams) {
  constexpr size_t kLineFloats = 16;
  const Wide d;
  const size_t stream_floats = count / streams;
  Vector seen = hn::Zero(d);
  for (size_t at = 0; at + kLineFloats <= stream_floats; at += kLineFloats) {
    // One load brings in a whole line.
    for (size_t stream = 0; stream < streams; ++stream)
      seen = hn::Xor(seen, hn::LoadU(d, values + stream * stream_floats + at));
  }
  [[maybe_unused]] volatile float opaque = hn::GetLane(seen);
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
