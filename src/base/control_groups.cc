#include "base/system.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "base/units.h"

namespace millrace {
namespace {

// From the top of a controller's tree down to this process. Version 2 has one tree, whose controller has no name.
std::vector<std::filesystem::path> groups_of(const std::filesystem::path& root, const std::string& controller) {
  std::vector<std::filesystem::path> groups = {root / "sys/fs/cgroup" / controller};
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    for (const auto& part : std::filesystem::path(path).relative_path()) groups.push_back(groups.back() / part);
  }
  return groups;
}

void lower_to(uint64_t value, std::optional<uint64_t>& least) { least = std::min(value, least.value_or(value)); }

}  // namespace

std::optional<uint64_t> number_in_file(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional<uint64_t>(number) : std::nullopt;
}

std::optional<uint64_t> control_group_room_bytes(const std::filesystem::path& root) {
  std::optional<uint64_t> room_bytes;
  // Only anonymous memory counts as used: a group gives up its page cache on demand.
  const auto apply_limit = [&](const std::filesystem::path& group, const char* limit_file, const char* used_key) {
    if (const auto limit = number_in_file(group / limit_file))
      lower_to(*limit - std::min(*limit, number_in_file(group / "memory.stat", used_key).value_or(0)), room_bytes);
  };
  for (const auto& group : groups_of(root, "")) {
    apply_limit(group, "memory.max", "anon");
    apply_limit(group, "memory.high", "anon");
  }
  for (const auto& group : groups_of(root, "memory")) apply_limit(group, "memory.limit_in_bytes", "total_rss");
  return room_bytes;
}

std::optional<uint64_t> control_group_cores(const std::filesystem::path& root) {
  std::optional<uint64_t> cores;
  for (const auto& group : groups_of(root, "")) {
    uint64_t quota = 0;
    uint64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period && period > 0) lower_to(divide_up(quota, period), cores);
  }
  for (const auto& group : groups_of(root, "cpu")) {
    const std::optional<uint64_t> quota = number_in_file(group / "cpu.cfs_quota_us");
    const uint64_t period = number_in_file(group / "cpu.cfs_period_us").value_or(0);
    if (quota && period > 0) lower_to(divide_up(*quota, period), cores);
  }
  return cores;
}

}  // namespace millrace
