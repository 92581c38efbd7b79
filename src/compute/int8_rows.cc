#include "compute/int8_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "base/error.h"
#include "base/floats.h"

namespace millrace {
namespace {

constexpr double kLargestCode = 127;

// Returns the scale.
float round_row(std::span<const float> row, std::byte* values) {
  uint32_t largest_bits = 0;  // Unlike the numbers, their bits put NaN in order too.
  for (const float weight : row) largest_bits = std::max(largest_bits, std::bit_cast<uint32_t>(std::abs(weight)));
  const auto largest = std::bit_cast<float>(largest_bits);
  if (largest == 0 || !std::isfinite(largest)) {
    std::fill_n(values, row.size(), std::byte{0});
    return largest == 0 ? 0 : std::numeric_limits<float>::quiet_NaN();
  }
  const double factor = kLargestCode / largest;
  // Adding this leaves the nearest whole number, ties to even, in the lowest bits.
  constexpr double kRounder = 0x1.8p52;
  for (const float weight : row)
    *values++ = static_cast<std::byte>(std::bit_cast<uint64_t>(weight * factor + kRounder));
  return static_cast<float>(largest / kLargestCode);
}

}  // namespace

void round_to_int8(const Matrix& bf16, std::span<std::byte> values, std::span<float> scales) {
  require(bf16.format == WeightFormat::kBf16 && values.size() == bf16.rows * bf16.columns && scales.size() == bf16.rows,
          "BF16 rounds to a byte a weight and a scale a row");
  std::vector<float> widened(bf16.columns);
  for (size_t row = 0; row < bf16.rows; ++row) {
    widen_bf16({bf16.row_range(row, 1).values, bf16.row_bytes()}, widened.data());
    scales[row] = round_row(widened, &values[row * bf16.columns]);
  }
}

}  // namespace millrace
