#pragma once

#include <future>
#include <thread>

#include "base/cancellation.h"

namespace millrace {

// While this lives, SIGTERM, SIGHUP or Ctrl-C ends the process within ten seconds. It first requests stop(), then
// interruption(), and at last exits whatever hangs. There is one at a time.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  const Cancellation& stop() const { return stop_; }
  // By a second signal, which does not wait.
  bool is_forced() const { return is_forced_; }
  // From now on there may be a pass, which gets a few seconds to end so that it can be saved.
  void allow_for_passes() { allows_for_passes_ = true; }

 private:
  static void on_signal(int signal);
  void watch(const std::future<void>& ended) const;

  Cancellation stop_;
  std::atomic<bool> is_forced_ = false;
  std::atomic<bool> allows_for_passes_ = false;
  std::promise<void> ended_;
  std::thread watcher_;
};

}  // namespace millrace
