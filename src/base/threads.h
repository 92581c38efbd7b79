// The ways in which work is spread over threads.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/cancellation.h"
#include "base/progress.h"

namespace millrace {

struct PostedJobs;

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

  // Has the workers do a WorkQueue's brief jobs between their tasks, for as long as they are awake. If the pool fills
  // the cores, that queue's own threads could run only by taking a core from a worker in mid-task, and the whole round
  // would wait for that worker.
  void help_with(std::shared_ptr<PostedJobs> jobs);

 private:
  // Waking costs nothing while nobody sleeps.
  struct alignas(64) Signal {
    std::atomic<size_t> sleepers = 0;
    std::mutex mutex;
    std::condition_variable changed;

    template <typename Condition>
    void sleep_until(Condition condition);
    // After a change to an atomic that a condition reads.
    void wake();
  };

  void work(size_t worker);
  void run_tasks(size_t worker, PostedJobs* jobs);
  void stop();

  // Each group has a cache line of its own: with many cores, a round can be over in 60 microseconds.
  const Cancellation& cancellation_;
  std::vector<std::thread> workers_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr failure_;
  std::mutex jobs_mutex_;
  std::shared_ptr<PostedJobs> jobs_;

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

void copy_in_parallel(ThreadPool& pool, std::span<const std::byte> from, std::byte* to, size_t task_bytes);

// Runs tasks that wait for a drive or the network on other threads, so that the calling thread stays free to show
// progress and notices.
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

// A thread that a hung drive may block for ever. Its owner tells it to stop; the destructor then waits only briefly,
// so the thread must share ownership of all that it touches.
class IoThread {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  template <typename Body>
  explicit IoThread(Body body) {
    std::promise<void> ended;
    ended_ = ended.get_future();
    thread_ = std::thread([body = std::move(body), ended = std::move(ended)]() mutable {
      body();
      ended.set_value();
    });
  }
  IoThread(IoThread&&) = default;
  ~IoThread() { join_or_abandon(brief_deadline()); }

  static Deadline brief_deadline() { return std::chrono::steady_clock::now() + std::chrono::milliseconds(200); }

  void join_or_abandon(Deadline deadline) {
    if (!thread_.joinable()) return;
    if (ended_.wait_until(deadline) == std::future_status::ready) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

 private:
  std::future<void> ended_;
  std::thread thread_;
};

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
  const std::shared_ptr<PostedJobs>& jobs() const { return jobs_; }

 private:
  void stop();

  std::shared_ptr<PostedJobs> jobs_;
  std::vector<IoThread> threads_;
};

}  // namespace millrace
