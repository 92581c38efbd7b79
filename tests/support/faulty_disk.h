// The one failing disk, for everything that Millrace writes.
#pragma once

#include <map>
#include <mutex>

#include "base/disk_access.h"
#include "base/random.h"

namespace millrace {

using Path = std::filesystem::path;

// Stands for the end of the process, so nothing catches it.
struct Killed {};

// Real files, with each folder directly under `base` for a file system of its own, and with seeded faults.
class FaultyDisk final : public DiskAccess {
 public:
  enum class Fault : uint8_t { kNone, kKill, kFull, kSilentDamage };

  explicit FaultyDisk(Path base) : base_(std::move(base)) {}

  // The fault strikes at a seeded change, and lasts until the next call. A kill also ruins what was not synced.
  // On average that is after `changes_per_fault`, of which a write of placed data counts as a fifth.
  void arm(Fault fault, uint64_t seed = 0, uint64_t changes_per_fault = 90);
  bool has_struck() const { return has_struck_; }

  uint64_t device(const Path& path) override;
  uint64_t free_bytes(const Path& folder) override;
  void create_folder(const Path& path) override;
  File create(const Path& path) override;
  File open_for_update(const Path& path) override;
  File open_for_writing(const Path& path) override;
  void rename_unsynced(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void write(const File& file, uint64_t offset, std::span<const std::byte> bytes) override;
  void sync(const File& file) override;
  void resize(const File& file, uint64_t size_bytes) override;
  bool punch_hole(const File& file, uint64_t offset, uint64_t size_bytes) override;

  std::map<std::string, uint64_t> capacities;  // Passing one fails the test.
  bool has_holes = true;
  uint64_t data_bytes_written = 0;
  uint64_t zeroed_bytes = 0;  // Without holes, what a write or a resize past a file's end makes it zero first.
  size_t changes = 0;

 private:
  std::string volume_of(const Path& path) const { return *path.lexically_relative(base_).begin(); }
  bool strikes(uint64_t one_in);
  void before_change(bool takes_space);
  void ruin_unsynced_writes();
  void act_out_fault(bool takes_space);

  Path base_;
  std::recursive_mutex mutex_;
  Fault fault_ = Fault::kNone;
  uint64_t changes_per_fault_ = 1;
  bool has_struck_ = false;
  Random random_{0};
  std::map<Path, std::vector<std::pair<uint64_t, size_t>>> unsynced_;
};

// The space that the files under a folder take.
uint64_t allocated_bytes(const Path& path);

// A new folder, in memory where possible, since hundreds of runs make small direct reads.
Path make_fast_folder();

}  // namespace millrace
