#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace millrace {

// Told how far long work has come, on the thread that started it. It may throw to stop the work. May be empty.
using ByteProgress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

// Told something that the user should know although the work goes on, as one line, on the same thread. May be empty.
using Notice = std::function<void(const std::string& line)>;

}  // namespace millrace
