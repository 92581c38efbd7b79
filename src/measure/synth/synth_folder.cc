#include "measure/synth/synth_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/file_lock.h"
#include "base/platform.h"
#include "base/units.h"
#include "measure/synth/synth.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

constexpr const char* kConfigName = "config.json";
constexpr const char* kRecordName = ".millrace-synth";
constexpr const char* kRecordHeading = "millrace-synth 1\n";
constexpr const char* kPartialSuffix = ".synth-partial";

// What a system puts into folders by itself.
bool is_system_clutter(std::string_view name) { return name == "lost+found" || name == ".DS_Store"; }

struct stat status_of(const std::filesystem::path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    const int code = errno;
    fail("cannot inspect {}: {}; check its permissions", quote_path(path), describe_errno(code));
  }
  return status;
}

std::string record_line(const std::string& name, const struct stat& status) {
  const timespec modified = platform::modified_time(status);
  return fmt::format("{} {} {}.{:09}\n", name, status.st_size, modified.tv_sec, modified.tv_nsec);
}

std::string read_record(const std::filesystem::path& path) {
  return !is_absent(path) && S_ISREG(status_of(path).st_mode) ? read_text_file(path, kMiB) : "";
}

bool is_own_output(const std::string& name, const struct stat& status, const std::string& record) {
  if (!S_ISREG(status.st_mode)) return false;
  if (name.ends_with(kPartialSuffix)) return true;
  if (!record.starts_with(kRecordHeading)) return false;
  return name == kRecordName || record.find("\n" + record_line(name, status)) != std::string::npos;
}

int open_folder(const std::filesystem::path& path) {
  create_folder(path);
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (const int code = errno; descriptor < 0) {
    fail("cannot open {}: {}; check its permissions", quote_path(path), describe_errno(code));
  }
  return descriptor;
}

}  // namespace

bool is_synthetic(const std::filesystem::path& folder) { return !is_absent(folder / kRecordName); }

SynthFolder::Lock::Lock(const std::filesystem::path& folder) : descriptor_(open_folder(folder)) {
  // A file system without locks is no reason to stop.
  if (try_lock(descriptor_, LockKind::kExclusive).is_refused) {
    ::close(descriptor_);
    fail("another process is writing to {}; wait for it or choose another folder", quote_path(folder));
  }
}

SynthFolder::Lock::~Lock() { ::close(descriptor_); }

SynthFolder::SynthFolder(std::filesystem::path path, DiskAccess& disk)
    : disk_(disk), path_(std::move(path)), lock_(path_) {
  const std::string record = read_record(path_ / kRecordName);
  for (const std::string& name : list_folder(path_)) {
    if (is_system_clutter(name)) continue;
    if (!is_own_output(name, status_of(path_ / name), record)) {
      fail("{} holds {}, which synth did not write or which has changed since; choose a new or empty folder",
           quote_path(path_), quote(name));
    }
    earlier_.push_back(name);
  }
}

void SynthFolder::make_room(uint64_t needed_bytes) {
  constexpr uint64_t kStatBlockBytes = 512;
  std::error_code error;
  uint64_t free_bytes = std::filesystem::space(path_, error).available;
  for (const std::string& name : earlier_) free_bytes += status_of(path_ / name).st_blocks * kStatBlockBytes;
  if (!error && free_bytes < needed_bytes) {
    fail("the checkpoint needs {}, but {} has only {} free; free some space, make it smaller or use --sparse",
         format_bytes(needed_bytes), quote_path(path_), format_bytes(free_bytes));
  }
  // In this order, what a kill leaves does not open and is still known as earlier output.
  disk_.remove(path_ / kConfigName);
  for (const std::string& name : earlier_) {
    if (name != kRecordName) disk_.remove(path_ / name);
  }
  disk_.remove(path_ / kRecordName);
  earlier_.clear();
}

const PendingFile& SynthFolder::create(const std::string& name) {
  return created_.try_emplace(name, disk_, path_ / name, path_ / (name + kPartialSuffix)).first->second;
}

void SynthFolder::write(const std::string& name, std::string_view content) {
  const PendingFile& file = create(name);
  file.write(0, bytes_of(content));
  file.sync();
}

void SynthFolder::commit() {
  std::string record = kRecordHeading;
  for (const auto& [name, pending] : created_) record += record_line(name, status_of(pending.file().path()));
  write(kRecordName, record);
  created_.at(kRecordName).publish();
  for (auto& [name, pending] : created_) {
    if (name != kRecordName && name != kConfigName) pending.publish();
  }
  created_.at(kConfigName).publish();
  created_.clear();
}

}  // namespace millrace
