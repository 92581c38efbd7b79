#include "base/work_queue.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

namespace millrace {

struct WorkQueue::Jobs {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> waiting;
  bool stopping = false;
  bool are_brief = false;
  size_t sleepers = 0;

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      ++sleepers;
      changed.wait(lock, [this] { return stopping || !waiting.empty(); });
      --sleepers;
      if (stopping) return;
      const std::function<void()> job = std::move(waiting.front());
      waiting.pop_front();
      const size_t helpers = are_brief ? std::min<size_t>({waiting.size(), sleepers, 2}) : 0;
      lock.unlock();
      for (size_t woken = 0; woken < helpers; ++woken) changed.notify_one();
      job();
    }
  }
};

WorkQueue::WorkQueue(size_t threads, Kind kind) : jobs_(std::make_shared<Jobs>()) {
  jobs_->are_brief = kind == Kind::kBriefJobs;
  for (size_t index = 0; index < threads; ++index) threads_.emplace_back([jobs = jobs_] { jobs->serve(); });
}

WorkQueue::~WorkQueue() {
  {
    const std::lock_guard lock(jobs_->mutex);
    jobs_->stopping = true;
  }
  jobs_->changed.notify_all();
  const IoThread::Deadline deadline = IoThread::brief_deadline();
  for (IoThread& thread : threads_) thread.join_or_abandon(deadline);
}

void WorkQueue::post(std::function<void()> job) {
  {
    const std::lock_guard lock(jobs_->mutex);
    jobs_->waiting.push_back(std::move(job));
    if (jobs_->are_brief && jobs_->sleepers < threads_.size()) return;
  }
  // Waking every thread for one job leaves the drives idle while they fight over the lock.
  jobs_->changed.notify_one();
}

}  // namespace millrace
