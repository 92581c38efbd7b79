#pragma once

#include "compute/backend.h"

namespace millrace {

// Runs small BF16, packed and MXFP4 products and compares their bytes with the reference's. A failure or a wrong result
// is an Error.
void run_kernel_trial(Backend& backend);

}  // namespace millrace
