#pragma once

#include <sys/stat.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>

// What macOS's headers declare and Linux's do not, as far as Millrace uses it.

#define st_mtimespec st_mtim
#define st_ctimespec st_ctim

// Far from Linux's own commands.
constexpr int F_NOCACHE = 9048, F_FULLFSYNC = 9051, F_PUNCHHOLE = 9099;

struct fpunchhole_t {
  off_t fp_offset;
  off_t fp_length;
};

int _NSGetExecutablePath(char* path, uint32_t* size_bytes);
int sysctlbyname(const char* name, void* value, size_t* size_bytes, void* new_value, size_t new_bytes);

#define statfs darwin_statfs
struct darwin_statfs {
  uint32_t f_flags;
  const char* f_mntonname;
};
constexpr int MNT_NOWAIT = 2;
constexpr uint32_t MNT_LOCAL = 0x1000;
int getmntinfo(darwin_statfs** mounts, int flags);

using host_t = unsigned;
using host_info64_t = int*;
using mach_msg_type_number_t = unsigned;
constexpr int KERN_SUCCESS = 0, HOST_VM_INFO64 = 4;
constexpr mach_msg_type_number_t HOST_VM_INFO64_COUNT = 38;

struct vm_statistics64_data_t {
  uint32_t free_count;
  uint32_t inactive_count;
  uint32_t wire_count;
  uint32_t purgeable_count;
  uint32_t compressor_page_count;
  uint32_t internal_page_count;
};

host_t mach_host_self();
int host_statistics64(host_t host, int flavor, host_info64_t statistics, mach_msg_type_number_t* count);
