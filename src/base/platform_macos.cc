#include <fcntl.h>
#include <mach-o/dyld.h>
#include <sys/mount.h>
#include <unistd.h>

#include <string>

#include "base/platform.h"

namespace millrace::platform {

bool bypass_cache(int descriptor) { return ::fcntl(descriptor, F_NOCACHE, 1) == 0; }

// fsync leaves the bytes in the drive's own cache, but some file systems have nothing better.
bool flush_to_drive(int descriptor) { return ::fcntl(descriptor, F_FULLFSYNC) == 0 || ::fsync(descriptor) == 0; }

void drop_cached(int /*descriptor*/, uint64_t /*offset*/, uint64_t /*size_bytes*/) {}
void expect_random_reads(int /*descriptor*/) {}
void reserve_space(int /*descriptor*/, uint64_t /*offset*/, uint64_t /*size_bytes*/) {}

bool punch_hole(int descriptor, uint64_t offset, uint64_t size_bytes) {
  fpunchhole_t hole = {.fp_offset = static_cast<off_t>(offset), .fp_length = static_cast<off_t>(size_bytes)};
  return ::fcntl(descriptor, F_PUNCHHOLE, &hole) == 0;
}

timespec modified_time(const struct stat& status) { return status.st_mtimespec; }

std::vector<std::filesystem::path> local_mount_points() {
  std::vector<std::filesystem::path> points;
  struct statfs* mounts = nullptr;
  const int count = ::getmntinfo(&mounts, MNT_NOWAIT);
  for (int index = 0; index < count; ++index) {
    if ((mounts[index].f_flags & MNT_LOCAL) != 0) points.emplace_back(mounts[index].f_mntonname);
  }
  return points;
}

const char* data_folder() { return "Library/Application Support"; }
const char* state_folder() { return data_folder(); }

std::filesystem::path program_path() {
  uint32_t size_bytes = 0;
  ::_NSGetExecutablePath(nullptr, &size_bytes);
  std::string path(size_bytes, '\0');
  if (::_NSGetExecutablePath(path.data(), &size_bytes) != 0) return {};
  std::error_code ignored;
  return std::filesystem::canonical(path.c_str(), ignored);
}

}  // namespace millrace::platform
