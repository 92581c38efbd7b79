#include "install/placement/drive_space.h"

#include <algorithm>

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

}  // namespace millrace
