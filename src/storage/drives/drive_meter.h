#pragma once

#include <cstdint>

namespace millrace {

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
