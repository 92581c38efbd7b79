#include "measure/drive_sample.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <random>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/platform.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "base/system.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxSearchedEntries = 20'000;
constexpr double kMaxSearchSeconds = 2;
constexpr size_t kMaxSampleFiles = 64;
// A trial file of no given size ends early on a slow drive, but is never smaller than this.
constexpr uint64_t kMinDefaultBytes = 64 * kMiB;
constexpr double kDefaultWriteSeconds = 4;

Caching caching_of_file_system([[maybe_unused]] const fs::path& folder) {
#ifdef __linux__
  struct statfs status {};
  if (::statfs(folder.c_str(), &status) != 0) return Caching::kBypassed;
  switch (static_cast<uint32_t>(status.f_type)) {
    case 0x01021994:  // tmpfs
    case 0x858458f6:  // ramfs
      return Caching::kMemoryOnly;
    case 0x2fc12fc1:  // ZFS
    case 0x65735546:  // FUSE and virtiofs
    case 0x01021997:  // 9P
    case 0x00006969:  // NFS
    case 0xff534d42:  // CIFS
    case 0xfe534d42:  // SMB2
      return Caching::kOutOfReach;
    default:
      break;
  }
#endif
  return Caching::kBypassed;
}

// Holes, reserved space and stored zeros can all be read without the drive's doing the work.
bool holds_real_data(const File& file) {
  constexpr size_t kProbes = 16;
  const uint64_t size_bytes = file.size_bytes();
  const off_t first_hole = ::lseek(file.descriptor(), 0, SEEK_HOLE);
  if (first_hole >= 0 && static_cast<uint64_t>(first_hole) < size_bytes) return false;
  const HostMemory page(kPageBytes);
  for (size_t probe = 1; probe <= kProbes; ++probe) {
    file.read_at(round_down(size_bytes / kProbes * probe - kPageBytes, kPageBytes), page.bytes());
    if (std::ranges::all_of(page.bytes(), [](std::byte value) { return value == std::byte{0}; })) return false;
  }
  return true;
}

// Largest first. Links and mount points may lead to another drive, so neither is followed.
std::vector<std::pair<uint64_t, fs::path>> large_files_under(const fs::path& folder, const Cancellation& cancellation) {
  constexpr uint64_t kStatBlockBytes = 512;
  std::vector<std::pair<uint64_t, fs::path>> found;
  struct stat home {};
  if (::stat(folder.c_str(), &home) != 0) return found;
  const Stopwatch time;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, error);
  for (size_t seen = 0; !error && entry != end(entry) && seen < kMaxSearchedEntries; entry.increment(error), ++seen) {
    cancellation.throw_if_requested();
    if (time.seconds() > kMaxSearchSeconds) break;
    struct stat status {};
    if (::lstat(entry->path().c_str(), &status) != 0 || status.st_dev != home.st_dev) {
      entry.disable_recursion_pending();
      continue;
    }
    const auto size_bytes = static_cast<uint64_t>(status.st_size);
    const bool stored = static_cast<uint64_t>(status.st_blocks) * kStatBlockBytes >= size_bytes / 10 * 9;
    if (S_ISREG(status.st_mode) && size_bytes >= kMinSampleFileBytes && stored) {
      found.emplace_back(size_bytes, entry->path());
    }
  }
  std::sort(found.rbegin(), found.rend());
  return found;
}

DriveSample sample_existing_files(const fs::path& folder, uint64_t enough_bytes, const Cancellation& cancellation) {
  DriveSample sample;
  for (const auto& [size_bytes, path] : large_files_under(folder, cancellation)) {
    if (sample.files.size() == kMaxSampleFiles || sample.size_bytes >= enough_bytes) break;
    cancellation.throw_if_requested();
    try {
      File file = File::open_uncached(path);
      if (!holds_real_data(file)) continue;
      sample.files.push_back(std::make_shared<File>(std::move(file)));
      sample.size_bytes += size_bytes;
    } catch (const Error&) {
      continue;  // Someone else's, or gone by now.
    }
  }
  return sample;
}

// A file that no folder lists.
class TrialFile {
 public:
  explicit TrialFile(fs::path folder) : folder_(std::move(folder)) {
#ifdef O_TMPFILE
    if (::access("/proc/self/fd", X_OK) == 0) writer_ = ::open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    if (writer_ >= 0) return;
#endif
    name_ = folder_ / ".millrace-trial-XXXXXX";
    writer_ = ::mkstemp(name_.data());
    if (writer_ < 0) fail_to_write(errno);
  }
  TrialFile(const TrialFile&) = delete;
  TrialFile& operator=(const TrialFile&) = delete;
  ~TrialFile() {
    remove_name();
    ::close(writer_);
  }

