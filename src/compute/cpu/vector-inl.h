// The vector type of the instruction set being compiled, and the functions that every kernel shares.
#if defined(MILLRACE_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_VECTOR_INL_H
#undef MILLRACE_VECTOR_INL_H
#else
#define MILLRACE_VECTOR_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define MILLRACE_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Wide>;

constexpr size_t kLanes = hn::MaxLanes(Wide());
constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;

// Keeps GCC from loading a vector twice, or copying it from one register to another.
template <typename V>
HWY_INLINE V in_register(V vector) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = vector.raw;
  asm("" : "+v"(raw));
  vector.raw = raw;
#endif
  return vector;
}

// Calls step(tag, index) for whole vectors, then for single lanes. The split depends on `count` alone.
template <typename Step>
HWY_INLINE void for_each_vector(size_t count, Step step) {
  size_t index = 0;
  for (; index + kLanes <= count; index += kLanes) step(Wide(), index);
  for (; index < count; ++index) step(Single(), index);
}

template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V exp_of(D d, V x) {
  const V bounded = hn::Min(hn::Max(x, hn::Set(d, -105.0F)), hn::Set(d, 88.0F));
  // Highway's Exp turns NaN into 0, which would hide damaged weights.
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(d, bounded));
}

template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V sigmoid_of(D d, V x) {
  const V one = hn::Set(d, 1.0F);
  return hn::Div(one, hn::Add(one, exp_of(d, hn::Neg(x))));
}

// cap * tanh(x / cap)
template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V soft_cap(D d, V x, float cap) {
  const V ratio = hn::Min(hn::Max(hn::Div(x, hn::Set(d, cap)), hn::Set(d, -20.0F)), hn::Set(d, 20.0F));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Mul(hn::Set(d, cap), hn::Tanh(d, ratio)));
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
