#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "storage/reading/read_scheduler.h"
#include "support/files.h"

namespace millrace {

std::string random_bytes(size_t count, uint64_t seed = 1);
std::string text_of(std::span<const std::byte> bytes);

// Holds reads until the test ends them, so that the order of events is the test's and not the clock's.
class ManualDrive final : public Drive {
 public:
  std::string_view method() const override { return "manual"; }
  void submit(DriveRead read) override;

  size_t pending() const;
  // The oldest read, waiting for one if need be.
  DriveRead take();
  // Ends reads well until none is pending, and returns their offsets.
  std::vector<uint64_t> serve_all();
  static void serve(const DriveRead& read);

 private:
  mutable std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<DriveRead> reads_;
};

// One file of random bytes, in extents of a page.
class PagedFile final : public WeightMap {
 public:
  using Homes = std::function<std::vector<uint32_t>(uint64_t page)>;

  PagedFile(size_t size_bytes, const std::vector<double>& rates, Homes homes, bool checksums);

  const std::vector<DriveInfo>& drives() const override { return drives_; }
  std::vector<Extent> extents_of(const ShardRange& range) const override;
  std::string bytes_in(const ShardRange& range) const { return content_.substr(range.offset, range.size_bytes); }

  std::optional<uint64_t> packed_page;  // Its homes claim to hold it packed.

 private:
  TemporaryFolder folder_;
  std::string content_;
  std::shared_ptr<const File> file_;
  std::vector<DriveInfo> drives_;
  Homes homes_;
  bool checksums_;
};

// A scheduler over manual drives.
struct SchedulerRig {
  static constexpr size_t kFilePages = 1024;
  static constexpr double kNever = 1e6;

  struct Options {
    std::vector<double> rates = {1e9};
    PagedFile::Homes homes = [](uint64_t) { return std::vector<uint32_t>{0}; };
    bool checksums = false;
    double straggler_seconds = kNever;
    double hung_seconds = kNever;
  };

  explicit SchedulerRig(const Options& options);

  // Whole pages, but for an unaligned start and end.
  static ShardRange range(uint64_t first_page, uint64_t pages) {
    return {0, first_page * kPageBytes + 24, pages * kPageBytes - 100};
  }
  std::shared_ptr<Fetch> start(const ShardRange& wanted, Priority priority = Priority::kDemand) {
    return scheduler->start(wanted, "expert 7 of layer 3", buffers, priority);
  }

  PagedFile file;
  BufferPool buffers{256 * kPageBytes};
  Cancellation cancellation;
  std::vector<ManualDrive*> drives;
  std::vector<std::string> notices;
  std::unique_ptr<ReadScheduler> scheduler;
};

}  // namespace millrace
