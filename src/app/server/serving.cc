#include "app/server/serving.h"

#include <utility>

namespace millrace {
namespace {

constexpr auto kBusyPause = std::chrono::milliseconds(20);
constexpr auto kIdlePause = std::chrono::milliseconds(1000);

}  // namespace

WorkThread::WorkThread(std::function<bool()> step, Notice log)
    : thread_([this, step = std::move(step), log = std::move(log)] { run(step, log); }) {}

WorkThread::~WorkThread() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  wake();
  thread_.join();
}

void WorkThread::wake() {
  const std::lock_guard lock(mutex_);
  is_woken_ = true;
  changed_.notify_one();
}

void WorkThread::run(const std::function<bool()>& step, const Notice& log) {
  std::string last_failure;
  while (true) {
    bool is_busy = false;
    try {
      is_busy = step();
    } catch (const std::exception& error) {
      if (std::exchange(last_failure, error.what()) != error.what())
        log(fmt::format("stored work is held up: {}", error.what()));
    }
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, is_busy ? kBusyPause : kIdlePause, [this] { return is_woken_; });
    is_woken_ = false;
    if (is_stopping_) return;
  }
}

}  // namespace millrace
