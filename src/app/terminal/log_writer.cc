#include "app/terminal/log_writer.h"

#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "base/units.h"

namespace millrace {
namespace {

constexpr size_t kMostBacklogBytes = 256 * kKiB;
constexpr std::chrono::milliseconds kLogPatience(500);

void write_all_to_log(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written_bytes = ::write(STDERR_FILENO, text.data(), text.size());
    if (written_bytes < 0 && errno != EINTR) return;
    if (written_bytes > 0) text.remove_prefix(static_cast<size_t>(written_bytes));
  }
}

}  // namespace

struct LogWriter::Backlog {
  void write_until_closed() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return is_closed || !text.empty(); });
      if (text.empty()) return;
      const std::string taken = std::exchange(text, {});
      lock.unlock();
      write_all_to_log(taken);
      lock.lock();
      unwritten_bytes -= taken.size();
      is_stalled = is_stalled && unwritten_bytes > 0;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::string text;
  size_t unwritten_bytes = 0;
  bool is_stalled = false;
  bool is_closed = false;
};

// The thread may be stuck in a write for ever, so it is never joined.
LogWriter::LogWriter() : backlog_(std::make_shared<Backlog>()) {
  std::thread([backlog = backlog_] { backlog->write_until_closed(); }).detach();
}

LogWriter::~LogWriter() {
  const std::lock_guard lock(backlog_->mutex);
  backlog_->is_closed = true;
  backlog_->changed.notify_all();
}

bool LogWriter::write(std::string_view text) {
  Backlog& backlog = *backlog_;
  std::unique_lock lock(backlog.mutex);
  if (backlog.unwritten_bytes > kMostBacklogBytes) return false;
  backlog.text += text;
  backlog.unwritten_bytes += text.size();
  backlog.changed.notify_all();
  if (!backlog.is_stalled)
    backlog.is_stalled = !backlog.changed.wait_for(lock, kLogPatience, [&] { return backlog.unwritten_bytes == 0; });
  return true;
}

}  // namespace millrace
