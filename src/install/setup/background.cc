#include "install/setup/background.h"

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <utility>

namespace millrace {

Notice Background::notice() {
  return [this](const std::string& line) {
    const std::lock_guard lock(mutex_);
    if (waiting_.empty() || waiting_.back() != line) waiting_.push_back(line);
  };
}

void Background::pass_on_notices() {
  std::unique_lock lock(mutex_);
  const std::vector<std::string> lines = std::exchange(waiting_, {});
  lock.unlock();
  if (notice_) std::for_each(lines.begin(), lines.end(), notice_);
}

void Background::for_each(size_t count, const Task& task, const std::function<void()>& show_progress) {
  constexpr std::chrono::milliseconds kTick(100);
  Cancellation stopping;
  std::exception_ptr failure;
  const auto guarded = [&](const auto& work) {
    try {
      work();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!failure) failure = std::current_exception();
      stopping.request();
    }
  };

  std::atomic<size_t> next = 0;
  size_t running = std::min(count, workers_);
  std::condition_variable ended;
  std::vector<std::thread> threads(running);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (size_t index = next++; index < count && !stopping.requested(); index = next++) {
        guarded([&] { task(index, stopping); });
      }
      const std::lock_guard lock(mutex_);
      --running;
      ended.notify_one();
    });
  }
  for (bool is_done = false; !is_done;) {
    guarded([&] {
      cancellation_.throw_if_requested();
      pass_on_notices();
      if (show_progress && !stopping.requested()) show_progress();
    });
    std::unique_lock lock(mutex_);
    is_done = ended.wait_for(lock, kTick, [&] { return running == 0; });
  }
  for (std::thread& thread : threads) thread.join();
  pass_on_notices();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace millrace
