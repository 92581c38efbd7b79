#include <mach/mach.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/system.h"

namespace millrace {
namespace {

// The value of the first name that this release of macOS knows, or 0.
template <typename Number>
Number first_setting(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    Number value = 0;
    size_t size_bytes = sizeof value;
    if (::sysctlbyname(name, &value, &size_bytes, nullptr, 0) == 0 && value > 0) return value;
  }
  return 0;
}

}  // namespace

// An M5 Max has two levels of fast cores, which it names Super and Performance.
size_t usable_cores() {
  size_t cores = 0;
  for (uint32_t level = 0; level < first_setting<uint32_t>({"hw.nperflevels"}); ++level) {
    const std::string prefix = fmt::format("hw.perflevel{}.", level);
    std::array<char, 32> name{};
    size_t size_bytes = name.size() - 1;
    const bool is_named = ::sysctlbyname((prefix + "name").c_str(), name.data(), &size_bytes, nullptr, 0) == 0;
    if (level == 0 || (is_named && name.data() != std::string_view("Efficiency")))
      cores += first_setting<uint32_t>({(prefix + "physicalcpu").c_str()});
  }
  return cores > 0 ? cores : std::max<size_t>(first_setting<uint32_t>({"hw.physicalcpu"}), 1);
}

// macOS lowers the priority of threads that keep a core busy, so one that mostly sleeps goes first by itself.
void ask_for_prompt_wake_ups() {}

// Files' pages are given up on demand, in whichever queue they are. The inactive queue holds programs' pages as well.
uint64_t available_memory_bytes() {
  static const host_t host = ::mach_host_self();
  // The first leaves out what the firmware keeps.
  const auto total_bytes = first_setting<uint64_t>({"hw.memsize_usable", "hw.memsize"});
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  if (::host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count) != KERN_SUCCESS) {
    fail("macOS does not say how much memory is in use; run Millrace outside any sandbox");
  }
  const uint64_t anonymous_pages =
      pages.internal_page_count - std::min(pages.internal_page_count, pages.purgeable_count);
  const uint64_t used_pages = anonymous_pages + pages.wire_count + pages.compressor_page_count;
  return total_bytes - std::min(total_bytes, used_pages * static_cast<uint64_t>(::sysconf(_SC_PAGESIZE)));
}

}  // namespace millrace
