#include "storage/drives/drive_meter.h"

#include <algorithm>

namespace millrace {
namespace {

constexpr double kUnknownBytesPerSecond = 2e9;
// The guess weighs as much as this much reading.
constexpr double kGuessSeconds = 1e-3;
constexpr double kKeptPerRead = 0.96;
// One pause counts for no more than this. Taken in full, it would make a drive look too slow ever to be tried again.
constexpr double kPauseSeconds = 0.02;
// Lets the least latency rise again when a drive slows for good.
constexpr double kLatencyGrowthPerRead = 1.002;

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
  latency_seconds_ = latency_seconds_ > 0 ? std::min(latency, latency_seconds_ * kLatencyGrowthPerRead) : latency;
}

}  // namespace millrace
