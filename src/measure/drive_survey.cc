#include "measure/drive_survey.h"

#include <algorithm>
#include <future>
#include <numeric>

#include "base/error.h"
#include "base/stopwatch.h"
#include "measure/floor.h"
#include "storage/checkpoint/layout.h"

namespace millrace {
namespace {

// A smallest set of drives, itself among them, in whose company `slowed` stays below `limit_rate`. Leaving drives out
// one by one also finds a link that has room for any two of them, which trials of pairs would miss.
std::vector<size_t> find_rivals(size_t slowed, double limit_rate, size_t drives, const JointTrial& trial) {
  std::vector<size_t> company = {slowed};
  for (size_t other = 0; other < drives; ++other) {
    if (other != slowed) company.push_back(other);
  }
  for (size_t other = 0; other < drives; ++other) {
    if (other == slowed) continue;
    std::vector<size_t> fewer = company;
    std::erase(fewer, other);
    if (trial(fewer).front() < limit_rate) company = fewer;
  }
  return company;
}

}  // namespace

std::vector<SharedLink> find_shared_links(std::span<const double> alone_rates, std::span<const double> together_rates,
                                          const JointTrial& trial) {
  require(alone_rates.size() == together_rates.size(), "each drive has both rates");
  const size_t drives = alone_rates.size();
  std::vector<size_t> group_of(drives);
  std::iota(group_of.begin(), group_of.end(), 0);
  for (size_t drive = 0; drive < drives; ++drive) {
    const double limit_rate = kClearlySlower * alone_rates[drive];
    if (together_rates[drive] >= limit_rate || std::ranges::count(group_of, group_of[drive]) > 1) continue;
    for (const size_t rival : find_rivals(drive, limit_rate, drives, trial)) {
      std::ranges::replace(group_of, size_t{group_of[rival]}, size_t{group_of[drive]});
    }
  }

  std::vector<SharedLink> links;
  for (size_t group = 0; group < drives; ++group) {
    SharedLink link;
    for (size_t drive = 0; drive < drives; ++drive) {
      if (group_of[drive] == group) link.drives.push_back(drive);
    }
    if (link.drives.size() < 2) continue;
    // Fresh trials, back to back, so that one disturbed trial or a drive that has since grown hot is not called a link.
    const std::vector<double> joint_rates = trial(link.drives);
    bool confirmed = false;
    for (size_t member = 0; member < link.drives.size(); ++member) {
      const double alone_rate = trial({link.drives[member]}).front();
      link.alone_rate += alone_rate;
      confirmed = confirmed || joint_rates[member] < kClearlySlower * alone_rate;
    }
    link.together_rate = sum_of(joint_rates);
    if (confirmed) links.push_back(link);
  }
  return links;
}

DriveLimits drive_limits(const ModelConfig& config, double rate) {
  const uint64_t one_expert_a_layer_bytes = config.routed_layers() * expert_layout(config.moe).size_bytes;
  const uint64_t token_bytes = config.moe.experts_per_token * one_expert_a_layer_bytes;
  const uint64_t prompt_bytes = config.moe.experts * one_expert_a_layer_bytes;
  return {token_bytes, prompt_bytes, rate / static_cast<double>(token_bytes), static_cast<double>(prompt_bytes) / rate};
}

namespace {

// Sorts the folders into drives and repeated paths.
DriveSurvey plan_survey(std::span<const std::filesystem::path> folders) {
  std::vector<DriveLocation> locations;
  for (const auto& folder : folders) {
    check_drive_folder(folder);
    locations.push_back(locate_drive(folder));
  }
  const std::vector<std::optional<SameDevice>> same = find_same_devices(locations);
  DriveSurvey survey;
  std::vector<size_t> drive_of(folders.size());
  for (size_t index = 0; index < folders.size(); ++index) {
    if (same[index]) continue;
    drive_of[index] = survey.drives.size();
    SurveyedDrive& drive = survey.drives.emplace_back();
    drive.folder = folders[index];
    drive.location = locations[index];
  }
  for (size_t index = 0; index < folders.size(); ++index) {
    if (const std::optional<SameDevice>& repeat = same[index]) {
      survey.repeated_paths.push_back({folders[index], drive_of[repeat->other], repeat->shared});
    }
  }
  return survey;
}

class Surveyor {
 public:
  Surveyor(DriveSurvey& survey, const SurveyOptions& options, const Cancellation& cancellation)
      : survey_(survey), options_(options), cancellation_(cancellation) {}

  void run() {
    // All samples come first: a folder that has none then fails early, and fresh writes get time to settle.
    for (SurveyedDrive& drive : survey_.drives) take_sample(drive);
    const bool several = probes_.size() > 1;
    trials_left_ = probes_.size() * kSurveyReadBytes.size() * kSurveyQueueDepths.size() + (several ? 1 : 0);
    for (size_t index = 0; index < probes_.size(); ++index) measure_alone(survey_.drives[index], probes_[index]);
    if (several) measure_all();
  }

