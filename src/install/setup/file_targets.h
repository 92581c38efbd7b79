// Downloading into plain files, or into Deltafin's.
#pragma once

#include "base/disk_access.h"
#include "base/progress.h"
#include "install/setup/transfer.h"
#include "storage/checkpoint/deltafin.h"

namespace millrace {

// A plain file. It grows as NAME.download, and gets its name once it has passed its digest.
class FileTarget final : public DownloadTarget {
 public:
  // A file of another size that is there already is an Error, unless it may be overwritten or is a shard cut short.
  FileTarget(std::filesystem::path path, uint64_t size_bytes, bool may_overwrite, DiskAccess& disk, Notice notice);

  Stretch stretch_at(uint64_t offset) const override;
  void replay(uint64_t offset, uint64_t end, const ByteSink& sink) override;
  void write(uint64_t offset, std::span<const std::byte> bytes) override;
  void distrust_holes() override { distrusts_holes_ = true; }
  void start_over() override;
  void forget_copy() override;
  void finish(const Scan& scan) override;
  bool is_unfinished() const override { return held_path_ != path_ && held_bytes_ == size_bytes_; }

 private:
  const File& download();

  std::filesystem::path path_;
  uint64_t size_bytes_;
  DiskAccess& disk_;
  Notice notice_;
  bool distrusts_holes_ = false;
  std::optional<uint64_t> found_bytes_;  // Of a file that was cut short, and is being completed.
  std::filesystem::path held_path_;      // One of the two names.
  uint64_t held_bytes_ = 0;
  std::optional<File> download_;
  uint64_t flushed_bytes_ = 0;
};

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
