#pragma once

#include <array>
#include <limits>

#include "compute/packed_bf16.h"

namespace millrace {

// [base][code]
alignas(64) inline constexpr auto kHighBytesOfBase = [] {
  std::array<std::array<uint8_t, 16>, 128> tables{};
  for (size_t base = 0; base < tables.size(); ++base) {
    for (size_t code = 0; code < 16; ++code)
      tables[base][code] = static_cast<uint8_t>(code >> 3 << 7 | (base + (code & 7)));
  }
  return tables;
}();

inline constexpr auto kColumnOfPlace = [] {
  std::array<uint8_t, kPackedGroupColumns> columns{};
  for (size_t place = 0; place < columns.size(); ++place) columns[place] = static_cast<uint8_t>(packed_place_of(place));
  return columns;
}();

// What decoding one row of packed BF16 takes besides its values. It serves the row's groups once each, in order.
class PackedRowCursor {
 public:
  PackedRowCursor() = default;
  explicit PackedRowCursor(const Matrix& row) {
    const auto* words = reinterpret_cast<const PackedRow*>(row.scales);
    const auto* patches = reinterpret_cast<const PackedPatch*>(row.patches);
    high_bytes_ = kHighBytesOfBase[words[0].base()].data();
    end_ = patches + words[1].first_patch();
    move_to(patches + words[0].first_patch());
  }

  // By code.
  const uint8_t* high_bytes() const { return high_bytes_; }
  // Whether the next patch belongs to this group.
  bool patches(size_t group) const { return next_group_ == group; }
  size_t next_patched_group() const { return next_group_; }
  PackedPatch take_patch() {
    const PackedPatch patch = *next_;
    move_to(next_ + 1);
    return patch;
  }

 private:
  void move_to(const PackedPatch* patch) {
    next_ = patch;
    next_group_ = patch < end_ ? patch->column() / kPackedGroupColumns : std::numeric_limits<size_t>::max();
  }

  const uint8_t* high_bytes_;
  const PackedPatch* next_;
  const PackedPatch* end_;
  size_t next_group_;
};

}  // namespace millrace
