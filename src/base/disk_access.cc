#include "base/disk_access.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/platform.h"
#include "base/units.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

void check(const std::error_code& error, std::string_view action, const fs::path& path) {
  if (!error) return;
  fail("cannot {} {}: {}; {}", action, quote_path(path), error.message(),
       error == std::errc::no_space_on_device ? "free some space" : "check the drive and its permissions");
}

// Some file systems cannot sync a folder, and need not.
void sync_folder_of(const fs::path& path) {
  const int folder = ::open(fs::absolute(path).parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  const bool flushed = platform::flush_to_drive(folder);
  const int code = errno;
  ::close(folder);
  if (!flushed && (code == EIO || code == ENOSPC)) check({code, std::generic_category()}, "record", path);
}

bool reads_back_as(const fs::path& path, std::string_view content) {
  const File file = File::open(path);
  file.drop_cached(0, 0);
  std::string chunk;
  for (size_t offset = 0; offset < content.size(); offset += chunk.size()) {
    chunk.resize(std::min<size_t>(kMiB, content.size() - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(chunk)));
    if (content.substr(offset, chunk.size()) != chunk) return false;
  }
  return true;
}

}  // namespace

uint64_t DiskAccess::device(const fs::path& path) { return device_of(path); }

uint64_t DiskAccess::free_bytes(const fs::path& folder) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  check(error, "find the free space of", folder);
  return space.available;
}

void DiskAccess::create_folder(const fs::path& path) {
  millrace::create_folder(path);
  sync_folder_of(path);
}

File DiskAccess::create(const fs::path& path) {
  ::unlink(path.c_str());
  return File::create(path);
}

File DiskAccess::create_private(const fs::path& path) {
  ::unlink(path.c_str());
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor < 0) check({errno, std::generic_category()}, "create", path);
  ::close(descriptor);
  return open_for_writing(path);
}

File DiskAccess::open_for_writing(const fs::path& path) { return File::open_for_writing(path); }

File DiskAccess::open_for_update(const fs::path& path) {
  File file = File::open_for_update(path);
  sync_folder_of(path);
  return file;
}

void DiskAccess::rename(const fs::path& from, const fs::path& to) {
  rename_unsynced(from, to);
  sync_folder_of(to);
}

void DiskAccess::rename_unsynced(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  check(error, "replace", to);
}

void DiskAccess::remove(const fs::path& path) {
  std::error_code error;
  if (fs::remove(path, error)) sync_folder_of(path);
  check(error, "remove", path);
}

void DiskAccess::write(const File& file, uint64_t offset, std::span<const std::byte> bytes) {
  file.write_at(offset, bytes);
  // This starts the write-back, so that unwritten pages do not pile up. After a short write it would only cost time.
  constexpr size_t kLongWriteBytes = 256 * kKiB;
  if (!file.bypasses_cache() && bytes.size() >= kLongWriteBytes) file.drop_cached(offset, bytes.size());
}

void DiskAccess::sync(const File& file) {
  file.sync();
  file.drop_cached(0, 0);
}

void DiskAccess::resize(const File& file, uint64_t size_bytes) {
  // Direct writes run side by side only into space that the file has already. The writes report a lack of it.
  if (const uint64_t old_bytes = file.size_bytes(); size_bytes > old_bytes) {
    platform::reserve_space(file.descriptor(), old_bytes, size_bytes - old_bytes);
  }
  file.resize(size_bytes);
}

bool DiskAccess::punch_hole(const File& file, uint64_t offset, uint64_t size_bytes) {
  return platform::punch_hole(file.descriptor(), offset, size_bytes);
}

bool DiskAccess::can_have_holes(const File& file) {
  return punch_hole(file, round_up(file.size_bytes(), kPageBytes), kPageBytes);
}

fs::path replaced_path(const fs::path& path) {
  fs::path kept = path.native() + ".replaced";
  for (size_t number = 2; !is_absent(kept); ++number) kept = fmt::format("{}.{}.replaced", path.native(), number);
  return kept;
}

fs::path DiskAccess::set_aside(const fs::path& path) {
  fs::path kept = replaced_path(path);
  rename(path, kept);
  return kept;
}

void DiskAccess::replace(const fs::path& path, std::string_view content) {
  PendingFile pending(*this, path);
  pending.write(0, bytes_of(content));
  pending.sync();
  if (!reads_back_as(pending.file().path(), content)) {
    fail("{} reads back wrong after writing; check the drive and its cable", quote_path(pending.file().path()));
  }
  pending.publish();
}

DiskAccess& system_disk() {
  static DiskAccess disk;
  return disk;
}

PendingFile::PendingFile(DiskAccess& disk, fs::path path, fs::path partial, Readers readers)
    : disk_(disk),
      path_(std::move(path)),
      partial_(std::move(partial)),
      file_(readers == Readers::kOwner ? disk.create_private(partial_) : disk.create(partial_)) {}

PendingFile::~PendingFile() {
  try {
    if (!partial_.empty()) disk_.remove(partial_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the failure that left it unfinished is the one to tell.
  }
}

void PendingFile::publish() {
  disk_.rename(partial_, path_);
  partial_.clear();
}

void PendingFile::publish_unsynced() {
  disk_.rename_unsynced(partial_, path_);
  partial_.clear();
}

void write_cache_file(const fs::path& path, std::string_view content, DiskAccess& disk) {
  if (is_absent(path.parent_path())) disk.create_folder(path.parent_path());
  PendingFile pending(disk, path, unique_partial_path(path));
  pending.write(0, bytes_of(content));
  pending.publish_unsynced();
}

fs::path unique_partial_path(const fs::path& path) {
  static std::atomic<uint64_t> count = 0;
  return fmt::format("{}.{}-{}.partial", path.native(), ::getpid(), count++);
}

uint64_t device_of(const fs::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) {
    fail("cannot inspect {}: {}; check the path", quote_path(path), describe_errno(errno));
  }
  return static_cast<uint64_t>(status.st_dev);
}

fs::path partial_path(const fs::path& path) { return path.native() + ".partial"; }

uint64_t bytes_freed_by_removing(const fs::path& path) {
  constexpr uint64_t kBlockBytes = 512;
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink != 1) return 0;
  return static_cast<uint64_t>(status.st_blocks) * kBlockBytes;
}

}  // namespace millrace
