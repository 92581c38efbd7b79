#include "measure/emulation/memory_drives.h"

#include <algorithm>
#include <cstring>

#include "base/system.h"
#include "base/work_queue.h"

namespace millrace {
namespace {

// A server's core copies 5 to 10 GB/s, and other cores must be left to check what these deliver.
constexpr size_t kMaxThreads = 8;

class MemoryDrive final : public Drive {
 public:
  MemoryDrive(std::shared_ptr<const HostMemory> content, std::shared_ptr<WorkQueue> threads)
      : content_(std::move(content)), threads_(std::move(threads)) {}

  std::string_view method() const override { return "copying"; }

  bool is_in_place(const DriveRead& read) const override {
    return read.destination.data() == content_->data() + read.offset;
  }

  void submit(DriveRead read) override {
    threads_->post([content = content_, read = std::move(read)] {
      const uint64_t offset = std::min<uint64_t>(read.offset, content->size_bytes());
      const size_t size_bytes = std::min<uint64_t>(read.destination.size(), content->size_bytes() - offset);
      if (read.destination.data() != content->data() + offset)
        std::memcpy(read.destination.data(), content->data() + offset, size_bytes);
      read.done(static_cast<int64_t>(size_bytes));
    });
  }

 private:
  std::shared_ptr<const HostMemory> content_;
  std::shared_ptr<WorkQueue> threads_;
};

}  // namespace

std::vector<std::unique_ptr<Drive>> make_memory_drives(const std::shared_ptr<const HostMemory>& content, size_t count) {
  const auto threads = std::make_shared<WorkQueue>(std::min(usable_cores(), kMaxThreads), WorkQueue::Kind::kBriefJobs);
  std::vector<std::unique_ptr<Drive>> drives;
  while (drives.size() < count) drives.push_back(std::make_unique<MemoryDrive>(content, threads));
  return drives;
}

}  // namespace millrace
