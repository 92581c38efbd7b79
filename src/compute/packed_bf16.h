#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "compute/operands.h"

// BF16 in 12 bits a weight, without loss. A weight's high byte is its sign and a 7-bit magnitude. Nearly all of a row's
// magnitudes lie in a window of eight, so the high byte becomes a code of 4 bits: sign << 3 | (magnitude - base). The
// few others are listed as patches, and have code 0.
//
// A group of 32 columns is 32 low bytes by place, then 16 bytes with the codes of places j (low nibble) and j + 16.
namespace millrace {

// Swaps the two middle runs of eight, as AVX2's byte interleave does. It is its own inverse.
constexpr size_t packed_place_of(size_t column) { return (column & 7) | (column & 8) << 1 | (column & 16) >> 1; }

// Matrix::scales holds one of these for each row, and one more whose first patch ends the last row's.
struct PackedRow {
  static constexpr uint32_t kMaxBase = 120;
  static constexpr uint32_t kMaxPatches = (1U << 25) - 1;

  uint32_t word;

  constexpr uint32_t base() const { return word & 127; }
  constexpr uint32_t first_patch() const { return word >> 7; }
};

// Matrix::patches holds these, by row and then by column.
struct PackedPatch {
  uint32_t word;

  constexpr uint32_t column() const { return word >> 8; }
  constexpr uint32_t high_byte() const { return word & 255; }
};

// Packs a matrix some rows at a time. Its columns are whole groups.
class Bf16Packer {
 public:
  // `values` gets these rows' part of Matrix::values.
  void add_rows(const Matrix& bf16, std::span<std::byte> values);
  // The next rows, which were packed apart.
  void add_rows_of(const Bf16Packer& other);
  size_t patch_count() const { return patches_.size(); }
  // What follows the values. The patches must be at most kMaxPatches.
  void append_tables(std::vector<std::byte>& bytes) const;

 private:
  std::vector<PackedRow> rows_;
  std::vector<PackedPatch> patches_;
};

// The bytes for Matrix::over(), however many patches that takes. None if the columns are not whole groups, or the
// patches are more than kMaxPatches.
std::optional<std::vector<std::byte>> pack_bf16(const Matrix& bf16);

// `bf16` gets the original bytes.
void unpack_bf16(const Matrix& packed, std::span<std::byte> bf16);

}  // namespace millrace
