#include "storage/formats/checksum_table.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/record.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/formats/extents.h"

namespace millrace {
namespace {

constexpr RecordFormat kTableFormat = {"MILLSUMS", 1, "run millrace index"};
constexpr size_t kSamplesPerShard = 3;
constexpr size_t kLeastEntryBytes = 24;

enum class Likeness : uint8_t { kUnknown, kMayBeSame, kOther };

Likeness compare_shard(const std::filesystem::path& path, uint64_t size_bytes, IndexRange extents,
                       const ExtentGrid& grid, const Checksums& checksums) try {
  const File file = File::open_uncached(path);
  if (file.size_bytes() != size_bytes) return Likeness::kOther;
  const HostMemory buffer = make_extent_buffer();
  Likeness likeness = Likeness::kUnknown;
  size_t extent = extents.first;
  for (size_t sample = 1; sample <= kSamplesPerShard; ++sample) {
    // Headers and the smallest tensors can be the same in two checkpoints.
    extent = std::max(extent, extents.first + extents.size() * sample / (kSamplesPerShard + 1));
    while (extent < extents.end &&
           (grid.segment_of(extent).kind == ShardSegment::Kind::kFiller || grid.range_of(extent).size_bytes < kKiB)) {
      ++extent;
    }
    if (extent == extents.end || checksums.extents[extent] == kUnknownChecksum) continue;
    const ShardRange range = grid.range_of(extent);
    const auto bytes = read_extent(file, range.offset, range.size_bytes, buffer);
    const bool is_blank = std::all_of(bytes.begin(), bytes.end(), [&](std::byte byte) { return byte == bytes[0]; });
    if (is_blank || checksum_of(bytes) == checksums.extents[extent]) return Likeness::kMayBeSame;
    likeness = Likeness::kOther;
  }
  return likeness;
} catch (const Error&) {
  return Likeness::kUnknown;
}

// Set-up reads the table while shards are missing, to see whether the Hub's are the same.
bool has_header(const ShardFolder& folder, const std::string& name, uint64_t checksum) try {
  return !folder.has(name) || header_checksum(folder.open(name)) == checksum;
} catch (const Error&) {
  return false;
}

// Returns the name of the first shard that has changed, or nothing.
std::string read_table(const ShardFolder& folder, const Catalogue& catalogue, const ExtentGrid& grid,
                       Checksums& checksums) {
  RecordReader reader(folder.root() / kChecksumTableName, kTableFormat);
  const bool has_same_cut = reader.take<uint32_t>() == grid.extent_bytes();
  std::string first_changed;
  for (size_t left = reader.take_count(kLeastEntryBytes); left > 0; --left) {
    const std::string name = reader.take_text();
    const auto size_bytes = reader.take<uint64_t>();
    const auto header = reader.take<uint64_t>();
    std::vector<uint64_t> listed(reader.take_count(sizeof(uint64_t)));
    for (uint64_t& checksum : listed) checksum = reader.take<uint64_t>();

    size_t shard = 0;
    while (shard < catalogue.shards.size() && catalogue.shards[shard].file_name != name) ++shard;
    if (has_same_cut && shard < catalogue.shards.size() && catalogue.shards[shard].size_bytes == size_bytes &&
        grid.extents_of_shard(shard).size() == listed.size() && has_header(folder, name, header)) {
      checksums.headers[shard] = header;
      std::copy(listed.begin(), listed.end(), checksums.extents.data() + grid.extents_of_shard(shard).first);
    } else if (first_changed.empty()) {
      first_changed = name;
    }
  }
  reader.check_end();
  return first_changed;
}

}  // namespace

bool Checksums::knows(IndexRange range) const {
  const uint64_t* end = extents.data() + range.end;
  return std::find(extents.data() + range.first, end, kUnknownChecksum) == end;
}

bool Checksums::adopt(IndexRange range, std::span<const uint64_t> others) {
  const std::span<uint64_t> own = std::span(extents).subspan(range.first, range.size());
  const auto fits = [](uint64_t known, uint64_t other) { return known == kUnknownChecksum || known == other; };
  if (!std::ranges::equal(own, others, fits)) return false;
  std::ranges::copy(others, own.begin());
  return true;
}

std::vector<const ShardSegment*> unchecked_segments(const ExtentGrid& grid, const Checksums& checksums, size_t shard,
                                                    const File& file) {
  std::vector<const ShardSegment*> segments;
  const IndexRange extents = grid.extents_of_shard(shard);
  for (size_t extent = extents.first; extent < extents.end;) {
    const ShardSegment& segment = grid.segment_of(extent);
    if (!checksums.knows(segment.extents) && holds_range(file, segment.range)) segments.push_back(&segment);
    extent = segment.extents.end;
  }
  return segments;
}

uint64_t header_checksum(const File& file) {
  uint64_t length = 0;
  if (file.size_bytes() < sizeof length) return kUnknownChecksum;
  file.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes || sizeof length + length > file.size_bytes()) return kUnknownChecksum;
  std::vector<std::byte> header(sizeof length + length);
  file.read_at(0, header);
  return checksum_of(header);
}

