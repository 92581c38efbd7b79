#include "install/removal/footprint.h"

#include <set>

#include "base/error.h"
#include "install/placement/reservation.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/known_roots.h"
#include "storage/formats/locks.h"
#include "storage/formats/pack_file.h"
#include "storage/reading/kept_experts.h"
#include "storage/reading/share.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

FileGroup placed_files(const fs::path& folder) {
  FileGroup group{"placed weights", folder};
  group.add_own_folder(folder / kPackFolderName);
  group.add_file(folder / kDataName);
  for (const std::string_view name : kSpareModelFiles) group.add_file(folder / name);
  const size_t unnamed_files = group.files.size();
  for (const std::string_view name : {kManifestName, kLabelName, kOwnerName}) group.add_file(folder / name);
  group.naming_files = group.files.size() - unnamed_files;
  group.folders.push_back(folder);
  return group;
}

FileGroup downloaded_files(const fs::path& folder, std::string content) {
  FileGroup group{std::move(content), folder};
  const Origin origin = read_origin(folder).value_or(Origin());
  for (const OriginFile& file : origin.files) {
    if (file.state != OriginFile::State::kFound) group.add_file(folder / file.name);
    group.add_file(download_path(folder / file.name));
  }
  return group;
}

void add_records(const fs::path& folder, FileGroup& group) {
  group.add_own_folder(folder / kReservationFolderName);
  for (const std::string_view name :
       {kChecksumTableName, kKeptManifestName, kManifestName, kOwnerName, kOriginName, kLockName, kSetupLockName})
    group.add_file(folder / name);
  group.folders.push_back(folder);
}

void add_model_folder(Footprint& footprint) {
  const fs::path& root = footprint.root;
  std::vector<FileGroup>& groups = footprint.groups;
  groups.push_back(downloaded_files(root, "the files that setup fetched or verified"));
  for (const auto& [name, content] :
       {std::pair(kPackFolderName, "packs of the trunk"), std::pair(kKeptExpertsName, "fetched experts"),
        std::pair(kShareName, "this host's share")}) {
    groups.emplace_back(FileGroup{content, root / name}).add_own_folder(root / name);
  }
  for (const std::string_view name : kDrafterFolders) {
    if (is_real_folder(root / name))
      add_records(root / name, groups.emplace_back(downloaded_files(root / name, "a drafter")));
  }
  add_records(root, groups.emplace_back(FileGroup{"records", root}));
}

void add_other_files(const fs::path& folder, const std::set<fs::path>& own, Footprint& footprint) {
  for (const std::string& name : list_folder(folder)) {
    const fs::path path = folder / name;
    if (own.contains(path) && is_real_folder(path)) add_other_files(path, own, footprint);
    if (own.contains(path)) continue;
    footprint.other_names.push_back(path.lexically_relative(footprint.root));
    footprint.other_bytes += bytes_freed_by_removing(path);
  }
}

class InstallationList {
 public:
  void add(const fs::path& root) {
    if (!seen_.insert(real_path(root)).second) return;
    Footprint footprint{real_path(root)};
    try {
      footprint = find_footprint(root);
    } catch (const Error& error) {
      footprint.fault = error.what();
    }
    for (const auto* folders : {&footprint.drives.own, &footprint.drives.foreign}) {
      for (const fs::path& folder : *folders) {
        seen_.insert(folder);
        drives_.insert(folder.parent_path());
      }
    }
    if (!footprint.is_empty()) all_.push_back(std::move(footprint));
  }

  std::vector<Footprint> with_those_on(const std::vector<fs::path>& drives) && {
    drives_.insert(drives.begin(), drives.end());
    for (const fs::path& drive : std::exchange(drives_, {})) {
      for (const fs::path& folder : placements_on(drive)) {
        if (const std::optional<Owner> owner = read_owner_file(folder / kOwnerName)) {
          const fs::path present = find_owner(*owner, owner->root);
          if (!present.empty()) add(present);
        }
        add(folder);
      }
    }
    return std::move(all_);
  }

 private:
  std::vector<Footprint> all_;
  std::set<fs::path> seen_;
  std::set<fs::path> drives_;
};

}  // namespace

uint64_t Footprint::size_bytes() const {
  uint64_t total_bytes = 0;
  for (const FileGroup& group : groups) total_bytes += group.size_bytes;
  return total_bytes;
}

Footprint find_footprint(const fs::path& root, std::span<const fs::path> given_drives) {
  const fs::path real_root = real_path(root);
  Footprint footprint{real_root.has_filename() ? real_root : real_root.parent_path()};
  footprint.drives = find_drive_folders(footprint.root, given_drives);
  std::ranges::transform(footprint.drives.own, std::back_inserter(footprint.groups), placed_files);
  if (is_absent(footprint.root) || placement_named_by(footprint.root)) return footprint;
  add_model_folder(footprint);
  std::set<fs::path> own;
  for (const FileGroup& group : footprint.groups) {
    own.insert(group.files.begin(), group.files.end());
    own.insert(group.folders.begin(), group.folders.end());
  }
  add_other_files(footprint.root, own, footprint);
  const bool has_files = std::ranges::any_of(std::span(footprint.groups).subspan(footprint.drives.own.size()),
                                             [](const FileGroup& group) { return !group.files.empty(); });
  if (!has_files) footprint.groups.resize(footprint.drives.own.size());
  return footprint;
}

std::vector<Footprint> list_installations(std::vector<fs::path> roots, std::span<const fs::path> further_drives) {
  std::ranges::copy(known_roots(), std::back_inserter(roots));
  std::vector<fs::path> drives = mount_points();
  for (const auto& [path, owner] : read_owner_hints()) {
    const fs::path present = find_owner(owner, owner.root);
    roots.push_back(present.empty() ? owner.root : present);
    drives.insert(drives.end(), owner.drives.begin(), owner.drives.end());
  }
  InstallationList list;
  for (const fs::path& root : roots) list.add(root);
  drives.insert(drives.end(), further_drives.begin(), further_drives.end());
  return std::move(list).with_those_on(drives);
}

}  // namespace millrace
