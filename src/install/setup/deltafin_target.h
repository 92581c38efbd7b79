#pragma once

#include "base/disk_access.h"
#include "install/setup/download_target.h"
#include "storage/checkpoint/deltafin.h"

namespace millrace {

// A shard of a Deltafin installation, which Deltafin can go on using. Each missing file grows as NAME.download, and
// all get their names when the shard has passed its digest.
class DeltafinTarget final : public DownloadTarget {
 public:
  // The shard must outlive it.
  DeltafinTarget(const DeltafinShard& shard, DiskAccess& disk);

  Stretch stretch_at(uint64_t offset) const override;
  void replay(uint64_t offset, uint64_t end, const ByteSink& sink) override;
  void write(uint64_t offset, std::span<const std::byte> bytes) override;
  void start_over() override;
  void finish(const Scan& scan) override;
  bool is_unfinished() const override;

 private:
  struct Held {
    uint64_t size_bytes = 0;
    bool is_installed = false;
  };

  size_t piece_at(uint64_t offset) const;

  const DeltafinShard& shard_;
  DiskAccess& disk_;
  std::vector<Held> held_;  // For each piece.
};

}  // namespace millrace
