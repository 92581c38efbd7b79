#include "storage/drives/drive.h"

#include <unistd.h>
#include <algorithm>
#include <cerrno>

#include "base/host_memory.h"
#include "base/system.h"
#include "base/threads.h"

namespace millrace {

#ifndef __linux__
std::unique_ptr<Drive> make_uring_drive() { return nullptr; }
#endif

std::unique_ptr<Drive> make_drive(bool bypasses_cache) {
  // Cached reads are copies, which a pool makes in parallel; it also drops the pages afterwards.
  std::unique_ptr<Drive> drive = bypasses_cache ? make_uring_drive() : nullptr;
  return drive ? std::move(drive) : make_pread_drive();
}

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
    threads_.post([read = std::move(read)] {
      ask_for_prompt_wake_ups();
      read.done(read_fully(read));
    });
  }

 private:
  WorkQueue threads_{kThreads};
};

}  // namespace

std::unique_ptr<Drive> make_pread_drive() { return std::make_unique<PreadDrive>(); }

namespace {

constexpr double kUnknownBytesPerSecond = 2e9;
// The guess weighs as much as this much reading.
constexpr double kGuessSeconds = 1e-3;
constexpr double kKeptPerRead = 0.96;
// One pause counts for no more than this. Taken in full, it would make a drive look too slow ever to be tried again.
constexpr double kPauseSeconds = 0.02;
// Lets the least latency rise again when a drive slows for good.
constexpr double kLatencyGrowthPerRead = 1.05;

}  // namespace

DriveMeter::DriveMeter(double guessed_bytes_per_second)
    : recent_bytes_((guessed_bytes_per_second > 0 ? guessed_bytes_per_second : kUnknownBytesPerSecond) * kGuessSeconds),
      recent_seconds_(kGuessSeconds) {}

void DriveMeter::begin_read(uint64_t size_bytes, double now_seconds) {
  if (bytes_in_flight_ == 0) busy_since_seconds_ = last_event_seconds_ = now_seconds;
  bytes_in_flight_ += size_bytes;
}

void DriveMeter::end_read(uint64_t size_bytes, double start_seconds, double now_seconds) {
  const double seconds = now_seconds - last_event_seconds_;
  last_event_seconds_ = now_seconds;
  busy_seconds_ += seconds;
  bytes_in_flight_ -= size_bytes;
  recent_bytes_ = recent_bytes_ * kKeptPerRead + static_cast<double>(size_bytes);
  recent_seconds_ =
      recent_seconds_ * kKeptPerRead + std::clamp(seconds, 1e-9, std::max(kPauseSeconds, recent_seconds_));
  const double latency = now_seconds - start_seconds;
  // A read that queued says nothing of a rise. It would deepen the queue, which would seem a further rise.
  const double growth = start_seconds == busy_since_seconds_ ? kLatencyGrowthPerRead : 1;
  latency_seconds_ = latency_seconds_ > 0 ? std::min(latency, latency_seconds_ * growth) : latency;
}

}  // namespace millrace
