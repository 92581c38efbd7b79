#include "storage/formats/manifest.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/record.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/weight_map.h"

namespace millrace {
namespace {

constexpr RecordFormat kManifestFormat = {"MILLPLAC", 1,
                                          "copy the spare one from a millrace-* folder on one of its drives, or if "
                                          "they are all gone, delete it and run millrace setup"};
constexpr uint8_t kRawCodec = 0;
constexpr uint8_t kPackedScalesCodec = 1;
constexpr size_t kRangeBytes = 20;
constexpr size_t kHomelessExtentBytes = 17;

void put_range(RecordWriter& writer, const ShardRange& range) {
  writer.put<uint32_t>(range.shard);
  writer.put<uint64_t>(range.offset);
  writer.put<uint64_t>(range.size_bytes);
}

ShardRange take_range(RecordReader& reader, const Catalogue& catalogue) {
  const ShardRange range{reader.take<uint32_t>(), reader.take<uint64_t>(), reader.take<uint64_t>()};
  reader.check(range.shard < catalogue.shards.size());
  return range;
}

void put_catalogue(RecordWriter& writer, const Catalogue& catalogue) {
  writer.put<uint64_t>(catalogue.tensor_count);
  writer.put<uint32_t>(catalogue.shards.size());
  for (const Shard& shard : catalogue.shards) {
    writer.put_text(shard.file_name);
    writer.put<uint64_t>(shard.size_bytes);
  }
  writer.put<uint32_t>(catalogue.trunk.size());
  for (const auto& [name, tensor] : catalogue.trunk) {
    writer.put_text(name);
    writer.put_text(dtype_name(tensor.type));
    writer.put<uint32_t>(tensor.shape.size());
    for (const size_t length : tensor.shape) writer.put<uint64_t>(length);
    put_range(writer, tensor.range);
  }
  writer.put<uint32_t>(catalogue.experts.size());
  for (const auto& layer : catalogue.experts) {
    writer.put<uint32_t>(layer.size());
    for (const ShardRange& expert : layer) put_range(writer, expert);
  }
}

TensorType take_type(RecordReader& reader) {
  const std::string name = reader.take_text();
  for (const TensorType type : {TensorType::kF32, TensorType::kBf16}) {
    if (name == dtype_name(type)) return type;
  }
  reader.check(name == dtype_name(TensorType::kU8));
  return TensorType::kU8;
}

Catalogue take_catalogue(RecordReader& reader) {
  Catalogue catalogue;
  catalogue.tensor_count = reader.take<uint64_t>();
  catalogue.shards.resize(reader.take_count(sizeof(uint64_t)));
  for (Shard& shard : catalogue.shards) {
    shard = {reader.take_text(), reader.take<uint64_t>()};
    // These names get removed and created, so they must stay inside the model's folder.
    reader.check(shard.file_name.ends_with(".safetensors") &&
                 shard.file_name.find_first_of(std::string_view("/\0", 2)) == std::string::npos);
  }
  for (size_t left = reader.take_count(kRangeBytes); left > 0; --left) {
    TrunkTensor& tensor = catalogue.trunk[reader.take_text()];
    tensor.type = take_type(reader);
    tensor.shape.resize(reader.take_count(sizeof(uint64_t)));
    for (size_t& length : tensor.shape) length = reader.take<uint64_t>();
    tensor.range = take_range(reader, catalogue);
  }
  catalogue.experts.resize(reader.take_count(sizeof(uint32_t)));
  for (auto& layer : catalogue.experts) {
    layer.resize(reader.take_count(kRangeBytes));
    for (ShardRange& expert : layer) expert = take_range(reader, catalogue);
  }
  return catalogue;
}

void take_extents(RecordReader& reader, const std::filesystem::path& path, Manifest& manifest) {
  reader.check(reader.take_count(kHomelessExtentBytes) == manifest.grid.size());
  manifest.checksums.extents.resize(manifest.grid.size());
  for (PlacedDrive& drive : manifest.drives) drive.pages.assign(manifest.grid.size(), kNoPage);
  manifest.grid.for_each([&](size_t extent, const ShardRange& range) {
    const auto codec = reader.take<uint8_t>();
    if (codec != kRawCodec && codec != kPackedScalesCodec) {
      fail("{} stores {} with codec {}, which this Millrace does not know; upgrade Millrace", quote_path(path),
           name_of(manifest.grid.segment_of(extent), manifest.catalogue), codec);
    }
    const auto stored_bytes = reader.take<uint32_t>();
    const uint64_t checksum = manifest.checksums.extents[extent] = reader.take<uint64_t>();
    if (codec == kRawCodec) {
      reader.check(stored_bytes == range.size_bytes);
    } else {
      reader.check(stored_bytes > 0 && stored_bytes < range.size_bytes && checksum != kUnknownChecksum);
      manifest.packed.set(extent, stored_bytes);
    }
    for_each_drive(reader.take<DriveSet>(), [&](size_t drive) {
      reader.check(drive < manifest.drives.size());
      manifest.drives[drive].pages[extent] = reader.take<PageNumber>();
    });
  });
}

std::optional<uint64_t> peek_word(const std::filesystem::path& path, uint64_t offset) try {
  uint64_t word = 0;
  File::open(path).read_at(offset, std::as_writable_bytes(std::span(&word, 1)));
  return word;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

bool PlacedDrive::is_empty() const {
  return std::all_of(pages.begin(), pages.end(), [](PageNumber page) { return page == kNoPage; });
}

DriveSet Manifest::homes_of(size_t extent) const {
  DriveSet homes = 0;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (drives[drive].holds(extent)) homes |= only_drive(drive);
  }
  return homes;
}

uint64_t Manifest::bytes_on(size_t drive) const {
  uint64_t bytes = 0;
  for_each_stored([&](size_t extent, const ShardRange& stored) {
    if (drives[drive].holds(extent)) bytes += paged_bytes(stored);
  });
  return bytes;
}

std::string encode_manifest(const Manifest& manifest) {
  RecordWriter writer(kManifestFormat);
  writer.put<uint64_t>(manifest.generation);
  writer.put<uint64_t>(manifest.id);
  writer.put<double>(manifest.copies);
  writer.put<uint8_t>(manifest.settled ? 1 : 0);
  writer.put<uint32_t>(manifest.grid.extent_bytes());
  put_catalogue(writer, manifest.catalogue);
  for (const uint64_t header : manifest.checksums.headers) writer.put<uint64_t>(header);
  writer.put<uint32_t>(manifest.drives.size());
  for (const PlacedDrive& drive : manifest.drives) {
    writer.put<uint64_t>(drive.id);
    writer.put_text(drive.path.native());
    writer.put<double>(drive.bytes_per_second);
    writer.put<uint64_t>(drive.capacity_bytes);
  }
  writer.put<uint32_t>(manifest.grid.size());
  writer.reserve(manifest.grid.size() * (kHomelessExtentBytes + 3 * sizeof(PageNumber)));
  manifest.for_each_stored([&](size_t extent, const ShardRange& stored) {
    const DriveSet homes = manifest.homes_of(extent);
    writer.put<uint8_t>(manifest.packed[extent] > 0 ? kPackedScalesCodec : kRawCodec);
    writer.put<uint32_t>(stored.size_bytes);
    writer.put<uint64_t>(manifest.checksums.extents[extent]);
    writer.put<DriveSet>(homes);
    for_each_drive(homes, [&](size_t drive) { writer.put<PageNumber>(manifest.drives[drive].pages[extent]); });
  });
  return std::move(writer).seal();
}

Manifest read_manifest(const std::filesystem::path& path) {
  RecordReader reader(path, kManifestFormat);
  const auto generation = reader.take<uint64_t>();
  const auto id = reader.take<uint64_t>();
  const auto copies = reader.take<double>();
  const bool settled = reader.take<uint8_t>() != 0;
  const auto extent_bytes = reader.take<uint32_t>();
  reader.check(copies >= 1 && std::has_single_bit(extent_bytes) && extent_bytes >= kPageBytes &&
               extent_bytes <= kMaxExtentBytes);
  Catalogue catalogue = take_catalogue(reader);
  ExtentGrid grid(catalogue, extent_bytes);
  Manifest manifest{std::move(catalogue), std::move(grid), {}, id, generation, copies, settled};
  manifest.checksums.headers.resize(manifest.catalogue.shards.size());
  for (uint64_t& header : manifest.checksums.headers) header = reader.take<uint64_t>();
  const auto drive_count = reader.take<uint32_t>();
  reader.check(drive_count <= kMaxRecordedDrives);
  manifest.drives.resize(drive_count);
  for (PlacedDrive& drive : manifest.drives) {
    drive = {reader.take<uint64_t>(), reader.take_text(), reader.take<double>(), reader.take<uint64_t>()};
    reader.check(std::isfinite(drive.bytes_per_second) && drive.bytes_per_second >= 0);
  }
  take_extents(reader, path, manifest);
  reader.check_end();
  return manifest;
}

std::optional<uint64_t> peek_generation(const std::filesystem::path& path) { return peek_word(path, kRecordHeadBytes); }

std::optional<uint64_t> peek_placement_id(const std::filesystem::path& path) {
  return peek_word(path, kRecordHeadBytes + sizeof(uint64_t));
}

bool is_same_manifest(const std::filesystem::path& first, const std::filesystem::path& second) {
  const auto checksum_in = [](const std::filesystem::path& path) {
    std::error_code error;
    const uint64_t size_bytes = std::filesystem::file_size(path, error);
    return error || size_bytes < sizeof(uint64_t) ? std::nullopt : peek_word(path, size_bytes - sizeof(uint64_t));
  };
  return checksum_in(first) && checksum_in(first) == checksum_in(second);
}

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
