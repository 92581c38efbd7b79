// Finding a placement's drives, and telling whose they are.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "storage/formats/manifest.h"

namespace millrace {

enum class Ownership : uint8_t {
  kOwn,
  kUnclaimed,  // No other folder that is there now owns it, but one that is unplugged or renamed may. It is never
               // erased.
  kOutdated,   // Another copy's, which has rearranged it since. It counts as missing.
  kShared,     // Another copy's. It is only read.
};

struct FoundDrive {
  std::filesystem::path path;
  Ownership ownership = Ownership::kOwn;
  std::filesystem::path other_root;  // Of the copy that owns it, if that is known.
  std::string why_shared;            // As an Error's message.
};

[[noreturn]] void fail_out_of_date(const std::filesystem::path& root, const std::filesystem::path& drive_folder);

// Where local file systems are mounted.
std::vector<std::filesystem::path> mount_points();

// For each of the manifest's drives, where it is now. It tries the paths that the user gave, then those that lie to
// `root` as the drives lay to the folder that `root` was copied or moved from, then the recorded paths, and then each
// ending of a recorded path under `root`, the folders above that, and the mount points.
//
// Fails if a drive that is given or its own was rearranged through another copy of `root`, so that its pages may
// hold other bytes.
std::vector<std::optional<FoundDrive>> find_drives(
    const Manifest& manifest, const std::filesystem::path& root, std::span<const std::filesystem::path> given = {},
    const std::function<std::vector<std::filesystem::path>()>& list_mounts = mount_points);

}  // namespace millrace
