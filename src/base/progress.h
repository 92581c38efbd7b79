#pragma once

#include <cstdint>
#include <functional>

namespace millrace {

// Told how far long work has come, on the thread that started it. It may throw to stop the work. May be empty.
using ByteProgress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

}  // namespace millrace
