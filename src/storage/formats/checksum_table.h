#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/progress.h"
#include "storage/checkpoint/shard_folder.h"
#include "storage/formats/extents.h"

// The checksums of a checkpoint, and the sidecar table that keeps them for shards in place.
namespace millrace {

inline constexpr std::string_view kChecksumTableName = "millrace.checksums";

// One extent in 2^64 really has this checksum, and goes unchecked.
inline constexpr uint64_t kUnknownChecksum = 0;

struct Checksums {
  Checksums() = default;
  Checksums(const Catalogue& catalogue, const ExtentGrid& grid)
      : headers(catalogue.shards.size(), kUnknownChecksum), extents(grid.size(), kUnknownChecksum) {}

  bool knows(IndexRange range) const;
  // Takes these for the range, unless one of them contradicts what it knows.
  bool adopt(IndexRange range, std::span<const uint64_t> others);

  std::vector<uint64_t> headers;  // For each shard, its header_checksum().
  std::vector<uint64_t> extents;
};

// Of a safetensors file's length field and JSON. Unknown if the file cannot hold them.
uint64_t header_checksum(const File& file);

inline bool holds_range(const File& shard, const ShardRange& range) {
  return shard.holds(range.offset, range.size_bytes);
}

// The segments of a shard that `file` holds, and whose checksums are not all known.
std::vector<const ShardSegment*> unchecked_segments(const ExtentGrid& grid, const Checksums& checksums, size_t shard,
                                                    const File& file);

// Whether the shards in `root` were replaced by other weights since `checksums` were taken. It reads a few extents,
// and says yes only if none of them is right or blank: damage must fail a checked read, not turn checking off.
bool holds_other_weights(const std::filesystem::path& root, const Catalogue& catalogue, const ExtentGrid& grid,
                         const Checksums& checksums);

struct LoadedTable {
  Checksums checksums;  // Unknown wherever the table is absent, damaged or stale.
  std::string fault;    // Why a table that exists was not used, or not all of it; without a remedy.
};

LoadedTable load_checksum_table(const ShardFolder& folder, const Catalogue& catalogue, const ExtentGrid& grid);

// The table's content. It lists the shards of which any checksum is known.
std::string encode_checksum_table(const Catalogue& catalogue, const ExtentGrid& grid, const Checksums& checksums);

}  // namespace millrace
