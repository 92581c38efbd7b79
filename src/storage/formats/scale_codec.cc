#include "storage/formats/scale_codec.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr std::array<uint32_t, 3> kBitChoices = {1, 2, 4};
constexpr size_t kLongestStep = 255;

// It comes last, so that the bytes before the scales never move.
struct Trailer {
  ScaleRun run;
  uint32_t bits = 0;  // Of each scale's distance from its row's base.

  size_t rows() const { return divide_up(uint64_t{run.first_column} + run.count, run.row_scales); }
  // Scale i is in byte i % field_bytes(), so that neighbours are extracted by the same shift.
  size_t field_bytes() const { return divide_up(run.count, 8 / bits); }
};
static_assert(sizeof(Trailer) == 20);

// Calls visit(row, first, end) with the indices of each row's scales.
template <typename Visit>
void for_each_row(const ScaleRun& run, Visit visit) {
  size_t end = run.row_scales - run.first_column;
  for (size_t row = 0, first = 0; first < run.count; ++row, first = end, end += run.row_scales) {
    visit(row, first, std::min<size_t>(end, run.count));
  }
}

// The lowest base from which `reach` values cover the most scales.
uint8_t best_base(std::span<const uint8_t> row, size_t reach) {
  size_t least = UINT8_MAX;
  size_t most = 0;
  for (const size_t scale : row) {
    least = std::min(least, scale);
    most = std::max(most, scale);
  }
  if (most - least < reach) return static_cast<uint8_t>(least);
  std::array<uint32_t, 256> counts{};
  for (const uint8_t scale : row) ++counts[scale];
  size_t base = least;
  size_t best_covered = 0;
  size_t covered = 0;
  for (size_t top = least; top <= most; ++top) {
    covered += counts[top];
    if (top + 1 < least + reach) continue;
    if (covered > best_covered) base = top + 1 - reach;
    best_covered = std::max(best_covered, covered);
    covered -= counts[top + 1 - reach];
  }
  return static_cast<uint8_t>(base);
}

// The bases, the fields, and then a step and a value for each exception.
Bytes encode(const uint8_t* scales, const Trailer& trailer) {
  const size_t rows = trailer.rows();
  const size_t field_bytes = trailer.field_bytes();
  const size_t reach = size_t{1} << trailer.bits;
  Bytes packed(rows + field_bytes);
  size_t field = 0;
  size_t shift = 0;
  size_t last_exception = 0;
  const auto add_exception = [&](size_t index) {
    // A long way is bridged by exceptions that change nothing.
    do {
      const size_t step = std::min(index - last_exception, kLongestStep);
      last_exception += step;
      packed.push_back(static_cast<uint8_t>(step));
      packed.push_back(scales[last_exception]);
    } while (last_exception < index);
  };
  for_each_row(trailer.run, [&](size_t row, size_t first, size_t end) {
    const uint8_t base = packed[row] = best_base({scales + first, end - first}, reach);
    for (size_t index = first; index < end; ++index) {
      if (const auto distance = static_cast<uint8_t>(scales[index] - base); distance < reach) {
        packed[rows + field] |= static_cast<uint8_t>(distance << shift);
      } else {
        add_exception(index);
      }
      if (++field < field_bytes) continue;
      field = 0;
      shift += trailer.bits;
    }
  });
  return packed;
}

// These vectors are what every x86-64 and ARM64 processor has, and memory is the limit already.
void add_fields(std::span<uint8_t> scales, const uint8_t* fields, uint32_t shift, uint8_t mask) {
  using Words = uint64_t __attribute__((vector_size(16)));
  using Lanes = uint8_t __attribute__((vector_size(16)));
  size_t index = 0;
  for (; index + sizeof(Lanes) <= scales.size(); index += sizeof(Lanes)) {
    Words words;
    Lanes sums;
    std::memcpy(&words, fields + index, sizeof words);
    std::memcpy(&sums, &scales[index], sizeof sums);
    sums += reinterpret_cast<Lanes>(words >> shift) & mask;
    std::memcpy(&scales[index], &sums, sizeof sums);
  }
  for (; index < scales.size(); ++index) scales[index] += fields[index] >> shift & mask;
}

