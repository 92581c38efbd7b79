#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "measure/drive_analysis.h"
#include "measure/drive_rate.h"
#include "measure/drive_topology.h"

namespace millrace {

inline constexpr size_t kMaxSurveyedPaths = 32;
inline constexpr std::array<size_t, 3> kSurveyReadBytes = {64 * kKiB, kEnginePattern.read_bytes, 4 * kMiB};
inline constexpr std::array<size_t, 4> kSurveyQueueDepths = {1, 4, 16, kEnginePattern.queue_depth};

struct PatternRate {
  ReadPattern pattern;
  double bytes_per_second = 0;
};

struct SurveyedDrive {
  std::filesystem::path folder;
  DriveLocation location;
  std::string method;
  uint64_t sample_bytes = 0;
  size_t existing_files = 0;  // None for a trial file.
  Caching caching = Caching::kBypassed;
  std::vector<PatternRate> patterns;  // By read size, then queue depth.
  // Both at kEnginePattern.
  double alone_bytes_per_second = 0;
  double together_bytes_per_second = 0;
};

// A path that was not measured, because it is on a drive that was.
struct RepeatedPath {
  std::filesystem::path folder;
  size_t drive = 0;
  std::string shared;
};

struct DriveSurvey {
  struct Link {
    SharedLink rates;
    std::string parent;  // Empty if unknown.
  };

  std::vector<SurveyedDrive> drives;
  std::vector<RepeatedPath> repeated_paths;
  std::vector<Link> links;

  double alone_bytes_per_second() const;
  double together_bytes_per_second() const;
};

struct SurveyOptions {
  double trial_seconds = 1;
  std::optional<uint64_t> sample_bytes;
  // Told what is going on, on the calling thread. May be empty.
  std::function<void(const std::string& line)> show_status;
};

// Measures the drives under these folders, each alone and then together.
DriveSurvey survey_drives(std::span<const std::filesystem::path> folders, const SurveyOptions& options,
                          const Cancellation& cancellation);

}  // namespace millrace
