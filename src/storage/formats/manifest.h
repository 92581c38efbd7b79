// What a placement stores: its manifest, which lists every extent's homes, and its folder on each drive.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "base/disk_access.h"
#include "storage/checkpoint/origin.h"
#include "storage/formats/checksum_table.h"
#include "storage/formats/extents.h"

namespace millrace {

// A bit for each drive. It has room for a full set of drives and for as many that they replace.
using DriveSet = uint32_t;

inline constexpr size_t kMaxDrives = 16;
inline constexpr size_t kMaxRecordedDrives = 2 * kMaxDrives;

constexpr DriveSet only_drive(size_t drive) { return DriveSet{1} << drive; }
constexpr size_t count_drives(DriveSet set) { return static_cast<size_t>(std::popcount(set)); }

// In ascending order.
template <typename Visit>
void for_each_drive(DriveSet set, Visit visit) {
  for (; set != 0; set &= set - 1) visit(static_cast<size_t>(std::countr_zero(set)));
}

// For each extent, its size after pack_scales(), or 0 for one that is stored as in its shard.
class PackedSizes {
 public:
  uint32_t operator[](size_t extent) const { return extent < bytes_.size() ? bytes_[extent] : 0; }

  void set(size_t extent, uint32_t packed_bytes) {
    if (packed_bytes == (*this)[extent]) return;
    if (extent >= bytes_.size()) bytes_.resize(extent + 1);
    bytes_[extent] = packed_bytes;
    while (!bytes_.empty() && bytes_.back() == 0) bytes_.pop_back();
  }

  // The extent's range, cut to the size that it has on a drive.
  ShardRange stored(size_t extent, ShardRange range) const {
    if ((*this)[extent] > 0) range.size_bytes = bytes_[extent];
    return range;
  }

  // The room that one copy takes on drives.
  uint64_t room_for(const ExtentGrid& grid, const ShardSegment& segment) const {
    uint64_t bytes = 0;
    for (size_t extent = segment.extents.first; extent < segment.extents.end; ++extent) {
      bytes += paged_bytes(stored(extent, grid.range_of(segment, extent)));
    }
    return bytes;
  }
  uint64_t room_for(const ExtentGrid& grid) const {
    uint64_t bytes = 0;
    for (const ShardSegment& segment : grid.segments()) bytes += room_for(grid, segment);
    return bytes;
  }

  bool operator==(const PackedSizes&) const = default;

 private:
  std::vector<uint32_t> bytes_;  // It never ends in 0, so it takes no memory where nothing is packed.
};

inline constexpr std::string_view kManifestName = "millrace.placement";
// A copy of the manifest that setup keeps for as long as it may have to undo its changes.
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

// A placement's folder on a drive. A drive's path is the folder that the user named.

inline constexpr std::string_view kLabelName = "label";
inline constexpr std::string_view kDataName = "extents";

// The small files that each drive has a spare of, so that its folder can stand in for the model's.
inline constexpr std::array<std::string_view, 5> kSpareModelFiles = {
    "config.json", "generation_config.json", "tiktoken.model", "tokenizer_config.json", kOriginName};

// Named after the placement, so that models can share a drive.
std::filesystem::path drive_folder(const std::filesystem::path& drive_path, uint64_t placement_id);

bool is_drive_folder(const std::filesystem::path& folder);

std::string encode_label(uint64_t placement_id, uint64_t drive_id);
// The id of the drive at this path. Nothing if it has no sound label of this placement.
std::optional<uint64_t> read_drive_id(const std::filesystem::path& drive_path, uint64_t placement_id);

}  // namespace millrace
