#include "storage/inventory/owner.h"

#include "base/checksum.h"
#include "base/file_status.h"
#include "base/record.h"
#include "base/system.h"
#include "storage/formats/manifest.h"

namespace millrace {
namespace {

constexpr RecordFormat kOwnerFormat = {"MILLOWNR", 1, "run millrace place"};

}  // namespace

std::string encode_owner(const Owner& owner) {
  RecordWriter writer(kOwnerFormat);
  writer.put<uint64_t>(owner.placement_id);
  writer.put_text(owner.root.native());
  writer.put<uint64_t>(owner.root_inode);
  writer.put<uint64_t>(owner.folder_inode);
  writer.put<uint64_t>(owner.parent_inode);
  writer.put<uint32_t>(owner.drives.size());
  for (const std::filesystem::path& drive : owner.drives) writer.put_text(drive.native());
  writer.put<uint32_t>(owner.shard_stamps.size());
  for (const uint64_t stamp : owner.shard_stamps) writer.put<uint64_t>(stamp);
  return std::move(writer).seal();
}

std::optional<Owner> read_owner_file(const std::filesystem::path& path) try {
  if (is_absent(path)) return std::nullopt;
  RecordReader reader(path, kOwnerFormat);
  Owner owner{reader.take<uint64_t>(), reader.take_text(), reader.take<uint64_t>(), reader.take<uint64_t>()};
  owner.parent_inode = reader.take<uint64_t>();
  owner.drives.resize(reader.take_count(sizeof(uint32_t)));
  for (std::filesystem::path& drive : owner.drives) drive = reader.take_text();
  owner.shard_stamps.resize(reader.take_count(sizeof(uint64_t)));
  for (uint64_t& stamp : owner.shard_stamps) stamp = reader.take<uint64_t>();
  reader.check_end();
  return owner;
} catch (const Error&) {
  return std::nullopt;
}

std::optional<Owner> read_owner(const std::filesystem::path& folder, uint64_t placement_id) {
  std::optional<Owner> owner = read_owner_file(folder / kOwnerName);
  return owner && owner->placement_id == placement_id ? owner : std::nullopt;
}

std::filesystem::path find_owner(const Owner& owner, const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  // The owner record stands in for a manifest that is lost, and that a repair would bring back.
  const auto has_placement = [&](const fs::path& folder) {
    return peek_placement_id(folder / kManifestName) == owner.placement_id || read_owner(folder, owner.placement_id);
  };
  if (inode_of(owner.root) == owner.root_inode && has_placement(owner.root)) return owner.root;
  for (const fs::path& parent : {real_path(root).parent_path(), owner.root.parent_path()}) {
    std::error_code error;
    for (fs::directory_iterator entry(parent, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      if (inode_of(entry->path()) == owner.root_inode && has_placement(entry->path())) return real_path(entry->path());
    }
  }
  // It was made anew there, or its file system numbers folders anew at each mount.
  return has_placement(owner.root) ? owner.root : fs::path();
}

std::filesystem::path owner_hint_path(const std::filesystem::path& root) {
  const std::string path = real_path(root).native();
  return user_state_folder() / "placements" / fmt::format("{:016x}.owner", checksum_of(bytes_of(path)));
}

}  // namespace millrace
