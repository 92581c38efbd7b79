#include "install/removal/remove.h"

#include "base/error.h"
#include "storage/formats/known_roots.h"
#include "storage/formats/locks.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// A hint for another placement leads to the drives of an earlier model in that folder, and stays.
void update_hint(const Footprint& footprint) {
  const fs::path path = owner_hint_path(footprint.root);
  const DriveFolders& drives = footprint.drives;
  const std::optional<Owner> present = read_owner_file(path);
  if (present && present->placement_id != drives.placement_id) return;
  if (drives.missing_drives.empty() || placement_named_by(footprint.root)) return system_disk().remove(path);
  Owner owner = present.value_or(Owner{drives.placement_id, footprint.root});
  owner.drives = drives.missing_drives;
  write_cache_file(path, encode_owner(owner));
}

}  // namespace

// It creates no file, since the disk may be full.
std::vector<File> lock_for_removal(const Footprint& footprint) {
  std::vector<fs::path> folders = footprint.drives.own;
  folders.push_back(footprint.root);
  for (const fs::path& folder : folders) {
    if (has_readers(folder)) fail("a command is using the model in {}; stop it first", quote_path(folder));
  }
  std::vector<File> locks;
  for (const std::string_view name : {kSetupLockName, kLockName}) {
    const fs::path path = footprint.root / name;
    if (is_absent(path) || fs::is_symlink(path)) continue;
    if (try_lock(locks.emplace_back(File::open(path)).descriptor(), LockKind::kExclusive).is_refused)
      fail("millrace place, pack, index or setup is at work in {}; stop it first", quote_path(footprint.root));
  }
  return locks;
}

void remove_installation(const Footprint& footprint, const ByteProgress& progress) {
  uint64_t freed_bytes = 0;
  for (const FileGroup& group : footprint.groups) {
    std::error_code error;
    for (const fs::path& file : group.files) {
      progress(freed_bytes, footprint.size_bytes());
      freed_bytes += bytes_freed_by_removing(file);
      // Not through DiskAccess, which would sync the folder for each of 80,000 experts.
      fs::remove(file, error);
      if (error) fail("cannot delete {}: {}; mend that, and run this again", quote_path(file), error.message());
    }
    for (const fs::path& folder : group.folders) fs::remove(folder, error);
  }
  update_hint(footprint);
  forget_root(footprint.root);
}

}  // namespace millrace