bool decode(const Bytes& packed, const Trailer& trailer, std::span<uint8_t> scales) {
  for_each_row(trailer.run,
               [&](size_t row, size_t first, size_t end) { std::memset(&scales[first], packed[row], end - first); });
  const size_t rows = trailer.rows();
  const size_t field_bytes = trailer.field_bytes();
  const auto mask = static_cast<uint8_t>((1U << trailer.bits) - 1);
  for (uint32_t first = 0, shift = 0; first < scales.size(); first += field_bytes, shift += trailer.bits) {
    add_fields(scales.subspan(first, std::min(field_bytes, scales.size() - first)), &packed[rows], shift, mask);
  }
  const std::span exceptions = std::span(packed).subspan(rows + field_bytes);
  for (size_t at = 0, index = 0; at + 1 < exceptions.size(); at += 2) {
    index += exceptions[at];
    if (index >= scales.size()) return false;
    scales[index] = exceptions[at + 1];
  }
  return true;
}

bool lies_within(const ScaleRun& run, size_t extent_bytes) {
  return uint64_t{run.offset} + run.count <= extent_bytes && run.first_column < run.row_scales;
}

}  // namespace

ScaleRun scales_within(const ExpertLayout& layout, uint64_t offset, uint64_t size_bytes) {
  ScaleRun longest;
  for (const ExpertMatrixLayout& matrix : {layout.gate, layout.down, layout.up}) {
    const uint64_t row_scales = matrix.columns / kColumnsPerScale;
    const uint64_t first = std::max<uint64_t>(offset, matrix.scales_offset);
    const uint64_t end = std::min(offset + size_bytes, matrix.scales_offset + matrix.rows * row_scales);
    if (end <= first + longest.count) continue;
    longest = {static_cast<uint32_t>(first - offset), static_cast<uint32_t>(end - first),
               static_cast<uint32_t>(row_scales), static_cast<uint32_t>((first - matrix.scales_offset) % row_scales)};
  }
  return longest;
}

uint32_t pack_scales(std::span<std::byte> extent, const ScaleRun& run) {
  require(lies_within(run, extent.size()), "the scales lie within their extent");
  if (run.count <= sizeof(Trailer)) return 0;
  uint8_t* const scales = reinterpret_cast<uint8_t*>(extent.data()) + run.offset;
  Trailer best;
  Bytes packed;
  size_t size_to_beat = run.count - sizeof(Trailer);
  for (const uint32_t bits : kBitChoices) {
    const Trailer trailer{run, bits};
    if (trailer.rows() + trailer.field_bytes() >= size_to_beat) break;
    if (Bytes attempt = encode(scales, trailer); attempt.size() < size_to_beat) {
      best = trailer;
      packed = std::move(attempt);
      size_to_beat = packed.size();
    }
  }
  if (packed.empty()) return 0;
  const size_t tail_bytes = extent.size() - run.offset - run.count;
  std::memcpy(scales, packed.data(), packed.size());
  std::memmove(scales + packed.size(), scales + run.count, tail_bytes);
  std::memcpy(scales + packed.size() + tail_bytes, &best, sizeof best);
  return static_cast<uint32_t>(run.offset + packed.size() + tail_bytes + sizeof best);
}

bool expand_scales(std::span<std::byte> extent, uint32_t packed_bytes) {
  Trailer trailer;
  if (packed_bytes < sizeof trailer || packed_bytes > extent.size()) return false;
  std::memcpy(static_cast<void*>(&trailer), &extent[packed_bytes - sizeof trailer], sizeof trailer);
  const ScaleRun& run = trailer.run;
  if (!lies_within(run, extent.size()) || std::count(kBitChoices.begin(), kBitChoices.end(), trailer.bits) == 0) {
    return false;
  }
  const size_t other_bytes = extent.size() - run.count + sizeof trailer;
  if (packed_bytes < other_bytes + trailer.rows() + trailer.field_bytes()) return false;

  uint8_t* const scales = reinterpret_cast<uint8_t*>(extent.data()) + run.offset;
  const Bytes packed(scales, scales + (packed_bytes - other_bytes));
  std::memmove(scales + run.count, scales + packed.size(), extent.size() - run.offset - run.count);
  return decode(packed, trailer, {scales, run.count});
}

}  // namespace millrace
