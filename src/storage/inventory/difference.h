// Telling a damaged copy of a shard from one that holds other weights, such as a fine-tune's.
#pragma once

#include <map>
#include <span>

#include "storage/checkpoint/layout.h"
#include "storage/formats/extents.h"

namespace millrace {

// How a copy of one extent differs from the right bytes.
struct Difference {
  uint64_t first_offset = 0;  // In the shard.
  uint64_t last_offset = 0;
  uint64_t bytes = 0;
  bool is_blank = false;  // The wrong bytes all have one value.

  bool is_slight() const;
};

Difference find_difference(uint64_t offset, std::span<const std::byte> copy, std::span<const std::byte> right);

// In ascending order of what overwriting the copy could lose.
enum class Change : uint8_t {
  kNone,
  kAccident,      // A few bytes, or blank stretches.
  kUnclear,       // Other stretches.
  kOtherWeights,  // Whole tensors and nothing around them, which no failing drive does.
};

// For one file, from its extents that differ.
Change judge_differences(const std::map<size_t, Difference>& differences, const ExtentGrid& grid,
                         const ExpertLayout& expert);

// Where 512 bytes in a row are zero, as in an unfinished download, or else the end.
size_t find_hole(std::span<const std::byte> bytes);
inline bool has_hole(std::span<const std::byte> bytes) { return find_hole(bytes) < bytes.size(); }

}  // namespace millrace
