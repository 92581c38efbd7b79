#include "storage/inventory/recovery.h"

#include "base/file.h"
#include "base/record.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/formats/manifest.h"
#include "storage/inventory/drive_search.h"
#include "storage/inventory/inventory.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxSmallFileBytes = 2 * kGiB;

std::string read_small_file(const fs::path& path) {
  const File file = File::open(path);
  if (file.size_bytes() > kMaxSmallFileBytes) {
    fail("{} is larger than the limit of {}; check that it is the right file", quote_path(path),
         format_bytes(kMaxSmallFileBytes));
  }
  std::string content(file.size_bytes(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(content)));
  return content;
}

// A file of a later version is an Error, since it must not be replaced.
std::optional<Manifest> sound_manifest(const fs::path& path) try {
  return is_absent(path) ? std::nullopt : std::optional(read_manifest(path));
} catch (const DamagedRecord&) {
  return std::nullopt;
}

// The state folder's copy of the owner record, which is for a model folder that is gone. If the folder was only
// renamed, it keeps its drives and its old name is free for another model.
std::optional<Owner> hinted_owner(const fs::path& root) try {
  std::optional<Owner> owner = read_owner_file(owner_hint_path(root));
  return owner && !is_another_folder(*owner, root) ? owner : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

bool has_same_config(const fs::path& root, const fs::path& folder) {
  const fs::path config = metadata_folder(root) / "config.json";
  return !is_absent(config) && !is_absent(folder / "config.json") &&
         read_small_file(config) == read_small_file(folder / "config.json");
}

// The drive holds a placement whose folder cannot be found. That folder may be on a drive that is unplugged, so only
// the user can say that it is lost.
[[noreturn]] void fail_for_stray(const fs::path& folder, const fs::path& root) {
  std::string files = shell_word((folder / kManifestName).native());
  for (const std::string_view name : kSpareModelFiles) {
    if (!is_absent(folder / name)) files += " " + shell_word((folder / name).native());
  }
  fail(
      "{} holds a model whose folder is not to be found; to install another beside it, give a new folder on that "
      "drive, "
      "and to go on with it in {}, first run mkdir -p {} && cp {} {}",
      quote_path(folder), quote_path(root), shell_word(root.native()), files, shell_word(root.native()));
}

bool has_all_shards(const fs::path& root) try {
  return has_whole_checkpoint(root, read_config(root));
} catch (const Error&) {
  return false;
}

// An older manifest may list pages that have been used again since.
std::optional<fs::path> newest_spare(std::vector<fs::path> folders) {
  std::ranges::stable_sort(folders, std::greater(),
                           [](const fs::path& folder) { return peek_generation(folder / kManifestName); });
  for (const fs::path& folder : folders) {
    if (sound_manifest(folder / kManifestName)) return folder;
  }
  return std::nullopt;
}

bool has_shard_files(const fs::path& root) {
  return is_deltafin_root(root) || std::ranges::any_of(list_folder(root), [](const std::string& name) {
           return name.find(".safetensors") != std::string::npos && !name.ends_with(".json");
         });
}

// Whether a release without owner records placed this model during setup: its shards were verified, yet neither they
// nor a table are here.
bool was_placed_by_setup(const fs::path& root) try {
  const std::optional<Origin> origin = read_origin(root);
  const auto is_verified_shard = [](const OriginFile& file) {
    return is_shard_name(file.name) && file.state == OriginFile::State::kVerified;
  };
  if (!origin || !is_absent(root / kChecksumTableName)) return false;
  // The vision shards stay in the folder.
  const auto is_gone = [&](const OriginFile& file) { return is_verified_shard(file) && is_absent(root / file.name); };
  return 2 * std::ranges::count_if(origin->files, is_gone) > std::ranges::count_if(origin->files, is_verified_shard);
} catch (const Error&) {
  return false;
}

// The folders on these drives whose placement has lost this model folder.
std::vector<fs::path> orphans_on(std::span<const fs::path> drives, const fs::path& root) {
  std::vector<fs::path> orphans;
  std::vector<fs::path> strays;
  for (const fs::path& drive : drives) {
    if (is_absent(drive)) continue;
    for (const std::string& name : list_folder(drive)) {
      const std::optional<uint64_t> id = peek_placement_id(drive / name / kManifestName);
      if (!id || drive_folder(drive, *id) != drive / name) continue;
      const std::optional<Owner> owner = read_owner(drive / name, *id);
      if (owner && is_another_folder(*owner, root) && peek_placement_id(root / kManifestName) != id) continue;
      const bool is_its_own =
          owner ? owner->root == real_path(root) || !find_owner(*owner, root).empty()
                : has_same_config(root, drive / name) && (!has_shard_files(root) || was_placed_by_setup(root));
      if (is_its_own || peek_placement_id(root / kManifestName) == id) {
        if (owner) check_is_mounted(*owner, root);
        orphans.push_back(drive / name);
      } else if (is_absent(metadata_folder(root) / "config.json")) {
        strays.push_back(drive / name);
      }
    }
  }
  if (const std::optional<fs::path> stray = orphans.empty() ? newest_spare(strays) : std::nullopt)
    fail_for_stray(*stray, root);
  return orphans;
}

std::vector<fs::path> folders_with_spares(const fs::path& root, std::span<const fs::path> given) {
  std::vector<fs::path> folders;
  const std::optional<Owner> own_record = read_owner_file(root / kOwnerName);
  if (const std::optional<Owner> owner = own_record ? own_record : hinted_owner(root)) {
    const auto has_spare = [&](const fs::path& drive) {
      return peek_placement_id(drive_folder(drive, owner->placement_id) / kManifestName) == owner->placement_id;
    };
    for (const fs::path& drive : owner->drives) {
      // The folder may have been moved or copied, with drives that lie in or beside it.
      for (const fs::path& path : {real_path(real_path(root) / drive.lexically_relative(owner->root)), drive}) {
        if (!has_spare(path)) continue;
        folders.push_back(drive_folder(path, owner->placement_id));
        break;
      }
    }
    for (const fs::path& drive : given) {
      if (has_spare(drive)) folders.push_back(drive_folder(drive, owner->placement_id));
    }
    // Other drives for an empty folder mean a new installation.
    if (!own_record && !given.empty() && std::ranges::none_of(given, has_spare)) folders.clear();
    if (!folders.empty()) check_is_mounted(*owner, root);
  }
  if (!folders.empty()) return folders;
  folders = orphans_on(given, root);
  for (const fs::path& folder : folders) {
    if (folder.filename() == folders.front().filename()) continue;
    fail(
        "{} and {} both belong to models whose folders are gone; copy all files but {} and {} from the right one to {}",
        quote_path(folders.front()), quote_path(folder), quote(kDataName), quote(kLabelName), quote_path(root));
  }
  return folders;
}

// Set-up would otherwise start afresh over the only record of where the weights are.
void check_no_drive_is_awaited(const fs::path& root, bool has_given_drives) {
  const std::optional<Owner> owner = read_owner_file(root / kOwnerName);
  if (!owner && !has_given_drives && was_placed_by_setup(root)) {
    fail(
        "{} is missing; give millrace setup the model's drives with --drive, or if they are all gone, delete {} and "
        "run millrace setup",
        quote_path(root / kManifestName), quote_path(root / kOriginName));
  }
  if (!owner || owner->drives.empty()) return;
  fail(
      "{} is missing, and so is each drive with a spare, such as {}; connect one, or if they are all gone, delete {}{} "
      "and run millrace setup",
      quote_path(root / kManifestName), quote_path(owner->drives.front()),
      is_absent(root / kOriginName) ? "" : quote_path(root / kOriginName) + " and ", quote_path(root / kOwnerName));
}

bool is_lost(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error) || fs::file_size(path, error) == 0) return true;
  try {
    if (path.filename() == kOriginName) read_origin(path.parent_path());
    if (path.filename() == "config.json") read_config(path.parent_path());
    return false;
  } catch (const DamagedRecord&) {
    return true;
  } catch (const Error&) {
    return path.filename() != kOriginName;
  }
}

}  // namespace

