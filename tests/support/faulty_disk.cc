#include "support/faulty_disk.h"

#include <sys/stat.h>
#include <unistd.h>
#include <cstring>

#include "base/host_memory.h"
#include "base/units.h"
#include "support/files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kDataWritesPerChange = 5;
constexpr uint64_t kSectorBytes = 512;

}  // namespace

void FaultyDisk::arm(Fault fault, uint64_t seed, uint64_t changes_per_fault) {
  changes_per_fault_ = changes_per_fault;
  fault_ = fault;
  has_struck_ = false;
  random_ = Random(seed);
}

bool FaultyDisk::strikes(uint64_t one_in) {
  ++changes;
  if (has_struck_ || fault_ == Fault::kNone || random_.below(one_in) != 0) return false;
  return has_struck_ = true;
}

void FaultyDisk::ruin_unsynced_writes() {
  for (const auto& [path, writes] : std::exchange(unsynced_, {})) {
    if (is_absent(path) || random_.below(2) == 0) continue;
    const File file = File::open_for_writing(path);
    const std::string content = read_bytes(path);
    for (const auto& [offset, size] : writes) {
      // A page that was freed since is gone already.
      const bool still_exists = content.find_first_not_of('\0', offset) < offset + size;
      if (random_.below(2) != 0 || !still_exists || offset >= file.size_bytes()) continue;
      const uint64_t lost_bytes = std::min<uint64_t>(kPageBytes, file.size_bytes() - offset);
      lost_bytes < kSectorBytes ? file.resize(offset) : file.write_at(offset, std::vector<std::byte>(lost_bytes));
    }
  }
}

void FaultyDisk::act_out_fault(bool takes_space) {
  if (!has_struck_) return;
  if (fault_ == Fault::kFull && takes_space) fail("no space left on the device; free some space");
  if (fault_ != Fault::kKill) return;
  ruin_unsynced_writes();
  throw Killed();
}

void FaultyDisk::before_change(bool takes_space) {
  const std::lock_guard lock(mutex_);
  if (fault_ != Fault::kSilentDamage || has_struck_) {
    strikes(changes_per_fault_);
    act_out_fault(takes_space);
  }
}

uint64_t FaultyDisk::device(const Path& path) { return std::hash<std::string>()(volume_of(fs::canonical(path))); }

uint64_t FaultyDisk::free_bytes(const Path& folder) {
  const auto capacity = capacities.find(volume_of(folder));
  if (capacity == capacities.end()) return kGiB;
  return capacity->second - std::min(capacity->second, allocated_bytes(base_ / capacity->first));
}

void FaultyDisk::create_folder(const Path& path) {
  before_change(true);
  DiskAccess::create_folder(path);
}

File FaultyDisk::create(const Path& path) {
  const std::lock_guard lock(mutex_);
  before_change(true);
  unsynced_.erase(path);
  return DiskAccess::create(path);
}

File FaultyDisk::open_for_update(const Path& path) {
  before_change(is_absent(path));
  return DiskAccess::open_for_update(path);
}

File FaultyDisk::open_for_writing(const Path& path) {
  before_change(false);
  return DiskAccess::open_for_writing(path);
}

void FaultyDisk::rename_unsynced(const Path& from, const Path& to) {
  const std::lock_guard lock(mutex_);
  before_change(false);
  DiskAccess::rename_unsynced(from, to);
  unsynced_[to] = std::exchange(unsynced_[from], {});
}

void FaultyDisk::remove(const Path& path) {
  before_change(false);
  DiskAccess::remove(path);
}

void FaultyDisk::write(const File& file, uint64_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  const bool is_data = file.path().filename() == "extents";
  if (!has_holes && offset > file.size_bytes()) zeroed_bytes += offset - file.size_bytes();
  if (!has_struck_ || fault_ != Fault::kKill) unsynced_[file.path()].emplace_back(offset, bytes.size());
  if (!bytes.empty() && strikes(is_data ? kDataWritesPerChange * changes_per_fault_ : changes_per_fault_)) {
    // Torn: only a first part is right. What a file had not yet grown by is just not there.
    const size_t right_bytes = random_.below(bytes.size());
    const bool is_short = fault_ != Fault::kSilentDamage && !is_data && offset >= file.size_bytes();
    const HostMemory torn(bytes.size());
    std::memset(torn.data(), 0x5a, bytes.size());
    std::memcpy(torn.data(), bytes.data(), right_bytes);
    DiskAccess::write(file, offset, torn.bytes().first(is_short ? right_bytes : bytes.size()));
  } else if (!has_struck_ || fault_ == Fault::kSilentDamage) {
    DiskAccess::write(file, offset, bytes);
  }
  act_out_fault(true);
  if (is_data) data_bytes_written += bytes.size();
}

void FaultyDisk::sync(const File& file) {
  const std::lock_guard lock(mutex_);
  before_change(false);
  unsynced_.erase(file.path());
  for (const auto& [volume, capacity] : capacities) EXPECT_LE(allocated_bytes(base_ / volume), capacity) << volume;
}

void FaultyDisk::resize(const File& file, uint64_t size_bytes) {
  before_change(size_bytes > file.size_bytes());
  if (!has_holes && size_bytes > file.size_bytes()) zeroed_bytes += size_bytes - file.size_bytes();
  DiskAccess::resize(file, size_bytes);
}

bool FaultyDisk::punch_hole(const File& file, uint64_t offset, uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  if (fault_ != Fault::kSilentDamage && strikes(kDataWritesPerChange * changes_per_fault_)) act_out_fault(false);
  return has_holes && DiskAccess::punch_hole(file, offset, size_bytes);
}

uint64_t allocated_bytes(const Path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) return 0;
  if (!S_ISDIR(status.st_mode)) return static_cast<uint64_t>(status.st_blocks) * 512;
  uint64_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(path)) bytes += allocated_bytes(entry.path());
  return bytes;
}

Path make_fast_folder() {
  std::string pattern =
      (::access("/dev/shm", W_OK) == 0 ? Path("/dev/shm") : fs::temp_directory_path()) / "millrace-test-XXXXXX";
  require(::mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
  return fs::canonical(pattern);
}

}  // namespace millrace
