#include "storage/placement/locks.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "base/error.h"

namespace millrace {
namespace {

constexpr std::string_view kLockName = "millrace.lock";

int open_folder(const std::filesystem::path& root) { return ::open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); }

// A file system without locks refuses in other ways, and then nobody is kept out.
bool is_refused(int descriptor, int operation) {
  return ::flock(descriptor, operation | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

ReaderLock::ReaderLock(const std::filesystem::path& root) : descriptor_(open_folder(root)) {
  // has_readers() keeps the lock for an instant. Any other program that locks the folder must not stop a run.
  constexpr int kAttempts = 100;
  for (int attempt = 0; attempt < kAttempts && is_refused(descriptor_, LOCK_SH); ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

ReaderLock::~ReaderLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

bool has_readers(const std::filesystem::path& root) {
  const int descriptor = open_folder(root);
  if (descriptor < 0) return false;
  const bool refused = is_refused(descriptor, LOCK_EX);
  ::close(descriptor);
  return refused;
}

File lock_for_writing(const std::filesystem::path& root) {
  if (::access(root.c_str(), W_OK) != 0) {
    fail(
        "cannot write in {}: {}; link its files into a new folder (ln -s FOLDER/* NEW/) and give that as "
        "--model-root",
        quote_path(root), describe_errno(errno));
  }
  File file = File::open_for_update(root / kLockName);
  if (is_refused(file.descriptor(), LOCK_EX)) {
    fail("another millrace place, pack or index is at work in {}; wait until it ends", quote_path(root));
  }
  return file;
}

}  // namespace millrace
