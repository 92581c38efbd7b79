// Timing reads of a drive, and the rate that a placement gives it.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/cancellation.h"
#include "measure/drive_sample.h"
#include "storage/drives/drive.h"

namespace millrace {

struct ReadPattern {
  size_t read_bytes = 0;
  size_t queue_depth = 0;

  bool operator==(const ReadPattern&) const = default;
};

// Reads at random places in the files, each of which must hold a whole read, and throws the data away.
double measure_read_bytes_per_second(Drive& drive, std::span<const std::shared_ptr<const File>> files,
                                     ReadPattern pattern, double seconds,
                                     const Cancellation& cancellation = Cancellation::never());

// How the engine reads experts.
inline constexpr ReadPattern kEnginePattern = {.read_bytes = 512 * kKiB, .queue_depth = 32};

// Bytes a second from the drive that holds `folder`, at kEnginePattern. It takes a few seconds, and reads what
// take_drive_sample() finds or writes.
double measure_drive_rate(const std::filesystem::path& folder, const Cancellation& cancellation,
                          std::optional<uint64_t> sample_bytes = std::nullopt);

// Runs read trials on one sample, one at a time.
class DriveProbe {
 public:
  explicit DriveProbe(DriveSample sample);

  const DriveSample& sample() const { return sample_; }
  std::string_view method() const { return drive_->method(); }
  double bytes_per_second(ReadPattern pattern, double seconds, const Cancellation& cancellation);

 private:
  DriveSample sample_;
  std::unique_ptr<Drive> drive_;
};

// Each one's bytes a second at kEnginePattern, while all of them read.
std::vector<double> measure_together(std::span<DriveProbe* const> probes, double seconds,
                                     const Cancellation& cancellation);

}  // namespace millrace
