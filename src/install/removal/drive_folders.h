// Which folders on the drives are one installation's own, also after its manifest or its whole folder is lost.
#pragma once

#include "storage/inventory/drive_search.h"

namespace millrace {

struct DriveFolders {
  uint64_t placement_id = 0;         // 0 if it has no placement.
  bool has_lost_its_folder = false;  // Then it may only have been moved.
  std::vector<std::filesystem::path> own;
  std::vector<std::filesystem::path> foreign;
  std::vector<std::filesystem::path> missing_drives;
  std::vector<std::string> remarks;  // Why each foreign one is, and who else would miss the others.
};

// The id in the name of a placement's folder on a drive.
std::optional<uint64_t> placement_named_by(const std::filesystem::path& folder);

// The folders of placements there, whoever's they are. A place that cannot be read has none.
std::vector<std::filesystem::path> placements_on(const std::filesystem::path& drive);

// `root` is a real path. It may be gone, or be a drive's folder whose model folder is gone. A drive among
// `given_drives` counts as its own unless another folder is known to own it.
DriveFolders find_drive_folders(const std::filesystem::path& root, std::span<const std::filesystem::path> given_drives);

}  // namespace millrace
