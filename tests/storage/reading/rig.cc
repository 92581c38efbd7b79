#include "rig.h"

#include "base/checksum.h"
#include "base/random.h"

namespace millrace {

std::string random_bytes(size_t count, uint64_t seed) {
  Random random(seed);
  std::vector<uint64_t> words(count / sizeof(uint64_t) + 1);
  for (uint64_t& word : words) word = random.next();
  return text_of(std::as_bytes(std::span(words)).first(count));
}

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

void ManualDrive::submit(DriveRead read) {
  const std::lock_guard lock(mutex_);
  reads_.push_back(std::move(read));
  submitted_.notify_one();
}

size_t ManualDrive::pending() const {
  const std::lock_guard lock(mutex_);
  return reads_.size();
}

DriveRead ManualDrive::take() {
  std::unique_lock lock(mutex_);
  require(submitted_.wait_for(lock, std::chrono::seconds(60), [this] { return !reads_.empty(); }), "a read comes");
  DriveRead read = std::move(reads_.front());
  reads_.pop_front();
  return read;
}

void ManualDrive::serve(const DriveRead& read) {
  read.file->read_at(read.offset, read.destination);
  read.done(static_cast<int64_t>(read.destination.size()));
}

std::vector<uint64_t> ManualDrive::serve_all() {
  std::vector<uint64_t> offsets;
  while (pending() > 0) {
    const DriveRead read = take();
    offsets.push_back(read.offset);
    serve(read);
  }
  return offsets;
}

PagedFile::PagedFile(size_t size_bytes, const std::vector<double>& rates, Homes homes, bool checksums)
    : content_(random_bytes(size_bytes)), homes_(std::move(homes)), checksums_(checksums) {
  write_bytes(folder_ / "weights", content_);
  file_ = std::make_shared<File>(File::open(folder_ / "weights"));
  for (const double rate : rates) drives_.push_back({fmt::format("/mnt/{}", drives_.size()), false, rate});
}

std::vector<Extent> PagedFile::extents_of(const ShardRange& range) const {
  std::vector<Extent> extents;
  const uint64_t end = range.offset + range.size_bytes;
  for (uint64_t offset = range.offset; offset < end; offset += extents.back().size_bytes) {
    Extent extent{offset, std::min(end, round_up(offset + 1, kPageBytes)) - offset};
    if (checksums_) extent.checksum = checksum_of(bytes_of(content_).subspan(offset, extent.size_bytes));
    for (const uint32_t drive : homes_(offset / kPageBytes))
      extent.homes.push_back({drive, file_, offset, offset / kPageBytes == packed_page ? 100U : 0U});
    extents.push_back(extent);
  }
  return extents;
}

SchedulerRig::SchedulerRig(const Options& options)
    : file(kFilePages * kPageBytes, options.rates, options.homes, options.checksums) {
  std::vector<std::unique_ptr<Drive>> owned;
  while (drives.size() < options.rates.size()) {
    auto drive = std::make_unique<ManualDrive>();
    drives.push_back(drive.get());
    owned.push_back(std::move(drive));
  }
  const Notice notice = [this](const std::string& line) { notices.push_back(line); };
  scheduler = std::make_unique<ReadScheduler>(
      file, std::move(owned), cancellation,
      SchedulerOptions{notice, nullptr, options.straggler_seconds, options.hung_seconds});
}

}  // namespace millrace
