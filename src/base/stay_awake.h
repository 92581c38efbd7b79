#pragma once

#include <memory>

namespace millrace {

// Keeps a Mac from idle sleep for as long as the result lives: work on the network or the CPU does not. The display
// may still sleep. Null where the system refuses, and on Linux.
using WakeLock = std::shared_ptr<const void>;
[[nodiscard]] WakeLock stay_awake();

}  // namespace millrace
