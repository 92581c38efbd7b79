#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include "base/host_memory.h"
#include "base/io_thread.h"
#include "storage/drive.h"

namespace millrace {
namespace {

constexpr size_t kThreads = 16;

int64_t read_fully(const DriveRead& read) {
  size_t done = 0;
  while (done < read.destination.size()) {
    const ssize_t count = ::pread(read.file->descriptor(), read.destination.data() + done,
                                  read.destination.size() - done, static_cast<off_t>(read.offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return -errno;
    done += static_cast<size_t>(count);
    // A direct read ends off a page only at the file's end, and could not go on from there.
    if (count == 0 || (read.file->bypasses_cache() && done % kPageBytes != 0)) break;
  }
  if (!read.file->bypasses_cache()) read.file->drop_cached(read.offset, read.destination.size());
  return static_cast<int64_t>(done);
}

struct ReadQueue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<DriveRead> reads;
  bool stopping = false;

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [this] { return stopping || !reads.empty(); });
      if (stopping) return;
      const DriveRead read = std::move(reads.front());
      reads.pop_front();
      lock.unlock();
      read.done(read_fully(read));
    }
  }
};

class PreadDrive final : public Drive {
 public:
  PreadDrive() {
    for (size_t index = 0; index < kThreads; ++index) threads_.emplace_back([queue = queue_] { queue->serve(); });
  }

  ~PreadDrive() override {
    {
      const std::lock_guard lock(queue_->mutex);
      queue_->stopping = true;
    }
    queue_->changed.notify_all();
    const IoThread::Deadline deadline = IoThread::brief_deadline();
    for (IoThread& thread : threads_) thread.join_or_abandon(deadline);
  }

  std::string_view method() const override { return "pread"; }

  void submit(DriveRead read) override {
    {
      const std::lock_guard lock(queue_->mutex);
      queue_->reads.push_back(std::move(read));
    }
    // Waking every thread for one read leaves the drive idle while they fight over the lock.
    queue_->changed.notify_one();
  }

 private:
  std::shared_ptr<ReadQueue> queue_ = std::make_shared<ReadQueue>();
  std::vector<IoThread> threads_;
};

}  // namespace

std::unique_ptr<Drive> make_pread_drive() { return std::make_unique<PreadDrive>(); }

}  // namespace millrace
