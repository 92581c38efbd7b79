#include <fcntl.h>
#include <mntent.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <memory>
#include <string_view>

#include "base/platform.h"
#include "base/units.h"

namespace millrace::platform {

bool bypass_cache(int descriptor) { return ::fcntl(descriptor, F_SETFL, O_DIRECT) == 0; }

// Nothing to do: on Linux a direct read never sees cached pages.
void write_past_cache(int /*descriptor*/) {}

bool flush_to_drive(int descriptor) { return ::fsync(descriptor) == 0; }

void drop_cached(int descriptor, uint64_t offset, uint64_t size_bytes) {
  ::posix_fadvise(descriptor, static_cast<off_t>(offset), static_cast<off_t>(size_bytes), POSIX_FADV_DONTNEED);
}

void expect_random_reads(int descriptor) { ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM); }

void reserve_space(int descriptor, uint64_t offset, uint64_t size_bytes) {
  ::fallocate(descriptor, 0, static_cast<off_t>(offset), static_cast<off_t>(size_bytes));
}

bool punch_hole(int descriptor, uint64_t offset, uint64_t size_bytes) {
  return ::fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                     static_cast<off_t>(size_bytes)) == 0;
}

timespec modified_time(const struct stat& status) { return status.st_mtim; }

timespec changed_time(const struct stat& status) { return status.st_ctim; }

std::vector<std::filesystem::path> local_mount_points() {
  std::vector<std::filesystem::path> points;
  const auto close_table = [](FILE* table) { ::endmntent(table); };
  const std::unique_ptr<FILE, decltype(close_table)> table(::setmntent("/proc/self/mounts", "re"), close_table);
  mntent entry{};
  std::array<char, 16 * kKiB> text{};
  while (table && ::getmntent_r(table.get(), &entry, text.data(), static_cast<int>(text.size())) != nullptr) {
    const std::string_view type = entry.mnt_type;
    if (std::string_view(entry.mnt_fsname).starts_with("/dev/") || type == "zfs" || type == "tmpfs") {
      points.emplace_back(entry.mnt_dir);
    }
  }
  return points;
}

const char* data_folder() { return ".local/share"; }
const char* state_folder() { return ".local/state"; }

std::filesystem::path program_path() {
  std::error_code ignored;
  return std::filesystem::canonical("/proc/self/exe", ignored);
}

}  // namespace millrace::platform
