#include "measure/drive_survey.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace millrace {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kGigabyte = 1e9;

// Three significant digits, and never an exponent.
std::string format_figure(double value) {
  const int decimals = std::clamp(2 - static_cast<int>(std::floor(std::log10(value))), 0, 9);
  return fmt::format("{:.{}f}", value, decimals);
}

const char* caching_name(Caching caching) {
  constexpr std::array kNames = {"bypassed", "dropped", "out_of_reach", "memory_only"};
  return kNames.at(static_cast<size_t>(caching));
}

// How far a drive's figures can be trusted.
std::vector<std::string> cautions_of(const SurveyedDrive& drive) {
  std::vector<std::string> cautions;
  if (drive.caching == Caching::kMemoryOnly) {
    cautions.emplace_back("this folder is in memory (tmpfs), so the figures are of no drive, and a restart empties it");
    return cautions;
  }
  if (drive.caching == Caching::kDropped) {
    cautions.emplace_back(
        "no direct reads here, so the page cache was dropped after each read; the figures include a copy, and are too "
        "high if the system kept pages all the same");
  }
  if (drive.caching == Caching::kOutOfReach) {
    cautions.emplace_back(
        "this file system or its server has a cache that cannot be bypassed; trust the figures only if more was read "
        "than that cache holds (--trial-mb)");
  }
  const auto is_virtual = [](const Disk& disk) {
    return disk.name.starts_with("vd") || disk.name.starts_with("xvd") || disk.name.starts_with("loop");
  };
  if (std::ranges::any_of(drive.location.disks, is_virtual)) {
    cautions.emplace_back("this is a virtual disk; the figures are too high if its host cached what was read");
  }
  if (drive.sample_bytes < kDefaultSampleBytes / 2) {
    cautions.push_back(fmt::format("only {} was read over and over, which a drive's own cache may hold",
                                   format_bytes(drive.sample_bytes)));
  }
  return cautions;
}

std::string format_drive(const SurveyedDrive& drive) {
  std::string hardware = drive.location.file_system;
  for (const Disk& disk : drive.location.disks) hardware += (hardware.empty() ? "" : ", ") + disk.name;
  const std::string source = drive.existing_files == 0 ? "a trial file"
                                                       : fmt::format("{} existing file{}", drive.existing_files,
                                                                     drive.existing_files == 1 ? "" : "s");
  std::string text = fmt::format("{}{}: {} in {}, read with {}\n  GB/s, in flight:", quote_path(drive.folder),
                                 hardware.empty() ? "" : " (" + hardware + ")", format_bytes(drive.sample_bytes),
                                 source, drive.method);
  for (const size_t queue_depth : kSurveyQueueDepths) text += fmt::format("{:>9}", queue_depth);
  for (const auto& [pattern, rate] : drive.patterns) {
    if (pattern.queue_depth == kSurveyQueueDepths.front())
      text += fmt::format("\n{:>8} KiB reads", pattern.read_bytes / kKiB);
    text += fmt::format("{:>9}", format_figure(rate / kGigabyte));
  }
  for (const std::string& caution : cautions_of(drive)) text += "\n  Caution: " + caution + ".";
  return text + "\n\n";
}

std::string format_totals(const DriveSurvey& survey) {
  std::string text = fmt::format("GB/s as the engine reads ({} KiB, {} in flight):\n     alone  together\n",
                                 kEnginePattern.read_bytes / kKiB, kEnginePattern.queue_depth);
  const auto add_row = [&](double alone_rate, double together_rate, std::string_view name) {
    text += fmt::format("{:>10}{:>10}  {}\n", format_figure(alone_rate / kGigabyte),
                        format_figure(together_rate / kGigabyte), name);
  };
  for (const SurveyedDrive& drive : survey.drives) {
    add_row(drive.alone_bytes_per_second, drive.together_bytes_per_second, quote_path(drive.folder));
  }
  if (survey.drives.size() > 1) add_row(survey.alone_bytes_per_second(), survey.together_bytes_per_second(), "in all");
  return text + "\n";
}

