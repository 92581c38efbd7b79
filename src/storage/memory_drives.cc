#include "storage/memory_drives.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/system.h"
#include "base/work_queue.h"

namespace millrace {
namespace {

// A server's core copies 5 to 10 GB/s, and other cores must be left to check what these deliver.
constexpr size_t kMaxThreads = 10;

// Like a drive, this writes without first reading the destination into a cache, which saves a third of the traffic.
// Both addresses are multiples of a page.
void copy_past_caches(const std::byte* from, std::byte* to, size_t size_bytes) {
  size_t done_bytes = 0;
#ifdef __SSE2__
#pragma GCC unroll 4
  for (; done_bytes + sizeof(__m128i) <= size_bytes; done_bytes += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done_bytes),
                     _mm_load_si128(reinterpret_cast<const __m128i*>(from + done_bytes)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done_bytes, from + done_bytes, size_bytes - done_bytes);
}

class MemoryDrive final : public Drive {
 public:
  MemoryDrive(std::shared_ptr<const HostMemory> content, std::shared_ptr<WorkQueue> threads)
      : content_(std::move(content)), threads_(std::move(threads)) {}

  std::string_view method() const override { return "copying"; }

  void submit(DriveRead read) override {
    threads_->post([content = content_, read = std::move(read)] {
      const uint64_t offset = std::min<uint64_t>(read.offset, content->size_bytes());
      const size_t size_bytes = std::min<uint64_t>(read.destination.size(), content->size_bytes() - offset);
      copy_past_caches(content->data() + offset, read.destination.data(), size_bytes);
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
