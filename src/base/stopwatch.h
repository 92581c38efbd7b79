#pragma once

#include <chrono>

namespace millrace {

// Seconds on a clock that never steps back. Only differences mean anything.
inline double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Stopwatch {
 public:
  double seconds() const { return now_seconds() - start_seconds_; }

 private:
  double start_seconds_ = now_seconds();
};

}  // namespace millrace
