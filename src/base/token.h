#pragma once

#include <cstdint>

namespace millrace {

using TokenId = uint32_t;

}  // namespace millrace
