#include "install/placement/drive_space.h"

#include <algorithm>
#include <deque>

#include "base/error.h"

namespace millrace {
namespace {

std::vector<PageRun> sorted_and_joined(std::vector<PageRun> runs) {
  std::sort(runs.begin(), runs.end(),
            [](const PageRun& left, const PageRun& right) { return left.first < right.first; });
  std::vector<PageRun> joined;
  for (const PageRun& run : runs) {
    if (joined.empty() || run.first > joined.back().end()) {
      joined.push_back(run);
    } else {
      joined.back().count = std::max(joined.back().end(), run.end()) - joined.back().first;
    }
  }
  return joined;
}

}  // namespace

DriveSpace::DriveSpace(DiskAccess& disk, File file)
    : disk_(disk),
      file_(std::move(file)),
      end_page_(divide_up(file_.size_bytes(), kPageBytes)),
      grows_in_order_(!disk.can_have_holes(file_)) {}

PageNumber DriveSpace::take(uint64_t pages) {
  if (const auto gap = gaps_.lower_bound(pages); gap != gaps_.end()) {
    const auto [count, first] = *gap;
    gaps_.erase(gap);
    if (count > pages) gaps_.emplace(count - pages, first + pages);
    return static_cast<PageNumber>(first);
  }
  extend_to(end_page_ + pages);
  return static_cast<PageNumber>(end_page_ - pages);
}

void DriveSpace::extend_to(uint64_t end_page) {
  if (end_page >= kNoPage) {
    fail("{} would pass the limit of {}; add a drive", quote_path(file_.path()), format_bytes(kNoPage * kPageBytes));
  }
  end_page_ = std::max(end_page_, end_page);
}

std::vector<PageRun> DriveSpace::unreturned_gaps() const {
  if (can_punch_) return {};
  std::vector<PageRun> gaps;
  gaps.reserve(gaps_.size());
  for (const auto& [count, first] : gaps_) gaps.push_back({first, count});
  return sorted_and_joined(std::move(gaps));
}

void DriveSpace::grow() {
  if (!grows_in_order_ && file_.size_bytes() < end_page_ * kPageBytes) disk_.resize(file_, end_page_ * kPageBytes);
}

void DriveSpace::give_back(const Manifest& manifest, size_t drive, std::vector<PageRun> used) {
  if (has_given_back_ && retired_.empty()) return;
  const PlacedDrive& placed = manifest.drives[drive];
  manifest.for_each_stored([&](size_t extent, const ShardRange& range) {
    if (placed.holds(extent)) used.push_back({placed.pages[extent], pages_of(range)});
  });
  gaps_.clear();
  end_page_ = 0;
  for (const PageRun& run : sorted_and_joined(std::move(used))) {
    if (const PageRun gap{end_page_, run.first - end_page_}; gap.count > 0) {
      gaps_.emplace(gap.count, gap.first);
      // An interrupted run may have left bytes in any gap.
      if (!has_given_back_) retired_.push_back(gap);
    }
    end_page_ = run.end();
  }
  if (file_.size_bytes() > end_page_ * kPageBytes) disk_.resize(file_, end_page_ * kPageBytes);
  for (const PageRun& run : sorted_and_joined(std::move(retired_))) {
    if (can_punch_ && run.first < end_page_) {
      can_punch_ = disk_.punch_hole(file_, run.first * kPageBytes, run.count * kPageBytes);
    }
  }
  retired_.clear();
  has_given_back_ = true;
}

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
