#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "storage/checkpoint/layout.h"

// Packs the MXFP4 scales within an extent: a base for each row, a few bits for each scale, and a list of exceptions.
namespace millrace {

// Consecutive scales of one matrix. Each takes a byte.
struct ScaleRun {
  uint32_t offset = 0;  // Within the extent.
  uint32_t count = 0;
  uint32_t row_scales = 1;
  uint32_t first_column = 0;  // Of the first scale, within its row.
};

// The longest run in these bytes of an expert. It may be empty.
ScaleRun scales_within(const ExpertLayout& layout, uint64_t offset, uint64_t size_bytes);

// Packs in place and returns the new size, or returns 0 and changes nothing if that would be no smaller. Placements
// rely on the same bytes always giving the same size, since all homes of an extent share it.
uint32_t pack_scales(std::span<std::byte> extent, const ScaleRun& run);

// The inverse, in place. It is safe on any bytes, and false for those that make no sense. Only a checksum of the
// result shows that the others were right.
[[nodiscard]] bool expand_scales(std::span<std::byte> extent, uint32_t packed_bytes);

}  // namespace millrace
