#include "accuracy.h"

#include <array>
#include <cmath>

#include "base/floats.h"

namespace millrace {
namespace {

double weight_at(const Matrix& row, size_t column) {
  if (row.format == WeightFormat::kBf16) return bf16_to_float(reinterpret_cast<const uint16_t*>(row.values)[column]);
  constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const int code = std::to_integer<int>(row.values[column / 2]) >> (column % 2 * 4) & 15;
  return std::ldexp(code < 8 ? kMagnitudes.at(code) : -kMagnitudes.at(code - 8),
                    std::to_integer<int>(row.scales[column / kMxfp4BlockColumns]) - 127);
}

}  // namespace

double relative_error(const Matrix& weights, Rows input, Rows output) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < weights.rows; index += 37) {
    const size_t row = index % input.count;
    double exact = 0;
    for (size_t column = 0; column < weights.columns; ++column)
      exact += weight_at(weights.row_range(index, 1), column) * input.row(row)[column];
    error += std::pow(output.row(row)[index] - exact, 2);
    size += exact * exact;
  }
  return std::sqrt(error / size);
}

}  // namespace millrace
