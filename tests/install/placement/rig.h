#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/random.h"
#include "install/placement/place.h"
#include "storage/formats/manifest.h"
#include "storage/reading/stored_model.h"
#include "support/faulty_disk.h"
#include "support/files.h"

namespace millrace {

using Rates = std::map<std::string, double>;  // By drive; 0 to have it measured.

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

// How many homes the model's extents have, and whether they have recorded checksums.
std::set<size_t> home_counts(const StoredModel& model);
std::set<bool> checked_states(const StoredModel& model);

}  // namespace millrace
