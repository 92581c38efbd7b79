#pragma once

#include "base/disk_access.h"
#include "base/progress.h"
#include "install/setup/download_target.h"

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

}  // namespace millrace