std::string format_findings(const DriveSurvey& survey) {
  std::string text;
  for (const RepeatedPath& path : survey.repeated_paths) {
    text += fmt::format("{} shares {} with {}, so it adds no speed and is left out.\n", quote_path(path.folder),
                        path.shared, quote_path(survey.drives[path.drive].folder));
  }
  for (const auto& [link, parent] : survey.links) {
    for (const size_t drive : link.drives) {
      if (drive != link.drives.front()) text += drive == link.drives.back() ? " and " : ", ";
      text += quote_path(survey.drives[drive].folder);
    }
    text += fmt::format(" slow each other: {} together, against {} for the sum of each alone.\n",
                        format_rate(link.together_rate), format_rate(link.alone_rate));
    text += parent.empty() ? "  They share a link that the system does not show, or the processor cannot keep up.\n"
                           : fmt::format("  They are behind {}; try another port or slot for one.\n", parent);
  }
  if (survey.links.empty() && survey.together_bytes_per_second() < kClearlySlower * survey.alone_bytes_per_second()) {
    text += "The drives were slower together, but further trials found no shared link; one may be hot, or in use.\n";
  }
  return text.empty() ? text : text + "\n";
}

std::string format_limits(const DriveLimits& limits) {
  return fmt::format(
      "Limits that the drives set for the released Kimi K3 (calculated, not a run; trunk in memory, no cache):\n"
      "  at most {} tokens/s, at {} a token\n"
      "  at least {} for a prompt that uses every expert, {}\n\n",
      format_figure(limits.tokens_per_second), format_bytes(limits.token_bytes), format_duration(limits.prompt_seconds),
      format_bytes(limits.prompt_bytes));
}

Json drive_json(const SurveyedDrive& drive) {
  Json disks = Json::array();
  for (const Disk& disk : drive.location.disks) disks.push_back(disk.name);
  Json patterns = Json::array();
  for (const auto& [pattern, rate] : drive.patterns) {
    patterns.push_back(
        {{"read_bytes", pattern.read_bytes}, {"queue_depth", pattern.queue_depth}, {"bytes_per_second", rate}});
  }
  return {{"path", drive.folder.string()},
          {"file_system", drive.location.file_system},
          {"disks", disks},
          {"method", drive.method},
          {"sample_bytes", drive.sample_bytes},
          {"existing_files", drive.existing_files},
          {"cache", caching_name(drive.caching)},
          {"cautions", cautions_of(drive)},
          {"patterns", patterns},
          {"alone_bytes_per_second", drive.alone_bytes_per_second},
          {"together_bytes_per_second", drive.together_bytes_per_second}};
}

}  // namespace

std::string place_command(const DriveSurvey& survey) {
  std::string command = "millrace place --model-root DIR";
  for (const SurveyedDrive& drive : survey.drives) {
    const std::string path = drive.folder.string();
    // The engine reads from all drives at once, so those are the rates to stripe by.
    command += fmt::format(" --drive {}={}", shell_word(path.starts_with('-') ? "./" + path : path),
                           format_figure(drive.together_bytes_per_second / kGigabyte));
  }
  return command;
}

std::string format_survey(const DriveSurvey& survey) {
  std::string text;
  for (const SurveyedDrive& drive : survey.drives) text += format_drive(drive);
  return text + format_totals(survey) + format_findings(survey) +
         format_limits(drive_limits(released_config(), survey.together_bytes_per_second())) +
         "To place the model in DIR on these drives:\n  " + place_command(survey) + "\n";
}

std::string format_survey_json(const DriveSurvey& survey) {
  Json drives = Json::array();
  for (const SurveyedDrive& drive : survey.drives) drives.push_back(drive_json(drive));
  Json repeated = Json::array();
  for (const RepeatedPath& path : survey.repeated_paths) {
    repeated.push_back({{"path", path.folder.string()}, {"drive", path.drive}, {"shared", path.shared}});
  }
  Json links = Json::array();
  for (const auto& [link, parent] : survey.links) {
    links.push_back({{"drives", link.drives},
                     {"alone_bytes_per_second", link.alone_rate},
                     {"together_bytes_per_second", link.together_rate},
                     {"parent", parent.empty() ? Json() : Json(parent)}});
  }
  const DriveLimits limits = drive_limits(released_config(), survey.together_bytes_per_second());
  const Json result = {{"drives", drives},
                       {"repeated_paths", repeated},
                       {"shared_links", links},
                       {"alone_bytes_per_second", survey.alone_bytes_per_second()},
                       {"together_bytes_per_second", survey.together_bytes_per_second()},
                       {"calculated_limits",
                        {{"token_bytes", limits.token_bytes},
                         {"tokens_per_second", limits.tokens_per_second},
                         {"prompt_bytes", limits.prompt_bytes},
                         {"prompt_seconds", limits.prompt_seconds}}},
                       {"place_command", place_command(survey)}};
  // A path need not be UTF-8.
  return result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace millrace