void check_is_mounted(const Owner& owner, const fs::path& root) {
  if (!is_absent(real_path(root))) return;
  const fs::path above = nearest_existing(real_path(root));
  if (!list_folder(above).empty() || inode_of(real_path(root).parent_path()) == owner.parent_inode) return;
  fail("{} is missing, and {} may be a bare mount point; mount its drive, or if that is gone, first run mkdir -p {}",
       quote_path(root), quote_path(above), shell_word(real_path(root).native()));
}

std::vector<LostFile> find_lost_files(const fs::path& root, std::span<const fs::path> given_drives) {
  std::vector<LostFile> lost;
  std::vector<fs::path> folders;
  if (const std::optional<Manifest> manifest = sound_manifest(root / kManifestName)) {
    for (const std::optional<FoundDrive>& drive : find_drives(*manifest, root, given_drives)) {
      if (drive && drive->ownership != Ownership::kOutdated) folders.push_back(drive_folder(drive->path, manifest->id));
    }
  } else {
    // Deleting the manifest is how a user gives a placement up.
    if (is_absent(root / kManifestName) && has_all_shards(root)) return lost;
    folders = folders_with_spares(root, given_drives);
    const std::optional<fs::path> newest = newest_spare(folders);
    if (!newest && is_absent(root / kManifestName)) check_no_drive_is_awaited(root, !given_drives.empty());
    if (!newest) return lost;
    lost.push_back({root / kManifestName, *newest / kManifestName});
    folders.insert(folders.begin(), *newest);
  }
  for (const std::string_view name : kSpareModelFiles) {
    const fs::path path = (name == kOriginName ? root : metadata_folder(root)) / name;
    const auto spare = std::ranges::find_if(folders, [&](const fs::path& folder) { return !is_lost(folder / name); });
    // The manifest goes last, so that a folder that has one has the rest.
    if (spare != folders.end() && is_lost(path)) lost.insert(lost.begin(), {path, *spare / name});
  }
  return lost;
}