  // Called once, before any write.
  File open_reader() {
    // Only a file with content shows whether direct reads work.
    if (::ftruncate(writer_, kPageBytes) != 0) fail_to_write(errno);
    File reader = File::open_uncached(name_.empty() ? fmt::format("/proc/self/fd/{}", writer_) : name_);
    remove_name();
    if (reader.bypasses_cache()) platform::bypass_cache(writer_);
    return reader;
  }

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = ::write(writer_, bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) fail_to_write(errno);
      if (count > 0) bytes = bytes.subspan(static_cast<size_t>(count));
    }
  }

  void sync() const {
    if (::fsync(writer_) != 0) fail_to_write(errno);
  }

 private:
  void remove_name() {
    if (!name_.empty()) ::unlink(name_.c_str());
    name_.clear();
  }

  [[noreturn]] void fail_to_write(int code) const {
    fail(
        "{} holds no large file to read, and a trial file cannot be written there: {}; name a folder on that drive "
        "that has large files, or room and permission to write",
        quote_path(folder_), describe_errno(code));
  }

  fs::path folder_;
  std::string name_;  // Only for a moment, and only where the system cannot create a file without one.
  int writer_ = -1;
};

// Takes at most half of the free space, so that no other program finds the drive full.
uint64_t trial_file_bytes(const fs::path& folder, std::optional<uint64_t> size_bytes, Caching caching) {
  std::error_code error;
  uint64_t free_bytes = fs::space(folder, error).available;
  if (caching == Caching::kMemoryOnly) free_bytes = std::min(free_bytes, available_memory_bytes());
  const uint64_t least_bytes = size_bytes.value_or(kMinDefaultBytes);
  if (free_bytes / 2 < least_bytes) {
    fail(
        "{} holds no large file to read, and its {} of free space is less than twice a trial file of {}; free some "
        "space{}",
        quote_path(folder), format_bytes(free_bytes), format_bytes(least_bytes),
        size_bytes ? " or ask for a smaller one" : "");
  }
  return round_up(size_bytes.value_or(std::min(kDefaultSampleBytes, free_bytes / 2)), kMinSampleFileBytes);
}

DriveSample sample_trial_file(const fs::path& folder, std::optional<uint64_t> size_bytes, Caching caching,
                              const ByteProgress& progress, const Cancellation& cancellation) {
  TrialFile file(folder);
  const uint64_t total_bytes = trial_file_bytes(folder, size_bytes, caching);
  DriveSample sample;
  sample.files = {std::make_shared<File>(file.open_reader())};
  sample.is_trial_file = true;
  const HostMemory chunk(kMinSampleFileBytes);
  // New bytes throughout, which no drive or file system can compress or share.
  Random random{std::random_device()()};
  const Stopwatch time;
  while (sample.size_bytes < total_bytes) {
    cancellation.throw_if_requested();
    if (!size_bytes && sample.size_bytes >= kMinDefaultBytes && time.seconds() > kDefaultWriteSeconds) break;
    std::generate_n(chunk.as<uint64_t>(), chunk.size_bytes() / sizeof(uint64_t), [&] { return random.next(); });
    file.append(chunk.bytes());
    // One long sync at the end could not be interrupted.
    if (!sample.files[0]->bypasses_cache()) file.sync();
    sample.size_bytes += chunk.size_bytes();
    if (progress) progress(sample.size_bytes, total_bytes);
  }
  file.sync();
  return sample;
}

}  // namespace

void check_drive_folder(const fs::path& folder) {
  struct stat status {};
  if (::stat(folder.c_str(), &status) != 0) {
    const int code = errno;
    fail("cannot open {}: {}; check the path, and that the drive is mounted", quote_path(folder), describe_errno(code));
  }
  if (!S_ISDIR(status.st_mode)) fail("{} is not a folder; name a folder on the mounted drive", quote_path(folder));
}

DriveSample take_drive_sample(const fs::path& folder, std::optional<uint64_t> size_bytes, const ByteProgress& progress,
                              const Cancellation& cancellation) {
  // Files that exist cost nothing, and more of them leave less to a drive's own cache.
  constexpr uint64_t kExistingFilesFactor = 16;
  require(size_bytes.value_or(1) > 0, "a sample is not empty");
  check_drive_folder(folder);
  const Caching caching = caching_of_file_system(folder);
  const uint64_t wanted_bytes = size_bytes.value_or(kDefaultSampleBytes);
  DriveSample sample = sample_existing_files(folder, kExistingFilesFactor * wanted_bytes, cancellation);
  if (sample.size_bytes < wanted_bytes) {
    try {
      sample = sample_trial_file(folder, size_bytes, caching, progress, cancellation);
    } catch (const Error&) {
      if (sample.files.empty()) throw;
    }
  }
  sample.folder = folder;
  sample.caching = caching;
  for (const auto& file : sample.files) {
    if (file->bypasses_cache()) continue;
    if (caching == Caching::kBypassed) sample.caching = Caching::kDropped;
    // Read-ahead would fill the cache with pages that a later read finds there.
    platform::expect_random_reads(file->descriptor());
  }
  return sample;
}

}  // namespace millrace