bool holds_other_weights(const std::filesystem::path& root, const Catalogue& catalogue, const ExtentGrid& grid,
                         const Checksums& checksums) {
  bool saw_other = false;
  for (size_t shard = 0; shard < catalogue.shards.size(); ++shard) {
    if (checksums.headers[shard] == kUnknownChecksum) continue;
    const Likeness likeness =
        compare_shard(root / catalogue.shards[shard].file_name, catalogue.shards[shard].size_bytes,
                      grid.extents_of_shard(shard), grid, checksums);
    if (likeness == Likeness::kMayBeSame) return false;
    saw_other |= likeness == Likeness::kOther;
  }
  return saw_other;
}

LoadedTable load_checksum_table(const ShardFolder& folder, const Catalogue& catalogue, const ExtentGrid& grid) {
  const std::filesystem::path& root = folder.root();
  LoadedTable table{{catalogue, grid}};
  const std::filesystem::path path = root / kChecksumTableName;
  if (is_absent(path)) return table;
  try {
    const std::string changed = read_table(folder, catalogue, grid, table.checksums);
    if (holds_other_weights(root, catalogue, grid, table.checksums)) {
      return {{catalogue, grid}, fmt::format("{} is stale: the shards now hold other weights", quote_path(path))};
    }
    if (!changed.empty()) table.fault = fmt::format("{} is stale: {} has changed", quote_path(path), quote(changed));
    return table;
  } catch (const Error& error) {
    return {{catalogue, grid}, cause_of(error.what())};
  }
}

std::string encode_checksum_table(const Catalogue& catalogue, const ExtentGrid& grid, const Checksums& checksums) {
  std::vector<size_t> known;
  for (size_t shard = 0; shard < catalogue.shards.size(); ++shard) {
    const IndexRange extents = grid.extents_of_shard(shard);
    const uint64_t* first = checksums.extents.data() + extents.first;
    if (std::any_of(first, first + extents.size(), [](uint64_t sum) { return sum != kUnknownChecksum; }))
      known.push_back(shard);
  }
  RecordWriter writer(kTableFormat);
  writer.put<uint32_t>(grid.extent_bytes());
  writer.put<uint32_t>(known.size());
  for (const size_t shard : known) {
    const IndexRange extents = grid.extents_of_shard(shard);
    writer.put_text(catalogue.shards[shard].file_name);
    writer.put<uint64_t>(catalogue.shards[shard].size_bytes);
    writer.put<uint64_t>(checksums.headers[shard]);
    writer.put<uint32_t>(extents.size());
    for (size_t extent = extents.first; extent < extents.end; ++extent) writer.put<uint64_t>(checksums.extents[extent]);
  }
  return std::move(writer).seal();
}

}  // namespace millrace
