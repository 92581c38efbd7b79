// The definition of every operation's result, as plain loops on one thread. Every kernel must give these bits.
#pragma once

#include "compute/backend.h"

namespace millrace {

// It is thousands of times too slow for a real model.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace millrace
