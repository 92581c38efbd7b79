// Products of float32 rows with weights in any format.
#if defined(MILLRACE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_PRODUCT_INL_H
#undef MILLRACE_PRODUCT_INL_H
#else
#define MILLRACE_PRODUCT_INL_H
#endif

#include "compute/cpu/few_rows-inl.h"
#include "compute/cpu/many_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

inline void pack(Rows input, float* packed) {
  for (size_t first = 0; first < input.width; first += kSlabColumns) {
    for (size_t row = 0; row < input.count; ++row, packed += kSlabColumns) {
      if (first + kSlabColumns <= input.width) {
        std::memcpy(packed, input.row(row) + first, kSlabColumns * sizeof(float));
      } else {
        std::fill(std::copy(input.row(row) + first, input.row(row) + input.width, packed), packed + kSlabColumns, 0.0F);
      }
    }
  }
}

template <typename Decoder>
void multiply_as(const Matrix& weights, const float* packed, Rows output) {
  const size_t done = multiply_few_rows<Decoder>(weights, packed, output);
  const size_t left = weights.rows - done;
  if (left > 0) multiply_many_rows<Decoder>(weights.row_range(done, left), packed, output.columns(done, left));
}

inline void apply_row_scales(const Matrix& weights, Rows output) {
  const auto* scales = reinterpret_cast<const float*>(weights.scales);
  for (size_t row = 0; row < output.count; ++row) {
    for_each_vector(weights.rows, [&](auto d, size_t at) HWY_ATTR {
      hn::StoreU(hn::Mul(hn::LoadU(d, output.row(row) + at), hn::LoadU(d, scales + at)), d, output.row(row) + at);
    });
  }
}

inline void multiply(const Matrix& weights, const float* packed, Rows output) {
  switch (weights.format) {
    case WeightFormat::kF32:
      return multiply_many_rows<F32Decoder>(weights, packed, output);
    case WeightFormat::kBf16:
      return multiply_as<Bf16Decoder>(weights, packed, output);
    case WeightFormat::kMxfp4:
      return multiply_as<Mxfp4Decoder>(weights, packed, output);
    case WeightFormat::kPackedBf16:
      return multiply_as<PackedDecoder>(weights, packed, output);
    case WeightFormat::kInt8:
      multiply_as<Int8Decoder>(weights, packed, output);
      return apply_row_scales(weights, output);
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
