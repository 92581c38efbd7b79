#include "install/removal/remove.h"

#include "base/error.h"
#include "storage/formats/known_roots.h"
#include "storage/formats/locks.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Keeps the state folder's hint at the drives that are still to be done, since an emptied one would look unplugged.
class DriveNote {
 public:
  explicit DriveNote(const Footprint& footprint)
      : path_(owner_hint_path(footprint.root)), owner_{footprint.drives.placement_id, footprint.root} {
    const auto is_removed = [&](const fs::path& drive) {
      return std::ranges::count(footprint.drives.own, real_path(drive_folder(drive, owner_.placement_id))) > 0;
    };
    bool is_path_taken = placement_named_by(footprint.root).has_value();
    for (const auto& [path, hint] : read_owner_hints()) {
      if (hint.placement_id != owner_.placement_id) {
        is_path_taken = is_path_taken || path == path_;
      } else if (path == path_) {
        owner_ = hint;
      } else if (std::ranges::any_of(hint.drives, is_removed)) {
        outdated_.push_back(path);
      }
    }
    if (is_path_taken) path_ = earlier_hint_path(owner_.placement_id);
    owner_.drives = footprint.drives.missing_drives;
    std::ranges::transform(footprint.drives.own, std::back_inserter(owner_.drives), &fs::path::parent_path);
  }

  void drop(const fs::path& drive) {
    std::erase(owner_.drives, drive);
    write();
  }

  // The disk may be full, which must not keep the space from coming back.
  void write() try {
    for (const fs::path& path : std::exchange(outdated_, {})) system_disk().remove(path);
    owner_.drives.empty() ? system_disk().remove(path_) : write_cache_file(path_, encode_owner(owner_));
  } catch (const Error&) {
    return;
  }

 private:
  fs::path path_;
  Owner owner_;
  std::vector<fs::path> outdated_;
};

// Not through DiskAccess, which would sync the folder for each of 80,000 experts.
void delete_file(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) fail("cannot delete {}: {}; mend that, and run this again", quote_path(path), error.message());
}

void delete_empty_folders(const FileGroup& group) {
  std::error_code not_empty;
  for (const fs::path& folder : group.folders) fs::remove(folder, not_empty);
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

// What tells whose a drive is goes last.
void remove_installation(const Footprint& footprint, const ByteProgress& progress) {
  const auto on_drives = std::span(footprint.groups).first(footprint.drives.own.size());
  uint64_t freed_bytes = 0;
  const auto delete_bulk = [&](const FileGroup& group) {
    for (const fs::path& file : std::span(group.files).first(group.files.size() - group.naming_files)) {
      progress(freed_bytes, footprint.size_bytes());
      freed_bytes += bytes_freed_by_removing(file);
      delete_file(file);
    }
  };
  std::ranges::for_each(on_drives, delete_bulk);
  DriveNote note(footprint);
  note.write();
  for (const FileGroup& group : std::span(footprint.groups).subspan(on_drives.size())) {
    delete_bulk(group);
    delete_empty_folders(group);
  }
  for (const FileGroup& group : on_drives) {
    note.drop(group.folder.parent_path());
    std::ranges::for_each(std::span(group.files).last(group.naming_files), delete_file);
    delete_empty_folders(group);
  }
  forget_root(footprint.root);
}

}  // namespace millrace
