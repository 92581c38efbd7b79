#pragma once

#include <span>

#include "compute/operands.h"

namespace millrace {

// Rounds each row to the nearest multiples of its scale, which is 1/127 of its largest magnitude. That is not exact. A
// row with an infinity or a NaN gets a scale of NaN, so that its products show it.
void round_to_int8(const Matrix& bf16, std::span<std::byte> values, std::span<float> scales);

}  // namespace millrace
