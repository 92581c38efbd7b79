#include "install/removal/drive_folders.h"

#include "base/record.h"
#include "base/units.h"
#include "storage/formats/known_roots.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

std::optional<Manifest> manifest_in(const fs::path& folder) try {
  return is_absent(folder / kManifestName) ? std::nullopt : std::optional(read_manifest(folder / kManifestName));
} catch (const DamagedRecord&) {
  return std::nullopt;
}

// Then it is an installation, and a hint is of an earlier one in its place.
bool has_records(const fs::path& root) {
  return !is_absent(root) &&
         std::ranges::any_of(list_folder(root), [](const std::string& name) { return name.starts_with("millrace."); });
}

class FolderSearch {
 public:
  FolderSearch(const fs::path& root, std::span<const fs::path> given) : root_(root) {
    std::ranges::transform(given, std::back_inserter(given_), real_path);
  }

  DriveFolders run() {
    if (const std::optional<uint64_t> id = placement_named_by(root_)) {
      follow_drive_folder(*id);
    } else if (const std::optional<Manifest> manifest = manifest_in(root_)) {
      follow_manifest(*manifest);
    } else if (const std::optional<Owner> owner = read_owner_file(root_ / kOwnerName)) {
      follow_records(owner->placement_id, owner->drives, root_);
    } else if (!is_absent(root_ / kManifestName)) {
      const Owner named = find_record_elsewhere();
      follow_records(named.placement_id, named.drives, root_);
    } else if (const std::optional<Owner> hinted = find_hint(); hinted && !has_records(root_)) {
      check_is_mounted(*hinted, root_);
      found_.has_lost_its_folder = true;
      follow_records(hinted->placement_id, hinted->drives, root_);
    }
    return std::move(found_);
  }

 private:
  bool is_given(const fs::path& drive) const { return std::ranges::count(given_, real_path(drive)) > 0; }

  // Other folders that have this placement.
  std::vector<fs::path> find_copies() const {
    std::vector<fs::path> roots = known_roots();
    std::erase_if(roots, [&](const fs::path& other) {
      return real_path(other) == root_ || peek_placement_id(other / kManifestName) != found_.placement_id;
    });
    return roots;
  }

  std::optional<Owner> find_hint() const {
    std::optional<Owner> hinted = read_owner_file(owner_hint_path(root_));
    return hinted && !is_another_folder(*hinted, root_) ? hinted : std::nullopt;
  }

  // For a folder whose own records are damaged.
  Owner find_record_elsewhere() const {
    if (const std::optional<Owner> hinted = find_hint()) return *hinted;
    for (const fs::path& drive : given_) {
      for (const fs::path& folder : placements_on(drive)) {
        const std::optional<Owner> owner = read_owner_file(folder / kOwnerName);
        if (owner && owner->root == root_ && owner->root_inode == inode_of(root_)) return *owner;
      }
    }
    fail("{} is damaged, so its drives are not known; give each with --drive, or if they are gone, delete that file",
         quote_path(root_ / kManifestName));
  }

  // `other_root` is the folder that owns it, if that is known.
  void add(const fs::path& drive, bool is_own, const fs::path& other_root) {
    const fs::path folder = real_path(drive_folder(drive, found_.placement_id));
    if (std::ranges::count(found_.own, folder) + std::ranges::count(found_.foreign, folder) > 0) return;
    (is_own ? found_.own : found_.foreign).push_back(folder);
    if (is_own) return;
    found_.remarks.push_back(
        other_root.empty()
            ? fmt::format("{} may be another copy's; if there is none, give its drive with --drive",
                          shell_word(folder.native()))
            : fmt::format("{} belongs to {}", shell_word(folder.native()), shell_word(other_root.native())));
  }

