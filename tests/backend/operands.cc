#include "operands.h"

#include <bit>
#include <cmath>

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

HostMatrix random_matrix(Random& random, WeightFormat format, size_t rows, size_t columns) {
  HostMatrix matrix{format, rows, columns};
  const float bound = std::sqrt(3 / static_cast<float>(columns));
  if (format == WeightFormat::kMxfp4) {
    matrix.values.resize(rows * columns / 2);
    matrix.scales.resize(rows * columns / kMxfp4BlockColumns);
    for (uint8_t& codes : matrix.values) codes = static_cast<uint8_t>(random.next());
    for (uint8_t& scale : matrix.scales) scale = static_cast<uint8_t>(123 + std::ilogb(bound) + random.below(4));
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
