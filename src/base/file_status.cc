#include "base/file_status.h"

#include <sys/stat.h>

#include <array>

#include "base/checksum.h"
#include "base/platform.h"

namespace millrace {
namespace {

uint64_t nanoseconds_of(timespec time) { return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec; }

}  // namespace

uint64_t file_stamp(const std::filesystem::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return 0;
  // Not the inode, which some file systems number anew at each mount.
  const std::array facts = {static_cast<uint64_t>(status.st_size), nanoseconds_of(platform::modified_time(status)),
                            nanoseconds_of(platform::changed_time(status))};
  return checksum_of(std::as_bytes(std::span(facts)));
}

uint64_t writing_stamp(const std::filesystem::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return 0;
  return nanoseconds_of(platform::modified_time(status)) + static_cast<uint64_t>(status.st_size);
}

uint64_t changed_nanoseconds(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? nanoseconds_of(platform::changed_time(status)) : 0;
}

uint64_t written_nanoseconds(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? nanoseconds_of(platform::modified_time(status)) : 0;
}

uint64_t inode_of(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

std::filesystem::path real_path(const std::filesystem::path& path) {
  const std::filesystem::path absolute = std::filesystem::absolute(path);
  std::error_code error;
  std::filesystem::path real = std::filesystem::weakly_canonical(absolute, error);
  if (error) real = absolute.lexically_normal();
  return real.has_filename() ? real : real.parent_path();
}

}  // namespace millrace
