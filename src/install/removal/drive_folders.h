// Which folders on the drives are one installation's own, also after its manifest or its whole folder is lost.
#pragma once

#include "storage/inventory/drive_search.h"

namespace millrace {

struct DriveFolders {
  uint64_t placement_id = 0;  // 0 if it has no placement.
  std::vector<std::filesystem::path> own;
  std::vector<std::filesystem::path> foreign;
  std::vector<std::filesystem::path> missing_drives;
  std::vector<std::string> remarks;  // Why each foreign one is, and who else would miss the others.
};

// The id in the name of a placement's folder on a drive.
std::optional<uint64_t> placement_named_by(const std::filesystem::path& folder);

// `root` is a real path. It may be gone, or be a drive's folder whose model folder is gone. A drive among
// `given_drives` counts as its own unless another folder is known to own it.
DriveFolders find_drive_folders(const std::filesystem::path& root, std::span<const std::filesystem::path> given_drives);

}  // namespace millrace
