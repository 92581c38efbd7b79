#pragma once

#include <map>

#include "storage/placement/copier.h"

namespace millrace {

// The pages on a placement's drives that a shard is being downloaded into. The manifest lists them only once the shard
// is verified, so this is what lets an interrupted download go on.
class Reservation {
 public:
  using Homes = std::map<size_t, std::vector<CopyJob::Write>>;  // By extent.

  // Reads what an earlier download left. It is empty if that is damaged, or names a drive that is gone or leaves.
  Reservation(const PlacementFiles& files, size_t shard);

  const Homes& homes() const { return homes_; }
  // Those of its extents that come before this one are written.
  size_t next_extent() const { return next_extent_; }

  void begin(Homes homes);
  void record_written(size_t extent);
  void forget() { homes_.clear(); }
  void remove();

 private:
  const PlacementFiles& files_;
  std::filesystem::path path_;
  Homes homes_;
  uint64_t next_extent_ = 0;
  std::optional<File> file_;
};

void remove_reservations(const std::filesystem::path& root, DiskAccess& disk);

}  // namespace millrace
