#include "backend/packed_bf16.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"

namespace millrace {
namespace {

constexpr uint32_t kWindow = 8;

// The window that leaves the fewest patches.
uint32_t choose_base(const uint8_t* bf16, size_t columns) {
  std::array<uint32_t, 128> counts{};
  for (size_t column = 0; column < columns; ++column) ++counts[bf16[2 * column + 1] & 127];
  uint32_t best_base = 0;
  uint32_t most_covered = 0;
  uint32_t covered = 0;
  for (uint32_t top = 0; top < counts.size(); ++top) {
    covered += counts[top] - (top >= kWindow ? counts[top - kWindow] : 0);
    if (top + 1 < kWindow || covered <= most_covered) continue;
    most_covered = covered;
    best_base = top + 1 - kWindow;
  }
  return best_base;
}

void pack_row(const uint8_t* bf16, size_t columns, uint32_t base, uint8_t* packed, std::vector<PackedPatch>& patches) {
  for (size_t column = 0; column < columns; ++column) {
    uint8_t* group = packed + column / kPackedGroupColumns * kPackedGroupBytes;
    const size_t place = packed_place_of(column);
    const uint32_t high_byte = bf16[2 * column + 1];
    const uint32_t step = (high_byte & 127) - base;
    group[place] = bf16[2 * column];
    if (step < kWindow) {
      group[kPackedGroupColumns + place % 16] |= (high_byte >> 7 << 3 | step) << (place / 16 * 4);
    } else {
      patches.push_back({static_cast<uint32_t>(column) << 8 | high_byte});
    }
  }
}

template <typename Word>
void append(std::vector<std::byte>& bytes, const std::vector<Word>& words) {
  const auto added = std::as_bytes(std::span(words));
  bytes.insert(bytes.end(), added.begin(), added.end());
}

}  // namespace

std::optional<std::vector<std::byte>> pack_bf16(const Matrix& bf16) {
  require(bf16.format == WeightFormat::kBf16, "only BF16 is packed");
  if (bf16.columns % kPackedGroupColumns != 0) return std::nullopt;
  const Matrix shape{WeightFormat::kPackedBf16, bf16.rows, bf16.columns};
  std::vector<std::byte> bytes(shape.scales_offset());
  std::vector<PackedRow> rows;
  std::vector<PackedPatch> patches;
  for (size_t row = 0; row < bf16.rows; ++row) {
    const auto* source = reinterpret_cast<const uint8_t*>(bf16.row_range(row, 1).values);
    const uint32_t base = choose_base(source, bf16.columns);
    rows.push_back({static_cast<uint32_t>(patches.size()) << 7 | base});
    pack_row(source, bf16.columns, base, reinterpret_cast<uint8_t*>(&bytes[row * shape.row_bytes()]), patches);
    if (patches.size() > PackedRow::kMaxPatches) return std::nullopt;
  }
  rows.push_back({static_cast<uint32_t>(patches.size()) << 7});
  append(bytes, rows);
  append(bytes, patches);
  return bytes;
}

void unpack_bf16(const Matrix& packed, std::span<std::byte> bf16) {
  require(bf16.size() == 2 * packed.rows * packed.columns, "a matrix unpacks to two bytes a weight");
  const auto* rows = reinterpret_cast<const PackedRow*>(packed.scales);
  const auto* patches = reinterpret_cast<const PackedPatch*>(packed.patches);
  for (size_t row = 0; row < packed.rows; ++row) {
    const auto* source = reinterpret_cast<const uint8_t*>(packed.row_range(row, 1).values);
    auto* result = reinterpret_cast<uint8_t*>(&bf16[2 * row * packed.columns]);
    for (size_t column = 0; column < packed.columns; ++column) {
      const uint8_t* group = source + column / kPackedGroupColumns * kPackedGroupBytes;
      const size_t place = packed_place_of(column);
      const uint32_t code = group[kPackedGroupColumns + place % 16] >> (place / 16 * 4) & 15;
      result[2 * column] = group[place];
      result[2 * column + 1] = static_cast<uint8_t>(code >> 3 << 7 | (rows[row].base() + (code & 7)));
    }
    for (uint32_t index = rows[row].first_patch(); index < rows[row + 1].first_patch(); ++index)
      result[2 * size_t{patches[index].column()} + 1] = static_cast<uint8_t>(patches[index].high_byte());
  }
}

}  // namespace millrace
