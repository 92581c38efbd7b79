#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/cancellation.h"

namespace millrace {

// Fork-join parallelism for one calling thread at a time. The caller works too, as worker 0.
class ThreadPool {
 public:
  using Task = std::function<void(size_t index, size_t worker)>;

  explicit ThreadPool(size_t threads, const Cancellation& cancellation = Cancellation::never());
  ~ThreadPool();

  size_t size() const { return workers_.size() + 1; }

  // Runs task(0..count-1), each on whichever worker is free. A task's exception, or a cancellation, skips the tasks
  // not yet begun and is thrown once the running ones have ended. Tasks must not call for_each.
  void for_each(size_t count, const Task& task);

 private:
  // Waking costs nothing while nobody sleeps.
  struct alignas(64) Signal {
    std::atomic<size_t> sleepers = 0;
    std::mutex mutex;
    std::condition_variable changed;

    template <typename Condition>
    void wait_until(Condition condition);
    // After a change to an atomic that a condition reads.
    void wake();
  };

  void work(size_t worker);
  void run_tasks(size_t worker);
  void stop();

  // Each group has a cache line of its own: with many cores, a round can be over in 60 microseconds.
  const Cancellation& cancellation_;
  std::vector<std::thread> workers_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr failure_;

  // Written before `unclaimed_` is raised, and read only by a worker that holds an unfinished task.
  alignas(64) const Task* task_ = nullptr;
  size_t count_ = 0;

  // A claim that comes too late takes this below zero.
  alignas(64) std::atomic<ptrdiff_t> unclaimed_ = 0;
  // A round ends when its tasks do, so a worker that sleeps through it delays nobody.
  alignas(64) std::atomic<size_t> unfinished_ = 0;

  Signal work_posted_;
  Signal work_finished_;
};

}  // namespace millrace
