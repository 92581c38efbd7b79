// Measuring drives alone and together, and what the figures mean.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "measure/drive_rate.h"
#include "measure/drive_topology.h"
#include "storage/checkpoint/config.h"

namespace millrace {

// A rate below this share of another is clearly slower, beyond what two trials of one drive differ by.
inline constexpr double kClearlySlower = 0.85;

// Drives that slow each other down.
struct SharedLink {
  std::vector<size_t> drives;  // Ascending.
  double alone_rate = 0;       // The sum of each alone.
  double together_rate = 0;
};

// Reads from just these drives at once, and gives their rates in the same order.
using JointTrial = std::function<std::vector<double>(const std::vector<size_t>& drives)>;

// From each drive's rate alone and with all others reading. It runs further trials only if some drive was slowed: at
// most N + 1 for each of N drives.
std::vector<SharedLink> find_shared_links(std::span<const double> alone_rates, std::span<const double> together_rates,
                                          const JointTrial& trial);

// The best that drives allow with no expert cache, the trunk in memory, and computing that costs no time.
struct DriveLimits {
  uint64_t token_bytes = 0;
  uint64_t prompt_bytes = 0;  // Every expert once, which is what all but short prompts need.
  double tokens_per_second = 0;
  double prompt_seconds = 0;
};

DriveLimits drive_limits(const ModelConfig& config, double rate);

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

// Tables and findings for a reader, with the limits for the released model.
std::string format_survey(const DriveSurvey& survey);

// The same as one line of JSON.
std::string format_survey_json(const DriveSurvey& survey);

// The shell command that places a model on these drives, with DIR for the model's folder.
std::string place_command(const DriveSurvey& survey);

}  // namespace millrace
