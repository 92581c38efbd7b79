#include "storage/inventory/difference.h"

#include <algorithm>

namespace millrace {
namespace {

constexpr uint64_t kMostSlightBytes = 8;
// Two versions of a tensor may agree in their first and last few values.
constexpr uint64_t kEdgeSlackBytes = 16;

// Where its tensors begin and end. None for a header.
std::vector<uint64_t> tensor_edges(const ShardSegment& segment, const ExpertLayout& expert) {
  if (segment.kind == ShardSegment::Kind::kFiller) return {};
  const uint64_t begin = segment.range.offset;
  std::vector<uint64_t> edges = {begin, begin + segment.range.size_bytes};
  if (segment.kind == ShardSegment::Kind::kExpert) {
    for (const ExpertMatrixLayout& matrix : {expert.gate, expert.down, expert.up}) {
      edges.insert(edges.end(), {begin + matrix.codes_offset, begin + matrix.scales_offset});
    }
  }
  return edges;
}

}  // namespace

bool Difference::is_slight() const { return bytes <= kMostSlightBytes; }

Difference find_difference(uint64_t offset, std::span<const std::byte> copy, std::span<const std::byte> right) {
  Difference difference{.is_blank = true};
  for (size_t index = 0; index < copy.size(); ++index) {
    if (copy[index] == right[index]) continue;
    if (difference.bytes++ == 0) difference.first_offset = offset + index;
    difference.last_offset = offset + index;
    difference.is_blank &= copy[index] == copy[difference.first_offset - offset];
  }
  return difference;
}

Change judge_differences(const std::map<size_t, Difference>& differences, const ExtentGrid& grid,
                         const ExpertLayout& expert) {
  Change change = Change::kNone;
  for (auto first = differences.begin(); first != differences.end();) {
    auto last = first;
    bool is_slight = true;
    bool is_blank = true;
    auto next = first;
    do {
      last = next++;
      is_slight &= last->second.is_slight();
      is_blank &= last->second.is_blank || last->second.is_slight();
    } while (next != differences.end() && next->first == last->first + 1);

    const uint64_t begin = first->second.first_offset;
    const uint64_t end = last->second.last_offset + 1;
    const bool is_whole_tensors =
        std::ranges::any_of(tensor_edges(grid.segment_of(first->first), expert),
                            [&](uint64_t edge) { return edge <= begin && begin < edge + kEdgeSlackBytes; }) &&
        std::ranges::any_of(tensor_edges(grid.segment_of(last->first), expert),
                            [&](uint64_t edge) { return end <= edge && edge < end + kEdgeSlackBytes; });
    // A download that stopped after the header ends on a tensor's edge too.
    const bool ends_file = last->first + 1 == grid.extents_of_shard(grid.range_of(last->first).shard).end;
    if (is_slight || (is_blank && (!is_whole_tensors || ends_file))) {
      change = std::max(change, Change::kAccident);
    } else {
      change = std::max(change, is_whole_tensors && !is_blank ? Change::kOtherWeights : Change::kUnclear);
    }
    first = next;
  }
  return change;
}

size_t find_hole(std::span<const std::byte> bytes) {
  constexpr size_t kSectorBytes = 512;
  return std::search_n(bytes.begin(), bytes.end(), kSectorBytes, std::byte{0}) - bytes.begin();
}

}  // namespace millrace
