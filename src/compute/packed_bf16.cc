#include "compute/packed_bf16.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace millrace {
namespace {

constexpr uint8_t kWindow = 8;
constexpr size_t kRun = 8;  // Columns that keep their order.

// One group's bytes, by place. Loops over these arrays have a fixed length, so that compilers vectorize them.
using Places = std::array<uint8_t, kPackedGroupColumns>;

struct Group {
  Places low;
  Places high;
};

void split_row(const std::byte* bf16, std::span<Group> groups) {
  for (Group& group : groups) {
    std::array<uint16_t, kPackedGroupColumns> weights;
#pragma GCC unroll 4
    for (size_t column = 0; column < kPackedGroupColumns; column += kRun, bf16 += 2 * kRun)
      std::memcpy(&weights[packed_place_of(column)], bf16, 2 * kRun);
    for (size_t place = 0; place < kPackedGroupColumns; ++place) {
      group.low[place] = static_cast<uint8_t>(weights[place]);
      group.high[place] = static_cast<uint8_t>(weights[place] >> 8);
    }
  }
}

template <typename Test>
size_t count_magnitudes(std::span<const Group> row, Test test) {
  size_t total = 0;
  for (const Group& group : row) {
    uint8_t count = 0;
    for (const uint8_t high : group.high) count += test(static_cast<uint8_t>(high & 127)) ? 1 : 0;
    total += count;
  }
  return total;
}

// A window that leaves the fewest patches. It starts at the largest magnitude, and sinks only while that can pay.
uint8_t choose_base(std::span<const Group> row) {
  Places largest{};
  for (const Group& group : row) {
    for (size_t place = 0; place < largest.size(); ++place)
      largest[place] = std::max<uint8_t>(largest[place], group.high[place] & 127);
  }
  uint8_t base = std::max<uint8_t>(*std::max_element(largest.begin(), largest.end()), kWindow - 1) - (kWindow - 1);
  uint8_t best_base = base;
  size_t fewest = std::numeric_limits<size_t>::max();
  for (size_t above = 0; above < fewest; --base) {
    const size_t below = count_magnitudes(row, [base](uint8_t magnitude) { return magnitude < base; });
    if (above + below < fewest) {
      fewest = above + below;
      best_base = base;
    }
    if (below == 0) break;
    const uint8_t top = base + kWindow - 1;
    above += count_magnitudes(row, [top](uint8_t magnitude) { return magnitude == top; });
  }
  return best_base;
}

// Returns whether some weight needs a patch.
bool pack_group(const Group& group, uint8_t base, std::byte* packed) {
  Places codes;
  uint8_t all_steps = 0;
  for (size_t place = 0; place < codes.size(); ++place) {
    const uint8_t step = (group.high[place] & 127) - base;
    const uint8_t code = (group.high[place] >> 4 & 8) | step;
    codes[place] = step < kWindow ? code : 0;
    all_steps |= step;
  }
  std::array<uint8_t, kPackedGroupColumns / 2> nibbles;
  for (size_t place = 0; place < nibbles.size(); ++place) nibbles[place] = codes[place] | codes[place + 16] << 4;
  std::memcpy(packed, group.low.data(), group.low.size());
  std::memcpy(packed + group.low.size(), nibbles.data(), nibbles.size());
  return all_steps >= kWindow;
}

void unpack_group(const uint8_t* packed, uint8_t base, uint8_t* bf16) {
  Places codes;
  for (size_t place = 0; place < kPackedGroupColumns / 2; ++place) {
    codes[place] = packed[kPackedGroupColumns + place] & 15;
    codes[place + 16] = packed[kPackedGroupColumns + place] >> 4;
  }
  std::array<uint16_t, kPackedGroupColumns> weights;
  for (size_t place = 0; place < kPackedGroupColumns; ++place) {
    const uint8_t high = (codes[place] & 8) << 4 | (base + (codes[place] & 7));
    weights[place] = static_cast<uint16_t>(high << 8 | packed[place]);
  }
#pragma GCC unroll 4
  for (size_t column = 0; column < kPackedGroupColumns; column += kRun)
    std::memcpy(bf16 + 2 * column, &weights[packed_place_of(column)], 2 * kRun);
}

void list_patches(const Group& group, uint8_t base, size_t first_column, std::vector<PackedPatch>& patches) {
  for (size_t column = 0; column < kPackedGroupColumns; ++column) {
    const uint8_t high = group.high[packed_place_of(column)];
    if (static_cast<uint8_t>((high & 127) - base) >= kWindow)
      patches.push_back({static_cast<uint32_t>(first_column + column) << 8 | high});
  }
}

template <typename Word>
void append(std::vector<std::byte>& bytes, const std::vector<Word>& words) {
  const auto added = std::as_bytes(std::span(words));
  bytes.insert(bytes.end(), added.begin(), added.end());
}

}  // namespace

