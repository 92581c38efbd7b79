#pragma once

#include <cstdint>

namespace millrace {

enum class LockKind : uint8_t { kShared, kExclusive };

struct LockResult {
  bool is_refused = false;  // Another holder kept it.
  int error_code = 0;       // The errno of a file system that has no locks.
};

// Locks an open file or folder until the descriptor closes, waiting this long for other holders.
[[nodiscard]] LockResult try_lock(int descriptor, LockKind kind, double patience_seconds = 0);

}  // namespace millrace
