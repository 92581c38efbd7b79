#include "base/threads.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/units.h"

namespace millrace {
namespace {

// Long enough to bridge the gap between two operations of a layer; a wait for a drive is spent asleep.
constexpr double kSpinSeconds = 100e-6;

// Yielding here would hand a whole time slice to any other busy program.
template <typename Condition>
bool spin_until(Condition condition) {
  for (const Stopwatch spin; spin.seconds() < kSpinSeconds;) {
    if (condition()) return true;
  }
  return false;
}

}  // namespace

// The jobs of a WorkQueue, which its own threads and a pool's helping workers take.
struct PostedJobs {
  // Helpers that leave more jobs than these for so long must be in long tasks.
  static constexpr size_t kMostLeftToHelpers = 64;
  static constexpr double kNeglectSeconds = 2e-3;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> waiting;
  std::atomic<bool> has_waiting = false;
  bool stopping = false;
  bool are_brief = false;
  size_t sleepers = 0;
  size_t helpers = 0;
  Stopwatch neglect;  // Since a helper took a job, or since there was none.

  // Each helper stands in for one sleeper. A few stragglers of a pool could not keep up with the drives.
  bool needs_own_threads() const {
    if (helpers < sleepers) return !waiting.empty();
    return waiting.size() > kMostLeftToHelpers && neglect.seconds() > kNeglectSeconds;
  }

  std::function<void()> take() {
    std::function<void()> job = std::move(waiting.front());
    waiting.pop_front();
    has_waiting = !waiting.empty();
    return job;
  }

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      ++sleepers;
      changed.wait(lock, [this] { return stopping || needs_own_threads(); });
      --sleepers;
      if (stopping) return;
      const std::function<void()> job = take();
      const size_t to_wake = are_brief && needs_own_threads() ? std::min<size_t>({waiting.size(), sleepers, 2}) : 0;
      lock.unlock();
      for (size_t woken = 0; woken < to_wake; ++woken) changed.notify_one();
      job();
    }
  }

  void count_helper(bool arrives) {
    const std::lock_guard lock(mutex);
    arrives ? ++helpers : --helpers;
    if (needs_own_threads()) changed.notify_one();
  }

  // Does one job, unless there is none or another thread has the lock.
  bool help() {
    if (!has_waiting.load(std::memory_order_relaxed)) return false;
    std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock || stopping || waiting.empty()) return false;
    const std::function<void()> job = take();
    neglect = {};
    lock.unlock();
    job();
    return true;
  }
};

ThreadPool::ThreadPool(size_t threads, const Cancellation& cancellation) : cancellation_(cancellation) {
  try {
    for (size_t worker = 1; worker < threads; ++worker) workers_.emplace_back([this, worker] { work(worker); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}; raise ulimit -u, or lower --threads if the command has it", threads,
         error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  work_posted_.wake();
  for (std::thread& worker : workers_) worker.join();
}

template <typename Condition>
void ThreadPool::Signal::sleep_until(Condition condition) {
  std::unique_lock lock(mutex);
  ++sleepers;
  changed.wait(lock, condition);
  --sleepers;
}

void ThreadPool::Signal::wake() {
  if (sleepers == 0) return;
  // A sleeper holds the lock from counting itself until it waits, so taking the lock here cannot miss one.
  { const std::lock_guard lock(mutex); }
  changed.notify_all();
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
  unclaimed_ = static_cast<ptrdiff_t>(count);
  work_posted_.wake();
  run_tasks(0, nullptr);
  const auto is_finished = [this] { return unfinished_ == 0; };
  if (!spin_until(is_finished)) work_finished_.sleep_until(is_finished);
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::help_with(std::shared_ptr<PostedJobs> jobs) {
  const std::lock_guard lock(jobs_mutex_);
  jobs_ = std::move(jobs);
}

void ThreadPool::work(size_t worker) {
  const auto is_called = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    work_posted_.sleep_until(is_called);
    std::unique_lock lock(jobs_mutex_);
    const std::shared_ptr<PostedJobs> jobs = jobs_;
    lock.unlock();
    if (jobs) jobs->count_helper(true);
    do {
      run_tasks(worker, jobs.get());
    } while (!stopping_ && spin_until([&] { return is_called() || (jobs && jobs->help() && is_called()); }));
    if (jobs) jobs->count_helper(false);
  }
}

void ThreadPool::run_tasks(size_t worker, PostedJobs* jobs) {
  size_t done = 0;
  const auto report = [&] {
    if (done > 0 && (unfinished_ -= std::exchange(done, 0)) == 0) work_finished_.wake();
  };
  for (ptrdiff_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    try {
      cancellation_.throw_if_requested();
      if (!failed_) (*task_)(count_ - static_cast<size_t>(left), worker);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    ++done;
    if (jobs == nullptr || !jobs->has_waiting) continue;
    report();  // The round must not wait for the jobs.
    while (jobs->help()) {
    }
  }
  report();
}

void copy_in_parallel(ThreadPool& pool, std::span<const std::byte> from, std::byte* to, size_t task_bytes) {
  pool.for_each(divide_up(from.size(), task_bytes), [&](size_t task, size_t /*worker*/) {
    const size_t offset = task * task_bytes;
    std::memcpy(to + offset, from.data() + offset, std::min(task_bytes, from.size() - offset));
  });
}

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
  std::future<void> tasks = std::async(std::launch::async, [&] {
    ThreadPool(std::min(count, workers_)).for_each(count, [&](size_t index, size_t) {
      if (!stopping.requested()) guarded([&] { task(index, stopping); });
    });
  });
  do {
    guarded([&] {
      cancellation_.throw_if_requested();
      pass_on_notices();
      if (show_progress && !stopping.requested()) show_progress();
    });
  } while (tasks.wait_for(kTick) != std::future_status::ready);
  tasks.get();
  pass_on_notices();
  if (failure) std::rethrow_exception(failure);
}

WorkQueue::WorkQueue(size_t threads, Kind kind) : jobs_(std::make_shared<PostedJobs>()) {
  jobs_->are_brief = kind == Kind::kBriefJobs;
  try {
    for (size_t index = 0; index < threads; ++index) threads_.emplace_back([jobs = jobs_] { jobs->serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

WorkQueue::~WorkQueue() { stop(); }

void WorkQueue::stop() {
  std::deque<std::function<void()>> dropped;  // A pool that helps may keep `jobs_` for longer.
  {
    const std::lock_guard lock(jobs_->mutex);
    jobs_->stopping = true;
    dropped.swap(jobs_->waiting);
  }
  jobs_->changed.notify_all();
  const IoThread::Deadline deadline = IoThread::brief_deadline();
  for (IoThread& thread : threads_) thread.join_or_abandon(deadline);
}

void WorkQueue::post(std::function<void()> job) {
  {
    const std::lock_guard lock(jobs_->mutex);
    if (jobs_->waiting.empty()) jobs_->neglect = {};
    jobs_->waiting.push_back(std::move(job));
    jobs_->has_waiting = true;
    if (jobs_->are_brief && (jobs_->sleepers < threads_.size() || !jobs_->needs_own_threads())) return;
  }
  // Waking every thread for one job leaves the drives idle while they fight over the lock.
  jobs_->changed.notify_one();
}

}  // namespace millrace
