#pragma once

#include <limits>

#include "base/random.h"
#include "compute/operands.h"
#include "support/tables.h"

// Seeded operands in the host's memory.
namespace millrace {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// From 1 to `most`, with each order of magnitude as likely as the next.
size_t random_size(Random& random, size_t most);
// Uniform from -bound to bound.
Floats random_floats(Random& random, size_t count, float bound = 1);
Table random_table(Random& random, size_t count, size_t width, float bound = 1);

struct HostMatrix {
  WeightFormat format = WeightFormat::kBf16;
  size_t rows = 0;
  size_t columns = 0;
  std::vector<uint8_t> values;
  std::vector<uint8_t> scales;
  std::vector<uint8_t> patches;
};

HostMatrix packed_matrix(const HostMatrix& bf16);

// Its products are about as large as their inputs.
HostMatrix random_matrix(Random& random, WeightFormat format, size_t rows, size_t columns);

}  // namespace millrace
