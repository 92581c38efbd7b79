#include "storage/formats/drive_folder.h"

#include "base/error.h"
#include "base/record.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr RecordFormat kLabelFormat = {"MILLDRIV", 1, "run millrace place"};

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

}  // namespace millrace
