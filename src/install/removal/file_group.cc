#include "install/removal/file_group.h"

#include <algorithm>
#include <array>

#include "base/disk_access.h"
#include "storage/reading/kept_experts.h"

namespace millrace {
namespace {

bool is_written_by_millrace(std::string_view name) {
  constexpr std::array<std::string_view, 4> kEndings = {".expert", ".pack", ".pages", ".partial"};
  return name == "checkpoint" ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace

bool is_real_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(std::filesystem::symlink_status(path, ignored));
}

void FileGroup::add_file(const std::filesystem::path& path) {
  for (const std::filesystem::path& file : {partial_path(path), path}) {
    if (is_absent(file) || is_real_folder(file)) continue;
    files.push_back(file);
    size_bytes += bytes_freed_by_removing(file);
  }
}

void FileGroup::add_own_folder(const std::filesystem::path& path) {
  if (!is_real_folder(path)) return add_file(path);
  for (const std::string& name : list_folder(path)) {
    if (name == kKeptExpertsName || name == "incoming") add_own_folder(path / name);
    if (!is_written_by_millrace(name) || is_real_folder(path / name)) continue;
    files.push_back(path / name);
    size_bytes += bytes_freed_by_removing(path / name);
  }
  folders.push_back(path);
}

}  // namespace millrace
