#pragma once

#include <cstddef>
#include <cstdint>

// Views of a backend's memory. Their addresses may be a device's, so only a backend reads or writes through them.
namespace millrace {

// Float32 activations, one row for each token.
struct Rows {
  float* data = nullptr;
  size_t count = 0;
  size_t width = 0;
  size_t stride = 0;  // Floats from one row to the next.

  static Rows dense(void* address, size_t count, size_t width) {
    return {static_cast<float*>(address), count, width, width};
  }
  float* row(size_t index) const { return data + index * stride; }
  Rows rows(size_t first, size_t row_count) const { return {row(first), row_count, width, stride}; }
  Rows columns(size_t first, size_t column_count) const { return {data + first, count, column_count, stride}; }
};

enum class WeightFormat : uint8_t { kF32, kBf16, kMxfp4 };

// MXFP4 has one scale byte for this many weights.
inline constexpr size_t kMxfp4BlockColumns = 32;

// Weights as shipped: [out, in], row-major.
struct Matrix {
  WeightFormat format = WeightFormat::kBf16;
  size_t rows = 0;
  size_t columns = 0;
  const std::byte* values = nullptr;
  const std::byte* scales = nullptr;  // MXFP4 only.

  size_t row_bytes() const {
    if (format == WeightFormat::kMxfp4) return columns / 2;
    return columns * (format == WeightFormat::kBf16 ? 2 : 4);
  }
  size_t row_scale_bytes() const { return format == WeightFormat::kMxfp4 ? columns / kMxfp4BlockColumns : 0; }
  Matrix row_range(size_t first, size_t count) const {
    return {format, count, columns, values + first * row_bytes(), scales + first * row_scale_bytes()};
  }
};

}  // namespace millrace
