#include "storage/inventory/drive_search.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"
#include "base/platform.h"
#include "base/record.h"
#include "base/system.h"

namespace millrace {
namespace {

constexpr RecordFormat kOwnerFormat = {"MILLOWNR", 1, "run millrace place"};

std::filesystem::path hints_folder() { return user_state_folder() / "placements"; }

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

bool is_another_folder(const Owner& owner, const std::filesystem::path& root) {
  const std::filesystem::path found = find_owner(owner, root);
  return !found.empty() && found != real_path(root);
}

std::filesystem::path find_owner(const Owner& owner, const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  // If a folder's manifest is lost, its owner record shows which placement it had.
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
  // The folder was made anew at the same path, or its file system gives folders new numbers at each mount.
  return has_placement(owner.root) ? owner.root : fs::path();
}

std::filesystem::path owner_hint_path(const std::filesystem::path& root) {
  const std::string path = real_path(root).native();
  return hints_folder() / fmt::format("{:016x}.owner", checksum_of(bytes_of(path)));
}

std::filesystem::path earlier_hint_path(uint64_t placement_id) {
  return hints_folder() / fmt::format("{:016x}.earlier", placement_id);
}

std::map<std::filesystem::path, Owner> read_owner_hints() {
  std::map<std::filesystem::path, Owner> hints;
  const std::filesystem::path folder = hints_folder();
  if (is_absent(folder)) return hints;
  for (const std::string& name : list_folder(folder)) {
    if (const std::optional<Owner> owner = read_owner_file(folder / name)) hints[folder / name] = *owner;
  }
  return hints;
}

namespace {

namespace fs = std::filesystem;

// "/mnt/a/k3" gives "", "k3", "a/k3" and "mnt/a/k3".
std::vector<fs::path> endings_of(fs::path path) {
  std::vector<fs::path> endings(1);
  for (; path.has_relative_path(); path = path.parent_path()) {
    endings.push_back(endings.back().empty() ? path.filename() : path.filename() / endings.back());
  }
  return endings;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

class DriveSearch {
 public:
  DriveSearch(const Manifest& manifest, const fs::path& root)
      : manifest_(manifest), root_(real_path(root)), found_(manifest.drives.size()) {}

  std::vector<std::optional<FoundDrive>> run(std::span<const fs::path> given,
                                             const std::function<std::vector<fs::path>()>& list_mounts) {
    for (const fs::path& path : given) look_at(path, Lead::kGiven);
    look_for_twins();
    for (const PlacedDrive& drive : manifest_.drives) look_at(drive.path, Lead::kRecorded);
    if (std::find(found_.begin(), found_.end(), std::nullopt) != found_.end()) {
      std::vector<fs::path> bases = root_and_above();
      for (fs::path& point : list_mounts()) bases.push_back(std::move(point));
      for (size_t drive = 0; drive < found_.size(); ++drive) search(drive, bases, Lead::kSearched);
    }
    for (size_t drive = 0; drive < found_.size(); ++drive) {
      const fs::path& path = manifest_.drives[drive].path;
      if (found_[drive] || !has_lost_its_label(path) || is_taken(path)) continue;
      // A copy of this installation may have started a drive of its own at the recorded path.
      FoundDrive found_at = judge(drive, path, Lead::kRecorded);
      if (found_at.ownership != Ownership::kShared || !manifest_.drives[drive].is_empty())
        found_[drive] = std::move(found_at);
    }
    check_up_to_date(given);
    return std::move(found_);
  }

 private:
  enum class Lead : uint8_t { kGiven, kTwin, kLikeTwin, kRecorded, kSearched };

  fs::path folder_at(const fs::path& path) const { return drive_folder(path, manifest_.id); }
  uint64_t generation_at(const fs::path& path) const {
    return peek_generation(folder_at(path) / kManifestName).value_or(0);
  }

  // Where its data lie, past any link.
  fs::path real_folder_at(const fs::path& path) const { return real_path(folder_at(path) / kDataName).parent_path(); }

  std::vector<fs::path> root_and_above() const {
    std::vector<fs::path> bases;
    for (fs::path base = root_; base.has_relative_path(); base = base.parent_path()) bases.push_back(base);
    return bases;
  }

  bool is_taken(const fs::path& path) const {
    return std::any_of(found_.begin(), found_.end(), [&](const auto& other) { return other && other->path == path; });
  }

  // Whether a drive's data file is there without its label. If the data are another drive's, the checksums will show
  // it.
  bool has_lost_its_label(const fs::path& path) const {
    std::error_code ignored;
    return !read_drive_id(path, manifest_.id) &&
           (fs::is_regular_file(folder_at(path) / kDataName, ignored) || read_owner(folder_at(path), manifest_.id));
  }

  // For a placement that has no owner record. The original's manifest is older than the spares on its drives, while a
  // copy's is newer.
  bool was_written_with(const fs::path& path) const {
    return generation_at(path) == manifest_.generation &&
           changed_nanoseconds(root_ / kManifestName) <= written_nanoseconds(folder_at(path) / kManifestName);
  }

  void look_for_twins() {
    if (const std::optional<Owner> owner = read_owner(root_, manifest_.id)) {
      if (owner->root == root_) return;
      for (const fs::path& drive : owner->drives) look_at(root_ / drive.lexically_relative(owner->root), Lead::kTwin);
      return;
    }
    for (size_t drive = 0; drive < found_.size(); ++drive) {
      if (!was_written_with(manifest_.drives[drive].path)) search(drive, root_and_above(), Lead::kLikeTwin);
    }
  }

  void search(size_t drive, std::span<const fs::path> bases, Lead lead) {
    for (const fs::path& base : bases) {
      for (const fs::path& ending : endings_of(manifest_.drives[drive].path)) {
        if (!found_[drive]) look_at(base / ending, lead);
      }
    }
  }

  void look_at(const fs::path& candidate, Lead lead) {
    const std::optional<uint64_t> id = read_drive_id(candidate, manifest_.id);
    for (size_t drive = 0; id && drive < found_.size(); ++drive) {
      const fs::path& recorded = manifest_.drives[drive].path;
      if (found_[drive] || id != manifest_.drives[drive].id) continue;
      const fs::path path = real_path(candidate);
      const bool is_recorded = path == real_path(recorded);
      const bool is_guess = lead == Lead::kTwin || lead == Lead::kLikeTwin;
      if (is_guess && is_old_copy(path, recorded)) continue;
      FoundDrive found_at = judge(drive, path, is_recorded && lead != Lead::kGiven ? Lead::kRecorded : lead);
      // A copy's drive has the same label, and may have gone its own way since.
      const bool is_foreign = found_at.ownership == Ownership::kShared && !is_recorded && lead != Lead::kGiven;
      if (is_foreign && !is_same_manifest(folder_at(path) / kManifestName, root_ / kManifestName)) continue;
      found_[drive] = std::move(found_at);
    }
  }

  bool is_old_copy(const fs::path& path, const fs::path& recorded) const {
    return generation_at(path) < generation_at(recorded) && generation_at(recorded) <= manifest_.generation &&
           !is_within(path, root_);
  }

  // Whether the installation in `other_root` has a drive of this id that is not `folder`.
  bool has_its_own(const fs::path& other_root, size_t drive, const fs::path& folder) const {
    const std::optional<Owner> other = read_owner(other_root, manifest_.id);
    if (!other) return false;
    const auto same = std::find_if(other->drives.begin(), other->drives.end(), [&](const fs::path& path) {
      return read_drive_id(path, manifest_.id) == manifest_.drives[drive].id;
    });
    return same != other->drives.end() && real_folder_at(*same) != folder;
  }

  FoundDrive judge(size_t drive, const fs::path& path, Lead lead) const {
    const fs::path folder = real_folder_at(path);
    const auto shared = [&](std::string why, fs::path its_root = {}) {
      return FoundDrive{path, Ownership::kShared, std::move(its_root), std::move(why)};
    };
    std::error_code error;
    if (fs::hard_link_count(folder / kDataName, error) > 1 && !error) {
      return shared(fmt::format(
          "{} is a hard link, so a change would reach its other name too; delete that, or run millrace place with "
          "other drives",
          quote_path(folder / kDataName)));
    }
    const std::optional<Owner> owner = read_owner(folder, manifest_.id);
    const bool is_copied = owner && owner->folder_inode != inode_of(folder);
    const bool is_inside = is_within(folder, root_);
    const fs::path other_root = owner ? find_owner(*owner, root_) : fs::path();
    if (!other_root.empty() && other_root != root_) {
      if ((is_inside && !is_within(folder, other_root)) || (lead == Lead::kTwin && is_copied)) return {path};
      if (lead != Lead::kSearched && has_its_own(other_root, drive, folder)) {
        return {path, lead == Lead::kTwin || is_inside ? Ownership::kOwn : Ownership::kUnclaimed};
      }
      return shared(fmt::format("the drive {} belongs to {}, of which {} is a copy; give that folder as --model-root, "
                                "or run millrace place with other drives",
                                quote_path(path), quote_path(other_root), quote_path(root_)),
                    other_root);
    }
    if (is_inside || lead == Lead::kTwin) return {path};
    if (!owner) {
      const bool is_own = lead == Lead::kLikeTwin || (lead != Lead::kSearched && was_written_with(path));
      return {path, is_own ? Ownership::kOwn : Ownership::kUnclaimed};
    }
    if (lead == Lead::kSearched && is_copied) {
      return shared(
          fmt::format("{} stands in for the drive {}, but may be a copy of it; connect that drive, or give "
                      "millrace place this path",
                      quote_path(path), quote_path(manifest_.drives[drive].path)));
    }
    return {path, other_root == root_ ? Ownership::kOwn : Ownership::kUnclaimed};
  }

  bool is_ahead(const fs::path& path) const try {
    const uint64_t generation = generation_at(path);
    // The manifest is read a second time, in case `place` is at work in this very folder.
    if (generation <= manifest_.generation || generation <= peek_generation(root_ / kManifestName)) return false;
    read_manifest(folder_at(path) / kManifestName);
    return true;
  } catch (const Error&) {
    return false;
  }

  void check_up_to_date(std::span<const fs::path> given) {
    std::vector<fs::path> paths;
    // A drive that belongs to another copy is left out here. The command that was given it reports that.
    std::ranges::copy_if(given, std::back_inserter(paths), [&](const fs::path& path) {
      const std::optional<Owner> owner = read_owner(folder_at(path), manifest_.id);
      return !owner || !is_another_folder(*owner, root_);
    });
    for (std::optional<FoundDrive>& drive : found_) {
      if (!drive) continue;
      if (drive->ownership == Ownership::kOwn) {
        paths.push_back(drive->path);
      } else if (is_ahead(drive->path)) {
        drive->ownership = Ownership::kOutdated;
      }
    }
    for (const fs::path& path : paths) {
      if (is_ahead(path)) fail_out_of_date(root_, folder_at(path));
    }
  }

  const Manifest& manifest_;
  fs::path root_;
  std::vector<std::optional<FoundDrive>> found_;
};

}  // namespace

void fail_out_of_date(const fs::path& root, const fs::path& drive_folder) {
  fail("{} is out of date: its drives were rearranged through another copy of this folder; replace it with {}",
       quote_path(root / kManifestName), quote_path(drive_folder / kManifestName));
}

std::vector<fs::path> mount_points() { return platform::local_mount_points(); }

std::vector<std::optional<FoundDrive>> find_drives(const Manifest& manifest, const fs::path& root,
                                                   std::span<const fs::path> given,
                                                   const std::function<std::vector<fs::path>()>& list_mounts) {
  return DriveSearch(manifest, root).run(given, list_mounts);
}

}  // namespace millrace