 private:
  void show(const std::string& line) const {
    if (options_.show_status) options_.show_status(line);
  }

  // Runs the next of the trials that are left on another thread, so that the status moves during a long one.
  template <typename Trial>
  auto run_trial(const std::string& activity, Trial trial) {
    constexpr std::chrono::milliseconds kStatusPeriod(200);
    const double planned_seconds = static_cast<double>(trials_left_--) * options_.trial_seconds;
    const Stopwatch time;
    auto result = std::async(std::launch::async, trial);
    do {
      show(fmt::format("{} {} left", activity, format_duration(std::max(0.0, planned_seconds - time.seconds()))));
    } while (result.wait_for(kStatusPeriod) != std::future_status::ready);
    return result.get();
  }

  void take_sample(SurveyedDrive& drive) {
    const auto progress = [&, time = Stopwatch()](uint64_t done_bytes, uint64_t total_bytes) {
      const double rest = static_cast<double>(total_bytes - done_bytes) / static_cast<double>(done_bytes);
      show(fmt::format("writing a trial file in {}: {} of {}, {} left", quote_path(drive.folder),
                       format_bytes(done_bytes), format_bytes(total_bytes), format_duration(rest * time.seconds())));
    };
    const DriveProbe& probe =
        probes_.emplace_back(take_drive_sample(drive.folder, options_.sample_bytes, progress, cancellation_));
    drive.method = probe.method();
    drive.sample_bytes = probe.sample().size_bytes;
    drive.existing_files = probe.sample().is_trial_file ? 0 : probe.sample().files.size();
    drive.caching = probe.sample().caching;
  }

  void measure_alone(SurveyedDrive& drive, DriveProbe& probe) {
    for (const size_t read_bytes : kSurveyReadBytes) {
      for (const size_t queue_depth : kSurveyQueueDepths) {
        const ReadPattern pattern = {read_bytes, queue_depth};
        const double rate = run_trial(fmt::format("reading {},", quote_path(drive.folder)), [&] {
          return probe.bytes_per_second(pattern, options_.trial_seconds, cancellation_);
        });
        drive.patterns.push_back({pattern, rate});
        if (pattern == kEnginePattern) drive.alone_bytes_per_second = drive.together_bytes_per_second = rate;
      }
    }
  }

  std::vector<double> joint_trial(const std::string& activity, const std::vector<size_t>& drives) {
    std::vector<DriveProbe*> probes(drives.size());
    for (size_t member = 0; member < drives.size(); ++member) probes[member] = &probes_[drives[member]];
    return run_trial(activity, [&] { return measure_together(probes, options_.trial_seconds, cancellation_); });
  }

  void measure_all() {
    std::vector<size_t> all(probes_.size());
    std::iota(all.begin(), all.end(), 0);
    const std::vector<double> together_rates = joint_trial("reading all drives together,", all);
    std::vector<double> alone_rates(all.size());
    for (const size_t index : all) {
      alone_rates[index] = survey_.drives[index].alone_bytes_per_second;
      survey_.drives[index].together_bytes_per_second = together_rates[index];
    }
    trials_left_ = all.size() * (all.size() + 1);
    const auto trial = [&](const std::vector<size_t>& drives) {
      return joint_trial("finding which drives slow each other, at most", drives);
    };
    for (const SharedLink& link : find_shared_links(alone_rates, together_rates, trial)) {
      std::vector<DriveLocation> locations;
      locations.reserve(link.drives.size());
      for (const size_t index : link.drives) locations.push_back(survey_.drives[index].location);
      survey_.links.push_back({link, shared_parent(locations)});
    }
  }

  DriveSurvey& survey_;
  const SurveyOptions& options_;
  const Cancellation& cancellation_;
  std::vector<DriveProbe> probes_;  // One for each of the survey's drives.
  size_t trials_left_ = 0;
};

}  // namespace

double DriveSurvey::alone_bytes_per_second() const {
  double sum = 0;
  for (const SurveyedDrive& drive : drives) sum += drive.alone_bytes_per_second;
  return sum;
}

double DriveSurvey::together_bytes_per_second() const {
  double sum = 0;
  for (const SurveyedDrive& drive : drives) sum += drive.together_bytes_per_second;
  return sum;
}

DriveSurvey survey_drives(std::span<const std::filesystem::path> folders, const SurveyOptions& options,
                          const Cancellation& cancellation) {
  require(!folders.empty() && folders.size() <= kMaxSurveyedPaths, "a survey has a fitting number of folders");
  DriveSurvey survey = plan_survey(folders);
  Surveyor(survey, options, cancellation).run();
  return survey;
}

}  // namespace millrace
