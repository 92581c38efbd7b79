#pragma once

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

}  // namespace millrace