  void follow_manifest(const Manifest& manifest) {
    found_.placement_id = manifest.id;
    const std::vector<std::optional<FoundDrive>> drives = find_drives(manifest, root_, given_);
    const std::vector<fs::path> copies = find_copies();
    for (size_t index = 0; index < drives.size(); ++index) {
      const std::optional<FoundDrive>& drive = drives[index];
      if (!drive) {
        if (!manifest.drives[index].is_empty()) found_.missing_drives.push_back(manifest.drives[index].path);
        continue;
      }
      const bool is_claimed = drive->ownership == Ownership::kUnclaimed && is_given(drive->path);
      // The owner may have moved, and a copy may even have taken its path.
      const std::optional<Owner> owner = read_owner(drive_folder(drive->path, manifest.id), manifest.id);
      const auto moved = std::ranges::find_if(copies, [&](const fs::path& copy) {
        return owner && owner->root != copy && inode_of(copy) == owner->root_inode &&
               inode_of(root_) != owner->root_inode &&
               owner->folder_inode == inode_of(drive_folder(drive->path, manifest.id));
      });
      if (moved != copies.end()) {
        add(drive->path, false, *moved);
      } else {
        add(drive->path, drive->ownership == Ownership::kOwn || is_claimed, drive->other_root);
      }
    }
    for (const fs::path& copy : copies) {
      const auto reads_own_drive = [&](const std::optional<FoundDrive>& drive) {
        return drive && std::ranges::count(found_.own, real_path(drive_folder(drive->path, manifest.id))) > 0;
      };
      if (const auto its = manifest_in(copy); its && std::ranges::any_of(find_drives(*its, copy), reads_own_drive))
        found_.remarks.push_back(fmt::format("{} is a copy that reads these drives too", shell_word(copy.native())));
    }
  }

  void follow_drive_folder(uint64_t placement_id) {
    std::vector<fs::path> drives;
    if (const std::optional<Manifest> spare = manifest_in(root_))
      std::ranges::transform(spare->drives, std::back_inserter(drives), &PlacedDrive::path);
    given_.push_back(root_.parent_path());
    found_.has_lost_its_folder = true;
    const std::optional<Owner> owner = read_owner(root_, placement_id);
    if (owner) check_is_mounted(*owner, owner->root);
    follow_records(placement_id, drives, owner ? owner->root : fs::path());
    if (std::ranges::count(found_.foreign, root_) > 0)
      fail("{} is a drive's folder of a model that is still there; millrace storage lists that model",
           quote_path(root_));
  }

  // `lost_root` is where the drives' records should say that their owner was.
  void follow_records(uint64_t placement_id, std::vector<fs::path> drives, const fs::path& lost_root) {
    found_.placement_id = placement_id;
    const std::vector<fs::path> copies = find_copies();
    const size_t recorded = drives.size();
    drives.insert(drives.end(), given_.begin(), given_.end());
    for (size_t index = 0; index < drives.size(); ++index) {
      const fs::path folder = drive_folder(drives[index], placement_id);
      if (is_absent(folder)) {
        if (index < recorded) found_.missing_drives.push_back(drives[index]);
        continue;
      }
      const std::optional<Owner> owner = read_owner(folder, placement_id);
      const fs::path present = owner ? find_owner(*owner, root_) : fs::path();
      // A folder that has this placement may be the owner itself, moved.
      const fs::path other_root = present == root_                     ? fs::path()
                                  : present.empty() && !copies.empty() ? copies.front()
                                                                       : present;
      const bool is_named = present == root_ || (owner && owner->root == lost_root) || is_given(drives[index]);
      add(drives[index], other_root.empty() && is_named, other_root);
    }
    // Then they were all found, some at other paths.
    if (found_.own.size() + found_.foreign.size() >= recorded) found_.missing_drives.clear();
  }

  fs::path root_;
  std::vector<fs::path> given_;
  DriveFolders found_;
};

}  // namespace

std::optional<uint64_t> placement_named_by(const fs::path& folder) {
  const std::string name = folder.filename();
  const size_t digits_start = name.rfind('-') + 1;
  uint64_t id = 0;
  std::from_chars(name.data() + digits_start, name.data() + name.size(), id, 16);
  return drive_folder(folder.parent_path(), id) == folder ? std::optional(id) : std::nullopt;
}

std::vector<fs::path> placements_on(const fs::path& drive) {
  std::vector<fs::path> folders;
  std::error_code error;
  for (fs::directory_iterator entry(drive, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (placement_named_by(entry->path())) folders.push_back(real_path(entry->path()));
  }
  std::ranges::sort(folders);
  return folders;
}

DriveFolders find_drive_folders(const fs::path& root, std::span<const fs::path> given_drives) {
  return FolderSearch(root, given_drives).run();
}

}  // namespace millrace
