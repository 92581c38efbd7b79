#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/io_thread.h"

namespace millrace {

// Threads that run posted jobs, oldest first. Destroying it drops the jobs not yet begun. A job must not throw, and
// must share ownership of all that it touches, since one that hangs is left behind.
class WorkQueue {
 public:
  explicit WorkQueue(size_t threads);
  ~WorkQueue();

  // Thread-safe.
  void post(std::function<void()> job);

 private:
  struct Jobs;
  std::shared_ptr<Jobs> jobs_;
  std::vector<IoThread> threads_;
};

}  // namespace millrace
