#pragma once

#include <array>
#include <mutex>
#include <set>

#include "install/placement/mover.h"
#include "install/placement/reservation.h"
#include "install/setup/transfer.h"

namespace millrace {

// A placement that shards are downloaded into, several at a time.
struct OpenPlacement {
  // Changes nothing on disk.
  OpenPlacement(const PlaceRequest& request, const ModelConfig& config, DiskAccess& disk);

  // Plans homes for each shard's bytes up to its end, and readies the drives.
  void prepare(const PlaceRequest& request, std::span<const uint64_t> shard_ends);

  PlacementFiles files;
  PlacementPlan plan;
  std::vector<std::unique_ptr<DriveSpace>> spaces;
  // For each drive. Pages are taken and written under it, so that the file grows in order, as exFAT needs.
  std::array<std::mutex, kMaxRecordedDrives> writing;
  // For changes to the manifest. A target reads its own shard's entries without it.
  std::mutex mutex;
};

// A shard's extents on the drives. Writing needs a prepared intake.
class PlacedTarget final : public DownloadTarget {
 public:
  // Unless `may_overwrite`, it takes no bytes that contradict the manifest's checksums.
  PlacedTarget(OpenPlacement& placement, uint32_t shard, bool may_overwrite);

  Stretch stretch_at(uint64_t offset) const override;
  void replay(uint64_t offset, uint64_t end, const ByteSink& sink) override;
  uint64_t reserved_bytes() const override { return reservation_.unwritten_bytes(); }
  void write(uint64_t offset, std::span<const std::byte> bytes) override;
  void start_over() override;
  void forget_copy() override { start_over(); }
  void finish(const Scan& scan) override;
  bool is_unfinished() const override { return !reservation_.extents().empty(); }

 private:
  size_t extent_at(uint64_t offset) const { return grid_.extents_of({shard_, offset, 1}).first; }
  bool is_held(size_t extent) const;
  std::span<const std::byte> read_held(size_t extent, const HostMemory& buffer) const;
  void read_back(const Scan& scan);

  OpenPlacement& placement_;
  Manifest& manifest_;
  const ExtentGrid& grid_;
  uint32_t shard_;
  bool may_overwrite_;
  Reservation reservation_;
  ExtentGatherer gatherer_;
  std::set<size_t> damaged_;
  bool replaces_all_ = false;
};

}  // namespace millrace
