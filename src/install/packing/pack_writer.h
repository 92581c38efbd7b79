// Writing a pack, in parts that are spread over the model's drives.
#pragma once

#include <functional>
#include <memory>

#include "storage/formats/pack_file.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// Where one part of each pack goes.
struct PartTarget {
  std::filesystem::path folder;
  double share = 0;  // Relative to the others'.
};

// The placed drives in proportion to their rates, as far as they have room; the model's folder takes the rest. It
// counts on the space of the slots' present files, and fails if that is still too little.
std::vector<PartTarget> choose_part_targets(std::span<const PackFolder> folders, std::span<const PackSlot> slots,
                                            uint32_t block_bytes, DiskAccess& disk);

// The names that the slots' files can have in a folder, finished or not.
std::vector<std::filesystem::path> paths_of(std::span<const PackSlot> slots, const PackFolder& folder);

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
