#pragma once

#include <filesystem>
#include <limits>
#include <optional>
#include <vector>

#include "storage/formats/checksum_table.h"
#include "storage/formats/drive_set.h"
#include "storage/formats/packed_sizes.h"

namespace millrace {

inline constexpr std::string_view kManifestName = "millrace.placement";
// Set-up's copy of it, for as long as it may have to take its changes back.
inline constexpr std::string_view kKeptManifestName = "millrace.placement.before";

// Where an extent's first page lies in a drive's data file.
using PageNumber = uint32_t;
inline constexpr PageNumber kNoPage = std::numeric_limits<PageNumber>::max();

inline uint64_t home_offset(PageNumber page, const ShardRange& extent) {
  return uint64_t{page} * kPageBytes + extent.offset % kPageBytes;
}

struct PlacedDrive {
  uint64_t id = 0;
  std::filesystem::path path;     // Absolute; where it was last seen.
  double bytes_per_second = 0;    // 0 while the drive is being emptied.
  uint64_t capacity_bytes = 0;    // What the plan could use of it. Stored as 0 until the drive has its label.
  std::vector<PageNumber> pages;  // For each extent.

  bool holds(size_t extent) const { return pages[extent] != kNoPage; }
  // Whether a data file of this size ends before its copy of that stored range does.
  bool has_lost(size_t extent, const ShardRange& stored, uint64_t file_bytes) const {
    return holds(extent) && pages[extent] * kPageBytes + paged_bytes(stored) > file_bytes;
  }
  bool is_empty() const;
};

// All that is known of a placement. It lists a copy only once that is durable and verified.
struct Manifest {
  Catalogue catalogue;
  ExtentGrid grid;
  Checksums checksums;  // Known for every extent that has a home.
  uint64_t id = 0;
  uint64_t generation = 0;  // Counts the times it was written.
  double copies = 1;        // As asked for.
  bool settled = false;     // Whether the plan for these drives and copies was carried out.
  std::vector<PlacedDrive> drives;
  PackedSizes packed;  // The same in all homes of an extent.

  ShardRange stored_range(size_t extent) const { return packed.stored(extent, grid.range_of(extent)); }
  // Calls visit(extent, stored range) for each, in order.
  template <typename Visit>
  void for_each_stored(Visit visit) const {
    grid.for_each([&](size_t extent, const ShardRange& range) { visit(extent, packed.stored(extent, range)); });
  }
  DriveSet homes_of(size_t extent) const;
  // The paged bytes of the extents on a drive.
  uint64_t bytes_on(size_t drive) const;
};

std::string encode_manifest(const Manifest& manifest);
Manifest read_manifest(const std::filesystem::path& path);

// These read one field alone, unchecked. Nothing if the file is unreadable.
std::optional<uint64_t> peek_generation(const std::filesystem::path& path);
std::optional<uint64_t> peek_placement_id(const std::filesystem::path& path);

// By the checksums at their ends.
bool is_same_manifest(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace millrace
