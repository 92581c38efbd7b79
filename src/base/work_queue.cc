#include "base/work_queue.h"

#include <condition_variable>
#include <deque>
#include <mutex>

namespace millrace {

struct WorkQueue::Jobs {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> waiting;
  bool stopping = false;

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [this] { return stopping || !waiting.empty(); });
      if (stopping) return;
      const std::function<void()> job = std::move(waiting.front());
      waiting.pop_front();
      lock.unlock();
      job();
    }
  }
};

WorkQueue::WorkQueue(size_t threads) : jobs_(std::make_shared<Jobs>()) {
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
  }
  // Waking every thread for one job leaves the drives idle while they fight over the lock.
  jobs_->changed.notify_one();
}

}  // namespace millrace
