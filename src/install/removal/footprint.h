// All that an installation takes, in its folder and on its drives.
#pragma once

#include "install/removal/drive_folders.h"
#include "install/removal/file_group.h"

namespace millrace {

struct Footprint {
  std::filesystem::path root;  // A real path. As in find_drive_folders().
  DriveFolders drives;
  std::vector<FileGroup> groups;  // One for each of `drives.own`, and then those in the folder.
  // What else the folder holds, such as a download by another tool.
  std::vector<std::string> other_names;
  uint64_t other_bytes = 0;
  std::string fault;  // If it could not be examined. Only list_installations() sets it.

  uint64_t size_bytes() const;
  bool is_empty() const { return groups.empty() && drives.missing_drives.empty() && fault.empty(); }
};

// It changes nothing.
Footprint find_footprint(const std::filesystem::path& root, std::span<const std::filesystem::path> given_drives = {});

// Those in `roots`, those that the state folder has a note of, and those that have a folder on one of their drives, on
// one of `further_drives` or at the top of a file system.
std::vector<Footprint> list_installations(std::vector<std::filesystem::path> roots,
                                          std::span<const std::filesystem::path> further_drives);

}  // namespace millrace
