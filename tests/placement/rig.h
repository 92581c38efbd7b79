#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/random.h"
#include "storage/placement/manifest.h"
#include "storage/placement/place.h"
#include "storage/stored_model.h"
#include "support/files.h"

namespace millrace {

using Path = std::filesystem::path;
using Rates = std::map<std::string, double>;  // By drive; 0 to have it measured.

// Stands for the end of the process, so nothing catches it.
struct Killed {};

// Real files, with each folder directly under `base` for a file system of its own, and with seeded faults.
class FaultyDisk final : public DiskAccess {
 public:
  enum class Fault : uint8_t { kNone, kKill, kFull, kSilentDamage };

  explicit FaultyDisk(Path base) : base_(std::move(base)) {}

  // The fault strikes at a seeded change, and lasts until the next call. A kill also ruins what was not synced.
  void arm(Fault fault, uint64_t seed = 0);
  bool has_struck() const { return has_struck_; }

  uint64_t device(const Path& path) override;
  uint64_t free_bytes(const Path& folder) override;
  void create_folder(const Path& path) override;
  File create(const Path& path) override;
  File open_for_update(const Path& path) override;
  void rename_unsynced(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void write(const File& file, uint64_t offset, std::span<const std::byte> bytes) override;
  void sync(const File& file) override;
  void resize(const File& file, uint64_t size_bytes) override;
  bool punch_hole(const File& file, uint64_t offset, uint64_t size_bytes) override;

  std::map<std::string, uint64_t> capacities;  // Passing one fails the test.
  bool has_holes = true;
  uint64_t data_bytes_written = 0;
  size_t changes = 0;

 private:
  std::string volume_of(const Path& path) const { return *path.lexically_relative(base_).begin(); }
  bool strikes(uint64_t one_in);
  void before_change(bool takes_space);
  void act_out_fault(bool takes_space);

  Path base_;
  std::mutex mutex_;
  Fault fault_ = Fault::kNone;
  bool has_struck_ = false;
  Random random_{0};
  std::map<Path, std::vector<std::pair<uint64_t, size_t>>> unsynced_;
};

// The space that the files under a folder take.
uint64_t allocated_bytes(const Path& path);
void flip_bit(const Path& file, uint64_t offset);
void write_small_model(const Path& folder, uint64_t seed, size_t expert_width = 96, size_t layers = 4,
                       size_t experts = 12);

// Where the rig's usual model lies untouched.
const Path& original_model();
// The same for one whose experts are wide enough for packed scales to save pages.
const Path& wide_model();

// A copy of a model in "home/model", and empty drives "a" to "e".
class Rig {
 public:
  explicit Rig(Path source = original_model());
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  Path operator/(const Path& name) const { return base_ / name; }
  PlaceRequest request(const Rates& rates, std::optional<double> copies = std::nullopt, bool move = false);
  bool place(const Rates& rates, std::optional<double> copies = std::nullopt, bool move = false) {
    return place_model(request(rates, copies, move), disk);
  }
  ScalePacking set_scales(ScaleForm form) { return set_scale_form(request({}), form, disk).value(); }
  // Replaces `notices`.
  StoredModel open(const std::vector<Path>& mirrors = {});
  Manifest manifest() const { return read_manifest(root / kManifestName); }
  Path folder_on(const std::string& drive) const;
  // Whether the model's folder has exactly its first shards, byte for byte.
  bool has_original_shards() const;
  size_t shards_present() const;
  // Every drive takes the space of its extents and no more, and the others have nothing of the model.
  void expect_tidy(double gap_share = 0) const;
  // The same for extents of many sizes, which may leave 1% of gaps where there are no holes.
  void expect_tidy_after_packing() const { expect_tidy(disk.has_holes ? 0 : 0.01); }

 private:
  Path base_;

 public:
  Path original;
  Path root;
  FaultyDisk disk;
  std::vector<std::string> notices;
  PlanSummary plan;  // The last one.
};

// What is wrong with the first home or checksum that does not give the bytes of the shards in `original`, or nothing.
std::string first_wrong_home(const StoredModel& model, const Path& original = original_model());

// How many homes the model's extents have, and whether they have checksums.
std::set<size_t> home_counts(const StoredModel& model);
std::set<bool> checked_states(const StoredModel& model);

}  // namespace millrace
