#include "storage/placement/drive_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/platform.h"
#include "base/record.h"
#include "checkpoint/model_folder.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr RecordFormat kLabelFormat = {"MILLDRIV", 1, "run millrace place"};

// "/mnt/a/k3" gives "", "k3", "a/k3" and "mnt/a/k3".
std::vector<fs::path> endings_of(fs::path path) {
  std::vector<fs::path> endings(1);
  for (; path.has_relative_path(); path = path.parent_path()) {
    endings.push_back(endings.back().empty() ? path.filename() : path.filename() / endings.back());
  }
  return endings;
}

}  // namespace

fs::path drive_folder(const fs::path& drive_path, uint64_t placement_id) {
  return drive_path / fmt::format("millrace-{:016x}", placement_id);
}

bool is_drive_folder(const fs::path& folder) {
  return !is_absent(folder / kLabelName) && !is_absent(folder / kDataName);
}

std::string encode_label(uint64_t placement_id, uint64_t drive_id) {
  RecordWriter writer(kLabelFormat);
  writer.put<uint64_t>(placement_id);
  writer.put<uint64_t>(drive_id);
  return std::move(writer).seal();
}

std::optional<uint64_t> read_drive_id(const fs::path& drive_path, uint64_t placement_id) try {
  RecordReader reader(drive_folder(drive_path, placement_id) / kLabelName, kLabelFormat);
  reader.check(reader.take<uint64_t>() == placement_id);
  return reader.take<uint64_t>();
} catch (const Error&) {
  return std::nullopt;
}

std::vector<fs::path> mount_points() { return platform::local_mount_points(); }

std::vector<std::optional<fs::path>> find_drives(const Manifest& manifest, const fs::path& root,
                                                 std::span<const fs::path> first_choices,
                                                 const std::function<std::vector<fs::path>()>& list_mounts) {
  std::vector<std::optional<fs::path>> found(manifest.drives.size());
  const auto look_at = [&](const fs::path& path) {
    const std::optional<uint64_t> id = read_drive_id(path, manifest.id);
    for (size_t drive = 0; drive < found.size(); ++drive) {
      if (!found[drive] && id == manifest.drives[drive].id) found[drive] = path;
    }
  };
  for (const fs::path& path : first_choices) look_at(path);
  for (const PlacedDrive& drive : manifest.drives) look_at(drive.path);
  if (std::find(found.begin(), found.end(), std::nullopt) == found.end()) return found;

  std::vector<fs::path> bases;
  std::error_code ignored;
  for (fs::path base = fs::weakly_canonical(fs::absolute(root), ignored); base.has_relative_path();
       base = base.parent_path()) {
    bases.push_back(base);
  }
  for (fs::path& point : list_mounts()) bases.push_back(std::move(point));
  for (size_t drive = 0; drive < found.size(); ++drive) {
    for (const fs::path& ending : endings_of(manifest.drives[drive].path)) {
      for (size_t base = 0; base < bases.size() && !found[drive]; ++base) {
        look_at(ending.empty() ? bases[base] : bases[base] / ending);
      }
    }
  }
  return found;
}

void check_up_to_date(const Manifest& manifest, const fs::path& root, const fs::path& drive_path) {
  const fs::path spare = drive_folder(drive_path, manifest.id) / kManifestName;
  const uint64_t generation = peek_generation(spare).value_or(0);
  // The second look allows for a `place` that is at work in this very folder.
  if (generation <= manifest.generation || generation <= peek_generation(root / kManifestName)) return;
  try {
    read_manifest(spare);
  } catch (const Error&) {
    return;
  }
  fail("{} is out of date: its drives were rearranged through another copy of this folder; replace it with {}",
       quote_path(root / kManifestName), quote_path(spare));
}

}  // namespace millrace