std::vector<std::string> recover_lost_files(const fs::path& root, std::span<const fs::path> given_drives,
                                            DiskAccess& disk) {
  std::vector<std::string> lines;
  if (find_lost_files(root, given_drives).empty()) return lines;
  disk.create_folder(root);
  const File lock = lock_for_writing(root);
  for (const LostFile& file : find_lost_files(root, given_drives)) {
    // It may be the user's own edit.
    if (file.path.filename() == "config.json" && !is_absent(file.path)) disk.set_aside(file.path);
    copy_small_file(file.spare, file.path, disk);
    lines.push_back(fmt::format("{} was lost, and is put back from {}", quote_path(file.path), quote_path(file.spare)));
  }
  return lines;
}

void check_no_file_is_lost(const fs::path& root, std::span<const fs::path> given_drives) {
  for (const LostFile& file : find_lost_files(root, given_drives)) {
    fail("{} is missing or damaged, and a drive has a spare; to put it back, run {}", quote_path(file.path),
         given_drives.empty() ? command_for("doctor --repair", root) : "this without --dry-run or --check");
  }
}

ModelConfig read_installed_config(const fs::path& root) try { return read_config(root); } catch (const Error&) {
  check_no_file_is_lost(root);
  throw;
}

void copy_small_file(const fs::path& from, const fs::path& path, DiskAccess& disk) {
  const std::string content = read_small_file(from);
  std::error_code error;
  if (fs::file_size(path, error) != content.size() || read_small_file(path) != content) disk.replace(path, content);
}

}  // namespace millrace
