// The record that tells an installation from its copies, which have the same manifest and the same labels.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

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

// Where this user's state folder keeps a copy of the record in `root`, to find the drives if `root` is lost.
std::filesystem::path owner_hint_path(const std::filesystem::path& root);

}  // namespace millrace
