// Weighted sums of a matrix's rows. The lanes are columns, so no weight has to move between them.
#if defined(MILLRACE_TRANSPOSED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_TRANSPOSED_PRODUCT_INL_H
#undef MILLRACE_TRANSPOSED_PRODUCT_INL_H
#else
#define MILLRACE_TRANSPOSED_PRODUCT_INL_H
#endif

#include "compute/cpu/vector-inl.h"
#include "compute/operands.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

template <typename D>
HWY_INLINE hn::Vec<D> load_widened(D d, const float* values) {
  return hn::LoadU(d, values);
}

template <typename D>
HWY_INLINE hn::Vec<D> load_widened(D d, const uint16_t* bf16) {
  const auto bits = hn::PromoteTo(hn::RebindToUnsigned<D>(), hn::LoadU(hn::Rebind<uint16_t, D>(), bf16));
  return hn::BitCast(d, hn::ShiftLeft<16>(bits));
}

template <typename Element, size_t kRows, size_t kVectors, typename D>
HWY_INLINE void multiply_transposed_tile(D d, const Matrix& weights, Rows input, Rows output, size_t column) {
  constexpr size_t kStep = hn::MaxLanes(D());
  for (size_t first = 0; first < weights.rows; first += arithmetic::kChainTerms) {
    hn::Vec<D> chains[kRows * kVectors];
    MILLRACE_UNROLL
    for (auto& chain : chains) chain = hn::Zero(d);
    for (size_t term = first; term < std::min(weights.rows, first + arithmetic::kChainTerms); ++term) {
      const Element* values = reinterpret_cast<const Element*>(weights.values) + term * weights.columns + column;
      MILLRACE_UNROLL
      for (size_t index = 0; index < kRows * kVectors; ++index) {
        const auto factor = hn::Set(d, input.row(index / kVectors)[term]);
        chains[index] = fused(factor, load_widened(d, values + index % kVectors * kStep), chains[index]);
      }
    }
    MILLRACE_UNROLL
    for (size_t index = 0; index < kRows * kVectors; ++index) {
      float* total = output.row(index / kVectors) + column + index % kVectors * kStep;
      hn::StoreU(hn::Add(first == 0 ? hn::Zero(d) : hn::LoadU(d, total), chains[index]), d, total);
    }
  }
}

// Whole tiles of kRows rows, then the rest in smaller ones.
template <typename Element, size_t kRows = 6>
void multiply_transposed_rows(const Matrix& weights, Rows input, Rows output) {
  constexpr size_t kVectors = kHas32Registers || kRows == 1 ? 4 : 2;
  size_t row = 0;
  for (; row + kRows <= input.count; row += kRows) {
    const Rows from = input.rows(row, kRows);
    const Rows to = output.rows(row, kRows);
    size_t column = 0;
    for (; column + kVectors * kLanes <= output.width; column += kVectors * kLanes) {
      multiply_transposed_tile<Element, kRows, kVectors>(Wide(), weights, from, to, column);
    }
    for (; column < output.width; ++column)
      multiply_transposed_tile<Element, kRows, 1>(Single(), weights, from, to, column);
  }
  if constexpr (kRows > 1) {
    multiply_transposed_rows<Element, kRows / 2>(weights, input.rows(row, input.count - row),
                                                 output.rows(row, input.count - row));
  }
}

inline void multiply_transposed(const Matrix& weights, Rows input, Rows output) {
  if (weights.format == WeightFormat::kBf16) return multiply_transposed_rows<uint16_t>(weights, input, output);
  multiply_transposed_rows<float>(weights, input, output);
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
