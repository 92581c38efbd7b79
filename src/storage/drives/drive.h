// A drive as a queue of reads, and the measurement of its rate.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/file.h"

namespace millrace {

// No caller keeps more reads than this in flight on one drive.
inline constexpr size_t kMaxReadsInFlight = 64;

// The offset, the destination's address and its size are multiples of kPageBytes.
struct DriveRead {
  std::shared_ptr<const File> file;
  uint64_t offset = 0;
  std::span<std::byte> destination;
  // Called once, on the drive's own thread, with the bytes read (fewer at the file's end) or minus an errno. It may
  // submit more reads. It must keep the destination alive, since a hung read can outlive the Drive.
  std::function<void(int64_t result)> done;
  // For a file with a ByteSource: the bytes that count, and where the words for a failure go. `done` keeps that alive.
  uint64_t lead_bytes = 0;
  uint64_t wanted_bytes = 0;
  std::string* failure = nullptr;
};

// Asynchronous reads from one device. Destroying it abandons the reads that have not ended.
class Drive {
 public:
  virtual ~Drive() = default;
  virtual std::string_view method() const = 0;
  // Whether the read's bytes lie at its destination already. See WeightMap::in_place_memory_of().
  virtual bool is_in_place(const DriveRead& /*read*/) const { return false; }
  // Thread-safe. Never blocks, and never calls `done` itself.
  virtual void submit(DriveRead read) = 0;
};

// A pool of threads that call pread. It works everywhere, and alone can read a file that has a ByteSource.
std::unique_ptr<Drive> make_pread_drive();

// Null where io_uring is missing or forbidden, as in most containers.
std::unique_ptr<Drive> make_uring_drive();

// The best of those for files that do, or do not, bypass the page cache.
std::unique_ptr<Drive> make_drive(bool bypasses_cache);

// Learns a drive's present rate and latency from the reads that it serves.
class DriveMeter {
 public:
  // A guess of 0 is none.
  explicit DriveMeter(double guessed_bytes_per_second);

  void begin_read(uint64_t size_bytes, double now_seconds);
  void end_read(uint64_t size_bytes, double start_seconds, double now_seconds);

  // While busy, over about the last two dozen reads.
  double bytes_per_second() const { return recent_bytes_ / recent_seconds_; }
  // The least that a read has taken lately.
  double latency_seconds() const { return latency_seconds_; }
  uint64_t bytes_in_flight() const { return bytes_in_flight_; }

  double busy_seconds() const { return busy_seconds_; }
  // When the present or last stretch with reads in flight began.
  double busy_since_seconds() const { return busy_since_seconds_; }

 private:
  double recent_bytes_;
  double recent_seconds_;
  double latency_seconds_ = 0;
  uint64_t bytes_in_flight_ = 0;
  double last_event_seconds_ = 0;
  double busy_seconds_ = 0;
  double busy_since_seconds_ = 0;
};

}  // namespace millrace
