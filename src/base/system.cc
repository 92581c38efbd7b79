#include "base/system.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <random>
#include <set>
#include <utility>

#ifndef __APPLE__
#include <sched.h>
#include <sys/syscall.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/error.h"
#include "base/platform.h"
#include "base/units.h"

namespace millrace {

#ifndef __APPLE__

size_t usable_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<uint64_t> first_siblings;
  for (uint64_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings = fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    first_siblings.insert(number_in_file(siblings).value_or(cpu));
  }
  const uint64_t cores = first_siblings.size();
  return std::max<size_t>(std::min(cores, control_group_cores().value_or(cores)), 1);
}

uint64_t available_memory_bytes() {
  const auto free_bytes = static_cast<uint64_t>(::sysconf(_SC_AVPHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  const uint64_t available_bytes = number_in_file("/proc/meminfo", "MemAvailable:").value_or(free_bytes / kKiB) * kKiB;
  return std::min(available_bytes, control_group_room_bytes().value_or(available_bytes));
}

// Since Linux 6.12, a thread that asks for short time slices goes first when it wakes. It needs no privilege.
void ask_for_prompt_wake_ups() {
  thread_local bool has_asked = false;
  if (std::exchange(has_asked, true)) return;
  // The kernel's sched_attr, which glibc declares only since 2.41.
  struct {
    uint32_t size_bytes, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_nanoseconds, deadline_nanoseconds, period_nanoseconds;
  } settings{};
  if (::syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) != 0 || settings.policy != SCHED_OTHER) return;
  settings.slice_nanoseconds = 100'000;
  ::syscall(SYS_sched_setattr, 0, &settings, 0);
}

#endif

uint64_t peak_resident_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return static_cast<uint64_t>(usage.ru_maxrss);
#else
  // ru_maxrss begins at the peak of the program that started this one.
  return number_in_file("/proc/self/status", "VmHWM:").value_or(usage.ru_maxrss) * kKiB;
#endif
}

void give_back_freed_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);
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

uint64_t random_bits() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

int64_t unix_seconds() { return std::time(nullptr); }

std::filesystem::path user_state_folder() {
  // The XDG specification has a relative path ignored.
  const std::filesystem::path chosen = environment_variable("XDG_STATE_HOME").value_or("");
  if (chosen.is_absolute()) return chosen / "millrace";
  const std::optional<std::string> home = environment_variable("HOME");
  if (!home) fail("there is no folder for Millrace's state; set HOME or XDG_STATE_HOME");
  return std::filesystem::path(*home) / platform::state_folder() / "millrace";
}

std::optional<std::filesystem::path> user_config_file() {
  const std::filesystem::path chosen = environment_variable("XDG_CONFIG_HOME").value_or("");
  const std::optional<std::string> home = environment_variable("HOME");
  if (!chosen.is_absolute() && !home) return std::nullopt;
  return (chosen.is_absolute() ? chosen : std::filesystem::path(*home) / ".config") / "millrace" / "config.toml";
}

std::string with_home_expanded(const std::string& path) {
  const std::optional<std::string> home = environment_variable("HOME");
  return home && path.starts_with("~/") ? *home + path.substr(1) : path;
}

}  // namespace millrace
