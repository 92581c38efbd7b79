#include "base/thread_pool.h"

#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"

namespace millrace {
namespace {

// Long enough to bridge the gap between two operations of a layer; a wait for a drive is spent asleep.
constexpr double kSpinSeconds = 100e-6;

}  // namespace

ThreadPool::ThreadPool(size_t threads, const Cancellation& cancellation) : cancellation_(cancellation) {
  try {
    for (size_t worker = 1; worker < threads; ++worker) workers_.emplace_back([this, worker] { work(worker); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}; lower --threads", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

template <typename Condition>
void ThreadPool::wait_until(std::condition_variable& signal, Condition condition) {
  // Yielding here would hand a whole time slice to any other busy program.
  for (const Stopwatch spin; spin.seconds() < kSpinSeconds;) {
    if (condition()) return;
  }
  std::unique_lock lock(mutex_);
  signal.wait(lock, condition);
}

void ThreadPool::for_each(size_t count, const Task& task) {
  if (count == 1 || workers_.empty()) {
    for (size_t index = 0; index < count; ++index) {
      cancellation_.throw_if_requested();
      task(index, 0);
    }
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  {
    const std::lock_guard lock(mutex_);
    unclaimed_ = count;
  }
  work_posted_.notify_all();
  run_tasks(0);
  wait_until(work_finished_, [this] { return unfinished_ == 0; });
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work(size_t worker) {
  while (!stopping_) {
    wait_until(work_posted_, [this] { return unclaimed_ > 0 || stopping_; });
    run_tasks(worker);
  }
}

void ThreadPool::run_tasks(size_t worker) {
  for (size_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      cancellation_.throw_if_requested();
      if (!failed_) (*task_)(count_ - left, worker);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0 && worker != 0) {
      const std::lock_guard lock(mutex_);
      work_finished_.notify_one();
    }
    left = unclaimed_;
  }
}

}  // namespace millrace
