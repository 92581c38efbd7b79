#include "base/file_lock.h"

#include <sys/file.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "base/stopwatch.h"

namespace millrace {

LockResult try_lock(int descriptor, LockKind kind, double patience_seconds) {
  const Stopwatch waited;
  while (::flock(descriptor, (kind == LockKind::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB) != 0) {
    if (errno == EINTR) continue;
    if (errno != EWOULDBLOCK) return {.error_code = errno};
    if (waited.seconds() >= patience_seconds) return {.is_refused = true};
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return {};
}

}  // namespace millrace
