#include <unistd.h>

#include <cerrno>

#include "base/host_memory.h"
#include "base/work_queue.h"
#include "storage/drives/drive.h"

namespace millrace {
namespace {

constexpr size_t kThreads = 16;

int64_t read_from_source(const DriveRead& read) try {
  read.file->read_at(read.offset + read.lead_bytes, read.destination.subspan(read.lead_bytes, read.wanted_bytes));
  return static_cast<int64_t>(read.destination.size());
} catch (const std::exception& error) {
  if (read.failure != nullptr) *read.failure = error.what();
  return -EIO;
}

int64_t read_fully(const DriveRead& read) {
  if (read.file->source() != nullptr) return read_from_source(read);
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

class PreadDrive final : public Drive {
 public:
  std::string_view method() const override { return "pread"; }

  void submit(DriveRead read) override {
    threads_.post([read = std::move(read)] { read.done(read_fully(read)); });
  }

 private:
  WorkQueue threads_{kThreads};
};

}  // namespace

std::unique_ptr<Drive> make_pread_drive() { return std::make_unique<PreadDrive>(); }

}  // namespace millrace
