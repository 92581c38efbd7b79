#include "install/placement/compaction.h"

#include <algorithm>
#include <deque>
#include <map>

#include "base/error.h"

namespace millrace {

std::vector<ExtentPages> extents_on(const Manifest& manifest, size_t drive) {
  const PlacedDrive& placed = manifest.drives[drive];
  std::vector<ExtentPages> extents;
  manifest.for_each_stored([&](size_t extent, const ShardRange& stored) {
    if (placed.holds(extent)) extents.push_back({extent, {placed.pages[extent], pages_of(stored)}});
  });
  std::sort(extents.begin(), extents.end(),
            [](const ExtentPages& left, const ExtentPages& right) { return left.pages.first < right.pages.first; });
  return extents;
}

Moves fill_gaps(const std::vector<ExtentPages>& extents, std::vector<PageRun> gaps, uint64_t round_pages) {
  Moves moves;
  uint64_t pages_in_round = round_pages;
  std::map<uint64_t, size_t> first_fits;  // For each count of pages, the first gap that may hold it.
  for (size_t index = extents.size(); index-- > 0;) {
    const ExtentPages& last = extents[index];
    const uint64_t count = last.pages.count;
    size_t& gap = first_fits[count];
    while (gap < gaps.size() && gaps[gap].count < count) ++gap;
    if (gap == gaps.size() || gaps[gap].first > last.pages.first) break;
    if (pages_in_round >= round_pages) {
      moves.emplace_back();
      pages_in_round = 0;
    }
    moves.back().push_back({last.extent, {gaps[gap].first, count}});
    pages_in_round += count;
    gaps[gap] = {gaps[gap].first + count, gaps[gap].count - count};
  }
  return moves;
}

Moves close_gaps(const std::vector<ExtentPages>& extents, uint64_t round_pages) {
  std::deque<ExtentPages> waiting(extents.begin(), extents.end());
  uint64_t next_page = 0;
  for (; !waiting.empty() && waiting.front().pages.first == next_page; waiting.pop_front()) {
    next_page = waiting.front().pages.end();
  }
  if (waiting.empty()) return {};

  // Moves waiting extents to `page` and onward, up to `limit`.
  const auto take_round = [&](uint64_t& page, uint64_t limit) {
    std::vector<ExtentPages> round;
    for (const uint64_t start = page; !waiting.empty() && page - start < round_pages; waiting.pop_front()) {
      const PageRun pages{page, waiting.front().pages.count};
      if (pages.end() > limit) break;
      round.push_back({waiting.front().extent, pages});
      page = pages.end();
    }
    require(!round.empty(), "a round has room for an extent");
    return round;
  };
  uint64_t end_page = extents.back().pages.end();
  Moves moves = {take_round(end_page, kNoPage)};
  waiting.insert(waiting.end(), moves[0].begin(), moves[0].end());
  while (!waiting.empty()) moves.push_back(take_round(next_page, waiting.front().pages.first));
  return moves;
}

}  // namespace millrace
