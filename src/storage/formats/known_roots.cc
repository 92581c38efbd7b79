#include "storage/formats/known_roots.h"

#include "base/checksum.h"
#include "base/disk_access.h"
#include "base/record.h"
#include "base/system.h"

namespace millrace {
namespace {

constexpr RecordFormat kRootNoteFormat = {"MILLROOT", 1, "delete it"};

std::filesystem::path root_notes_folder() { return user_state_folder() / "installations"; }

std::filesystem::path root_note_path(const std::filesystem::path& root) {
  return root_notes_folder() / fmt::format("{:016x}.root", checksum_of(bytes_of(real_path(root).native())));
}

std::optional<std::filesystem::path> read_root_note(const std::filesystem::path& path) try {
  return RecordReader(path, kRootNoteFormat).take_text();
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

void note_root(const std::filesystem::path& root) try {
  if (read_root_note(root_note_path(root))) return;
  RecordWriter writer(kRootNoteFormat);
  writer.put_text(real_path(root).native());
  write_cache_file(root_note_path(root), std::move(writer).seal());
} catch (const Error&) {
  return;
}

void forget_root(const std::filesystem::path& root) { system_disk().remove(root_note_path(root)); }

std::vector<std::filesystem::path> known_roots() {
  std::vector<std::filesystem::path> roots;
  const std::filesystem::path folder = root_notes_folder();
  if (is_absent(folder)) return roots;
  for (const std::string& name : list_folder(folder)) {
    if (const std::optional<std::filesystem::path> root = read_root_note(folder / name)) roots.push_back(*root);
  }
  return roots;
}

}  // namespace millrace
