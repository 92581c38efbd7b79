#include "app/cli/drive_option.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "app/cli/console.h"
#include "app/cli/interrupt.h"
#include "base/parsing.h"
#include "measure/drive_rate.h"

namespace millrace {
namespace {

constexpr double kLeastRate = 1e6;
constexpr double kMostRate = 1e12;

// "7.1", "7.1GB/s", "550M", "6.6 GiB/s".
std::optional<double> parse_rate(std::string text) {
  // Drive links are sold in bits, so "Gb" cannot be taken for bytes.
  if (text.find("Gb") != std::string::npos || text.find("Mb") != std::string::npos) return std::nullopt;
  text = lower_case(text);
  if (text.ends_with("/s")) text.resize(text.size() - 2);
  constexpr std::array<std::pair<std::string_view, double>, 7> kUnits = {
      {{"gib", 0x1p30}, {"mib", 0x1p20}, {"gb", 1e9}, {"mb", 1e6}, {"g", 1e9}, {"m", 1e6}, {"", 1e9}}};
  const auto [unit, scale] =
      *std::find_if(kUnits.begin(), kUnits.end(), [&](const auto& entry) { return text.ends_with(entry.first); });
  text.resize(text.size() - unit.size());
  if (text.ends_with(' ')) text.pop_back();
  const double rate = parse_real_number(text).value_or(0) * scale;
  if (rate < kLeastRate || rate > kMostRate) return std::nullopt;
  return rate;
}

DriveRequest parse_drive(const std::string& text) {
  const size_t equals = text.rfind('=');
  std::error_code ignored;
  if (equals == std::string::npos || std::filesystem::is_directory(text, ignored)) return {text};
  const std::optional<double> rate = parse_rate(text.substr(equals + 1));
  if (!rate) {
    fail("{} is not a rate from 1 MB/s to 1000 GB/s, such as 7.1 (GB/s) or 550MB/s", quote(text.substr(equals + 1)));
  }
  return {text.substr(0, equals), rate};
}

}  // namespace

void declare_drives(Options& options, std::vector<DriveRequest>& drives, std::vector<std::filesystem::path>& replaced) {
  options.option(
      "--drive", "PATH[=RATE]", "A folder on a drive, and its GB/s (default: measured). Give every drive to be used",
      [&drives](const std::string& text) { drives.push_back(parse_drive(text)); }, Options::Count::kRepeated);
  options.option(
      "--replace-drive", "PATH", "The drive that was at PATH is gone for good, and what is there now takes its place",
      [&replaced](const std::string& text) { replaced.push_back(parse_drive(text).path); }, Options::Count::kRepeated);
}

double measure_new_drive(const std::filesystem::path& folder) {
  console().note(fmt::format("measuring {}", quote_path(folder)));
  return measure_drive_rate(folder, interruption());
}

}  // namespace millrace
