// Finding a placement's drives, and telling whose they are. A user may copy a model's folder, and the copy then has the
// same manifest and finds the same drives. If both changed them, each would destroy the other's weights. So the folder
// and each drive carry an owner record, which names the one folder that may write.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "storage/formats/manifest.h"

namespace millrace {

inline constexpr std::string_view kOwnerName = "millrace.owner";

// One lies in the model's folder, and one in its folder on each drive.
struct Owner {
  uint64_t placement_id = 0;
  std::filesystem::path root;  // Where the model's folder was when this was written.
  uint64_t root_inode = 0;
  uint64_t folder_inode = 0;  // Of the folder that this was written into.
  uint64_t parent_inode = 0;  // Of the folder above the model's.
  std::vector<std::filesystem::path> drives;
  std::vector<uint64_t> shard_stamps;  // Of shards that are known to hold the placed weights.
};

std::string encode_owner(const Owner& owner);

// Nothing if the file is absent or damaged.
std::optional<Owner> read_owner_file(const std::filesystem::path& path);
// The same, or if it is another placement's.
std::optional<Owner> read_owner(const std::filesystem::path& folder, uint64_t placement_id);

// The owner's folder, if it is there now: at its path, or renamed beside that or beside `root`. Empty if not.
std::filesystem::path find_owner(const Owner& owner, const std::filesystem::path& root);
// Whether the owner is there now, and is not the folder `root`.
bool is_another_folder(const Owner& owner, const std::filesystem::path& root);

// Where this user's state folder keeps a copy of the record in `root`, to find the drives if `root` is lost.
std::filesystem::path owner_hint_path(const std::filesystem::path& root);
// Where that copy goes when another placement takes its folder, so that its drives can still be found.
std::filesystem::path earlier_hint_path(uint64_t placement_id);
// Of both kinds, by their paths.
std::map<std::filesystem::path, Owner> read_owner_hints();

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
