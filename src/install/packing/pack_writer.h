#pragma once

#include <functional>

#include <memory>
#include "install/packing/part_targets.h"

namespace millrace {

// Writes one pack. Its parts get their names only once they are durable and have been read back.
class PackWriter {
 public:
  PackWriter(const PackSlot& slot, std::span<const PartTarget> targets, uint64_t drives_key, uint32_t block_bytes,
             DiskAccess& disk);

  void append(std::span<const std::byte> bytes);
  // Ends a matrix with all that was appended since the last one, or with none of it.
  void end_matrix(PackIndex::Entry entry, bool keeps_bytes);
  PackIndex finish();

 private:
  struct Part {
    std::filesystem::path path;
    double share = 0;
    std::unique_ptr<PendingFile> file;
    uint64_t data_bytes = 0;
    uint64_t kept_bytes = 0;  // Those of ended matrices.
  };

  PendingFile& file_of(Part& part);
  void write_block();

  DiskAccess& disk_;
  PackIndex index_;
  std::vector<Part> parts_;
  std::vector<std::byte> block_;
  uint64_t matrix_bytes_ = 0;
  size_t kept_blocks_ = 0;
};

// Reads all of one part. `on_bytes` is told each step's size.
bool has_sound_blocks(const PackIndex& index, size_t part, const File& file,
                      const std::function<void(uint64_t)>& on_bytes);

}  // namespace millrace
