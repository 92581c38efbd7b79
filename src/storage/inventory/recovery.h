// Bringing back a model folder's own small files from the spares on its drives.
#pragma once

#include <span>

#include "base/disk_access.h"
#include "base/progress.h"
#include "storage/checkpoint/config.h"
#include "storage/inventory/drive_search.h"

namespace millrace {

struct LostFile {
  std::filesystem::path path;
  std::filesystem::path spare;
};

// A folder is not lost just because its drive is not mounted. Fails if that may be why `root` is missing.
void check_is_mounted(const Owner& owner, const std::filesystem::path& root);

// The manifest, the config, the tokenizer and set-up's record, where they are missing or damaged and a drive has them.
// The drives are those that `root` was last known to have, or else the given ones. It changes nothing.
std::vector<LostFile> find_lost_files(const std::filesystem::path& root,
                                      std::span<const std::filesystem::path> given_drives = {});

// Returns a line for each file that it has put back.
std::vector<std::string> recover_lost_files(const std::filesystem::path& root,
                                            std::span<const std::filesystem::path> given_drives, DiskAccess& disk);

// For a command that changes nothing. Fails if there are any.
void check_no_file_is_lost(const std::filesystem::path& root, std::span<const std::filesystem::path> given_drives = {});

// As read_config(), but its Error names the spares on the drives, if they have any.
ModelConfig read_installed_config(const std::filesystem::path& root);

// Makes `path` a copy of a small file, unless it is one.
void copy_small_file(const std::filesystem::path& from, const std::filesystem::path& path, DiskAccess& disk);

}  // namespace millrace
