#include <fcntl.h>
#include <mach-o/dyld.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "base/platform.h"
#include "base/units.h"

namespace millrace::platform {

// F_NOCACHE only stops pages from being added: a read is still served by those that are there.
bool bypass_cache(int descriptor) {
  if (::fcntl(descriptor, F_NOCACHE, 1) != 0) return false;
  drop_cached(descriptor, 0, 0);
  return true;
}

void write_past_cache(int descriptor) { ::fcntl(descriptor, F_NOCACHE, 1); }

// fsync leaves the bytes in the drive's own cache, but some file systems have nothing better.
bool flush_to_drive(int descriptor) { return ::fcntl(descriptor, F_FULLFSYNC) == 0 || ::fsync(descriptor) == 0; }

// Only a mapping's pages can be invalidated. One without access touches none, and suits a write-only descriptor too.
void drop_cached(int descriptor, uint64_t offset, uint64_t size_bytes) {
  constexpr uint64_t kWindowBytes = 8 * kGiB;
  struct stat status {};
  if (::fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return;
  auto end = static_cast<uint64_t>(status.st_size);
  if (size_bytes > 0) end = std::min(end, offset + size_bytes);
  const auto page_bytes = static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
  for (uint64_t start = round_down(offset, page_bytes); start < end; start += kWindowBytes) {
    const size_t window_bytes = std::min(kWindowBytes, end - start);
    void* window = ::mmap(nullptr, window_bytes, PROT_NONE, MAP_SHARED, descriptor, static_cast<off_t>(start));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): MAP_FAILED is the system's own cast.
    if (window == MAP_FAILED) return;
    ::msync(window, window_bytes, MS_SYNC | MS_INVALIDATE);
    ::munmap(window, window_bytes);
  }
}

void expect_random_reads(int /*descriptor*/) {}
void reserve_space(int /*descriptor*/, uint64_t /*offset*/, uint64_t /*size_bytes*/) {}

bool punch_hole(int descriptor, uint64_t offset, uint64_t size_bytes) {
  fpunchhole_t hole = {.fp_offset = static_cast<off_t>(offset), .fp_length = static_cast<off_t>(size_bytes)};
  return ::fcntl(descriptor, F_PUNCHHOLE, &hole) == 0;
}

timespec modified_time(const struct stat& status) { return status.st_mtimespec; }

timespec changed_time(const struct stat& status) { return status.st_ctimespec; }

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
