#include "base/system.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <vector>

#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#else
#include <sched.h>
#endif

#include "base/error.h"
#include "base/platform.h"
#include "base/units.h"

namespace millrace {

#ifdef __APPLE__

size_t usable_cores() {
  for (const char* name : {"hw.perflevel0.physicalcpu", "hw.physicalcpu"}) {
    int cores = 0;
    size_t size = sizeof cores;
    if (::sysctlbyname(name, &cores, &size, nullptr, 0) == 0 && cores > 0) return static_cast<size_t>(cores);
  }
  return 1;
}

uint64_t available_memory_bytes() {
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  ::host_statistics64(mach_host_self(), HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count);
  return (uint64_t{pages.free_count} + pages.inactive_count) * static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
}

#else

namespace {

// The first number in a file, or the one after the word `key`.
std::optional<uint64_t> number_in(const std::filesystem::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && word != key && file >> word;) {
  }
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// This process's control group and those above it, each of which may set a limit.
std::vector<std::filesystem::path> control_groups() {
  std::vector<std::filesystem::path> groups = {"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& part : std::filesystem::path(line.substr(4))) groups.push_back(groups.back() / part);
  }
  return groups;
}

}  // namespace

size_t usable_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<uint64_t> first_siblings;
  for (uint64_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings = fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    first_siblings.insert(number_in(siblings).value_or(cpu));
  }
  uint64_t cores = first_siblings.size();
  for (const auto& group : control_groups()) {
    uint64_t quota = 0;
    uint64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period && period > 0) {
      cores = std::min(cores, divide_up(quota, period));
    }
  }
  return std::max<size_t>(cores, 1);
}

uint64_t available_memory_bytes() {
  const auto free_bytes = static_cast<uint64_t>(::sysconf(_SC_AVPHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  uint64_t available = number_in("/proc/meminfo", "MemAvailable:").value_or(free_bytes / kKiB) * kKiB;
  // Only anonymous memory counts as used: a group gives up its page cache on demand.
  const auto apply_limit = [&](const std::filesystem::path& group, const char* limit_file, const char* used_key) {
    if (const auto limit = number_in(group / limit_file)) {
      available =
          std::min(available, *limit - std::min(*limit, number_in(group / "memory.stat", used_key).value_or(0)));
    }
  };
  for (const auto& group : control_groups()) apply_limit(group, "memory.max", "anon");
  apply_limit("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss");
  return available;
}

#endif

uint64_t peak_resident_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return static_cast<uint64_t>(usage.ru_maxrss);
#else
  return static_cast<uint64_t>(usage.ru_maxrss) * kKiB;
#endif
}

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::filesystem::path user_data_folder() {
  if (const auto data = environment_variable("XDG_DATA_HOME")) return std::filesystem::path(*data) / "millrace";
  const std::filesystem::path home = environment_variable("HOME").value_or(".");
  return home / platform::data_folder() / "millrace";
}

std::filesystem::path user_state_folder() {
  // The XDG specification has a relative path ignored.
  const std::filesystem::path chosen = environment_variable("XDG_STATE_HOME").value_or("");
  if (chosen.is_absolute()) return chosen / "millrace";
  const std::optional<std::string> home = environment_variable("HOME");
  if (!home) fail("there is no folder for Millrace's state; set HOME or XDG_STATE_HOME");
  return std::filesystem::path(*home) / platform::state_folder() / "millrace";
}

}  // namespace millrace
