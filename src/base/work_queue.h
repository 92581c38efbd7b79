#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/io_thread.h"

namespace millrace {

// Threads that run posted jobs, oldest first. Destroying it drops the jobs not yet begun. A job must not throw, and
// must share ownership of all that it touches, since one that hangs is left behind.
class WorkQueue {
 public:
  // Waking a thread can cost its caller a tenth of a brief job, which is too much under a busy lock. So for jobs that
  // never block, post() wakes one only if all sleep, and the threads wake each other as jobs pile up.
  enum class Kind : uint8_t { kBlockingJobs, kBriefJobs };

  explicit WorkQueue(size_t threads, Kind kind = Kind::kBlockingJobs);
  ~WorkQueue();

  // Thread-safe.
  void post(std::function<void()> job);

 private:
  struct Jobs;
  std::shared_ptr<Jobs> jobs_;
  std::vector<IoThread> threads_;
};

}  // namespace millrace