void Bf16Packer::add_rows(const Matrix& bf16, std::span<std::byte> values) {
  require(bf16.format == WeightFormat::kBf16 && bf16.columns % kPackedGroupColumns == 0,
          "only BF16 in groups is packed");
  std::vector<Group> groups(bf16.columns / kPackedGroupColumns);
  require(values.size() == bf16.rows * groups.size() * kPackedGroupBytes, "packed rows fill their place");
  std::byte* packed = values.data();
  for (size_t row = 0; row < bf16.rows; ++row) {
    split_row(bf16.row_range(row, 1).values, groups);
    const uint8_t base = choose_base(groups);
    rows_.push_back({static_cast<uint32_t>(patches_.size()) << 7 | base});
    for (size_t group = 0; group < groups.size(); ++group, packed += kPackedGroupBytes) {
      if (pack_group(groups[group], base, packed))
        list_patches(groups[group], base, group * kPackedGroupColumns, patches_);
    }
  }
}

void Bf16Packer::add_rows_of(const Bf16Packer& other) {
  for (const PackedRow row : other.rows_) rows_.push_back({row.word + (static_cast<uint32_t>(patches_.size()) << 7)});
  patches_.insert(patches_.end(), other.patches_.begin(), other.patches_.end());
}

void Bf16Packer::append_tables(std::vector<std::byte>& bytes) const {
  require(patches_.size() <= PackedRow::kMaxPatches, "the rows can number the patches");
  append(bytes, rows_);
  append<PackedRow>(bytes, {{static_cast<uint32_t>(patches_.size()) << 7}});
  append(bytes, patches_);
}

std::optional<std::vector<std::byte>> pack_bf16(const Matrix& bf16) {
  if (bf16.columns % kPackedGroupColumns != 0) return std::nullopt;
  std::vector<std::byte> bytes(Matrix{WeightFormat::kPackedBf16, bf16.rows, bf16.columns}.scales_offset());
  Bf16Packer packer;
  packer.add_rows(bf16, bytes);
  if (packer.patch_count() > PackedRow::kMaxPatches) return std::nullopt;
  packer.append_tables(bytes);
  return bytes;
}

void unpack_bf16(const Matrix& packed, std::span<std::byte> bf16) {
  require(bf16.size() == 2 * packed.rows * packed.columns, "a matrix unpacks to two bytes a weight");
  const auto* rows = reinterpret_cast<const PackedRow*>(packed.scales);
  const auto* patches = reinterpret_cast<const PackedPatch*>(packed.patches);
  for (size_t row = 0; row < packed.rows; ++row) {
    const auto* source = reinterpret_cast<const uint8_t*>(packed.row_range(row, 1).values);
    auto* result = reinterpret_cast<uint8_t*>(&bf16[2 * row * packed.columns]);
    for (size_t group = 0; group < packed.columns / kPackedGroupColumns; ++group) {
      unpack_group(source + group * kPackedGroupBytes, static_cast<uint8_t>(rows[row].base()),
                   result + 2 * group * kPackedGroupColumns);
    }
    for (uint32_t index = rows[row].first_patch(); index < rows[row + 1].first_patch(); ++index)
      result[2 * size_t{patches[index].column()} + 1] = static_cast<uint8_t>(patches[index].high_byte());
  }
}

}  // namespace millrace
