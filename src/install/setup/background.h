#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "base/progress.h"

namespace millrace {

// Runs work that waits for the network on other threads, so that the caller's stays free to show progress and notices.
class Background {
 public:
  using Task = std::function<void(size_t index, const Cancellation& cancellation)>;

  Background(size_t workers, Notice notice, const Cancellation& cancellation)
      : workers_(workers), notice_(std::move(notice)), cancellation_(cancellation) {}

  size_t workers() const { return workers_; }
  // For any thread. The lines reach the user while for_each() runs.
  Notice notice();
  // Starts the tasks in order, and calls `show_progress` now and then. The first failure of either cancels the rest,
  // and is thrown once all have ended.
  void for_each(size_t count, const Task& task, const std::function<void()>& show_progress = {});

 private:
  void pass_on_notices();

  size_t workers_;
  Notice notice_;
  const Cancellation& cancellation_;
  std::mutex mutex_;
  std::vector<std::string> waiting_;
};

}  // namespace millrace
