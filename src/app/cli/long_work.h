#pragma once

#include <future>
#include <thread>

#include "base/stay_awake.h"

namespace millrace {

// Marks work that may take long. While it lives the machine stays awake, and the console breaks every silence, even if
// one step of the work takes minutes or a drive hangs.
class LongWork {
 public:
  // Child processes write past the console, which therefore cannot tell a silence.
  enum class Output : uint8_t { kThroughConsole, kFromChildren };

  explicit LongWork(Output output = Output::kThroughConsole);
  LongWork(const LongWork&) = delete;
  LongWork& operator=(const LongWork&) = delete;
  ~LongWork();

 private:
  WakeLock awake_ = stay_awake();
  std::promise<void> ended_;
  std::thread reminder_;
};

}  // namespace millrace
