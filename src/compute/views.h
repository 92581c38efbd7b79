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

enum class WeightFormat : uint8_t {
  kF32,
  kBf16,
  kMxfp4,
  kPackedBf16,  // See packed_bf16.h. Its products have the same bits as those of kBf16.
  kInt8,        // Signed bytes, with a float32 for each row that multiplies its finished sums.
};

// MXFP4 has one scale byte for this many weights.
inline constexpr size_t kMxfp4BlockColumns = 32;
inline constexpr size_t kPackedGroupColumns = 32;
inline constexpr size_t kPackedGroupBytes = 48;

// Weights: [out, in], row-major.
struct Matrix {
  WeightFormat format = WeightFormat::kBf16;
  size_t rows = 0;
  size_t columns = 0;
  const std::byte* values = nullptr;
  const std::byte* scales = nullptr;   // Not for F32 and BF16. Aligned to 4 bytes, except MXFP4's.
  const std::byte* patches = nullptr;  // Packed BF16 only. Aligned to 4 bytes.

  // A matrix that is stored in one piece: values, scales, patches.
  static Matrix over(WeightFormat format, size_t rows, size_t columns, const std::byte* bytes) {
    const Matrix shape{format, rows, columns};
    return {format, rows, columns, bytes, bytes + shape.scales_offset(), bytes + shape.patches_offset()};
  }
  constexpr size_t scales_offset() const {
    const size_t value_bytes = rows * row_bytes();
    return format == WeightFormat::kInt8 ? (value_bytes + 3) / 4 * 4 : value_bytes;
  }
  constexpr size_t patches_offset() const {
    return scales_offset() + (format == WeightFormat::kPackedBf16 ? rows + 1 : rows) * row_scale_bytes();
  }

  constexpr size_t row_bytes() const {
    if (format == WeightFormat::kBf16) return columns * 2;
    if (format == WeightFormat::kMxfp4) return columns / 2;
    if (format == WeightFormat::kPackedBf16) return columns / kPackedGroupColumns * kPackedGroupBytes;
    return format == WeightFormat::kInt8 ? columns : columns * 4;
  }
  constexpr size_t row_scale_bytes() const {
    if (format == WeightFormat::kMxfp4) return columns / kMxfp4BlockColumns;
    return format == WeightFormat::kPackedBf16 || format == WeightFormat::kInt8 ? 4 : 0;
  }
  constexpr Matrix row_range(size_t first, size_t count) const {
    return {format, count, columns, values + first * row_bytes(), scales + first * row_scale_bytes(), patches};
  }
};

}  // namespace millrace
