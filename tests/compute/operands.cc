#include "operands.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "compute/packed_bf16.h"

namespace millrace {

size_t random_size(Random& random, size_t most) {
  return static_cast<size_t>(std::pow(static_cast<double>(most + 1), random.uniform()));
}

Floats random_floats(Random& random, size_t count, float bound) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>((2 * random.uniform() - 1) * bound);
  return values;
}

Table random_table(Random& random, size_t count, size_t width, float bound) {
  Table table(count);
  for (Floats& row : table) row = random_floats(random, width, bound);
  return table;
}

HostMatrix packed_matrix(const HostMatrix& bf16) {
  const auto* values = reinterpret_cast<const std::byte*>(bf16.values.data());
  const std::vector<std::byte> bytes = pack_bf16({bf16.format, bf16.rows, bf16.columns, values}).value();
  const Matrix shape{WeightFormat::kPackedBf16, bf16.rows, bf16.columns};
  const auto* start = reinterpret_cast<const uint8_t*>(bytes.data());
  return {shape.format,
          shape.rows,
          shape.columns,
          {start, start + shape.scales_offset()},
          {start + shape.scales_offset(), start + shape.patches_offset()},
          {start + shape.patches_offset(), start + bytes.size()}};
}

HostMatrix random_matrix(Random& random, WeightFormat format, size_t rows, size_t columns) {
  if (format == WeightFormat::kPackedBf16)
    return packed_matrix(random_matrix(random, WeightFormat::kBf16, rows, columns));
  HostMatrix matrix{format, rows, columns};
  const float bound = std::sqrt(3 / static_cast<float>(columns));
  if (format == WeightFormat::kMxfp4) {
    matrix.values.resize(rows * columns / 2);
    matrix.scales.resize(rows * columns / kMxfp4BlockColumns);
    for (uint8_t& codes : matrix.values) codes = static_cast<uint8_t>(random.next());
    for (uint8_t& scale : matrix.scales) scale = static_cast<uint8_t>(123 + std::ilogb(bound) + random.below(4));
    return matrix;
  }
  if (format == WeightFormat::kInt8) {
    matrix.values.resize(rows * columns);
    matrix.scales.resize(rows * sizeof(float));
    for (uint8_t& value : matrix.values) value = static_cast<uint8_t>(random.next());
    std::memcpy(matrix.scales.data(), random_floats(random, rows, bound / 64).data(), matrix.scales.size());
    return matrix;
  }
  for (const float weight : random_floats(random, rows * columns, bound)) {
    for (size_t shift = format == WeightFormat::kBf16 ? 16 : 0; shift < 32; shift += 8) {
      matrix.values.push_back(static_cast<uint8_t>(std::bit_cast<uint32_t>(weight) >> shift));
    }
  }
  return matrix;
}

}  // namespace millrace
