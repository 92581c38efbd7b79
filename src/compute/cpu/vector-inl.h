// The vector type of the instruction set being compiled, and the functions that every kernel shares.
#if defined(MILLRACE_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_VECTOR_INL_H
#undef MILLRACE_VECTOR_INL_H
#else
#define MILLRACE_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include "compute/arithmetic.h"

// Arrays of vectors stay in registers only if the loops over them are unrolled. With a sanitizer's checks, that would
// take many minutes to compile.
#if HWY_IS_ASAN
#define MILLRACE_UNROLL
#else
#define MILLRACE_UNROLL _Pragma("GCC unroll 32")
#endif

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Wide>;
using WideWords = hn::RebindToUnsigned<Wide>;
using Words = hn::Vec<WideWords>;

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

// left * right + addend, rounded once. Highway's own MulAdd rounds twice where the processor has no such instruction.
template <typename V>
HWY_INLINE V fused(V left, V right, V addend) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  const hn::DFromV<V> d;
  float operands[3][kLanes];
  hn::StoreU(left, d, operands[0]);
  hn::StoreU(right, d, operands[1]);
  hn::StoreU(addend, d, operands[2]);
  for (size_t lane = 0; lane < hn::Lanes(d); ++lane)
    operands[2][lane] = std::fma(operands[0][lane], operands[1][lane], operands[2][lane]);
  return hn::LoadU(d, operands[2]);
#else
  return hn::MulAdd(left, right, addend);
#endif
}

// The rest take the same steps as their namesakes in arithmetic.h.

template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V reciprocal_of(D d, V x) {
  const hn::RebindToUnsigned<D> words;
  V guess = hn::BitCast(d, hn::Sub(hn::Set(words, arithmetic::kReciprocalSeed), hn::BitCast(words, x)));
  MILLRACE_UNROLL
  for (int step = 0; step < arithmetic::kNewtonSteps; ++step)
    guess = fused(guess, fused(hn::Neg(x), guess, hn::Set(d, 1.0F)), guess);
  return guess;
}

template <size_t kCount, typename D, typename V = hn::Vec<D>>
HWY_INLINE V polynomial_of(D d, const arithmetic::Polynomial<kCount>& polynomial, V x) {
  V sum = hn::Set(d, polynomial.terms[0]);
  MILLRACE_UNROLL
  for (size_t index = 1; index < kCount; ++index) sum = fused(sum, x, hn::Set(d, polynomial.terms[index]));
  return sum;
}

template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V exp_of(D d, V x) {
  const hn::RebindToUnsigned<D> words;
  const V limit = hn::Set(d, arithmetic::kExpLimit);
  const auto vanishes = hn::Lt(x, hn::Neg(limit));
  x = hn::IfThenZeroElse(vanishes, hn::IfThenElse(hn::Gt(x, limit), limit, x));
  const V rounded = fused(x, hn::Set(d, arithmetic::kLog2OfE), hn::Set(d, arithmetic::kRounder));
  const V twos = hn::Sub(rounded, hn::Set(d, arithmetic::kRounder));
  const V rest = fused(twos, hn::Set(d, -arithmetic::kLn2Remainder), fused(twos, hn::Set(d, -arithmetic::kLn2), x));
  const V power_of_two =
      hn::BitCast(d, hn::Add(hn::ShiftLeft<23>(hn::BitCast(words, rounded)), hn::BitCast(words, hn::Set(d, 1.0F))));
  return hn::IfThenZeroElse(vanishes, hn::Mul(power_of_two, polynomial_of(d, arithmetic::exp_series(), rest)));
}

template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V sigmoid_of(D d, V x) {
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -arithmetic::kExpLimit)),
                            reciprocal_of(d, hn::Add(hn::Set(d, 1.0F), exp_of(d, hn::Neg(x)))));
}

template <typename D, typename V = hn::Vec<D>>
HWY_INLINE V soft_cap(D d, V x, arithmetic::SoftCap cap) {
  const V one = hn::Set(d, 1.0F);
  const V size = hn::Abs(hn::Mul(x, hn::Set(d, cap.inverse)));
  const V tanh = fused(hn::Set(d, -2.0F), reciprocal_of(d, hn::Add(one, exp_of(d, hn::Add(size, size)))), one);
  const V square = hn::Mul(size, size);
  return hn::IfThenElse(hn::Lt(size, hn::Set(d, arithmetic::kTanhSeriesLimit)),
                        fused(hn::Mul(x, square), polynomial_of(d, arithmetic::tanh_series(), square), x),
                        hn::CopySign(hn::Mul(hn::Set(d, cap.cap), tanh), x));
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
