#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "base/disk_access.h"
#include "storage/placement/manifest.h"

// A placement's folder on a drive, and finding it again. A drive's path is the folder that the user named.
namespace millrace {

inline constexpr std::string_view kLabelName = "label";
inline constexpr std::string_view kDataName = "extents";

// Named after the placement, so that models can share a drive.
std::filesystem::path drive_folder(const std::filesystem::path& drive_path, uint64_t placement_id);

bool is_drive_folder(const std::filesystem::path& folder);

std::string encode_label(uint64_t placement_id, uint64_t drive_id);
// The id of the drive at this path. Nothing if it has no sound label of this placement.
std::optional<uint64_t> read_drive_id(const std::filesystem::path& drive_path, uint64_t placement_id);

// Where local file systems are mounted.
std::vector<std::filesystem::path> mount_points();

// For each of the manifest's drives, its path now. It tries `first_choices`, the recorded paths, and then each ending
// of a recorded path under `root`, the folders above that, and the mount points.
std::vector<std::optional<std::filesystem::path>> find_drives(
    const Manifest& manifest, const std::filesystem::path& root,
    std::span<const std::filesystem::path> first_choices = {},
    const std::function<std::vector<std::filesystem::path>()>& list_mounts = mount_points);

// Fails if the drive's spare manifest is newer than that of `root`, whose homes may then hold other bytes.
void check_up_to_date(const Manifest& manifest, const std::filesystem::path& root,
                      const std::filesystem::path& drive_path);

}  // namespace millrace
