#pragma once

#include "compute/operands.h"

namespace millrace {

// Of a product of BF16 or MXFP4 weights against float64, on a sample of the outputs. All is in the host's memory.
double relative_error(const Matrix& weights, Rows input, Rows output);

}  // namespace millrace
