// The pages of one drive's data file: handing them out, and closing gaps where a file system has no holes.
#pragma once

#include <map>
#include <vector>

#include "base/disk_access.h"
#include "storage/formats/manifest.h"

namespace millrace {

struct PageRun {
  uint64_t first = 0;
  uint64_t count = 0;

  uint64_t end() const { return first + count; }
};

inline uint64_t pages_of(const ShardRange& extent) { return paged_bytes(extent) / kPageBytes; }

// Hands out the pages of one drive's data file. Pages that the manifest no longer lists are reused only after
// give_back(), since a running model may go by an older manifest.
class DriveSpace {
 public:
  DriveSpace(DiskAccess& disk, File file);

  const File& file() const { return file_; }

  // Whether take() would reuse pages that the file system never got back.
  bool has_unreturned_gap(uint64_t pages) const { return !can_punch_ && gaps_.lower_bound(pages) != gaps_.end(); }
  // From the tightest gap, or else from the end.
  PageNumber take(uint64_t pages);
  // Returns pages that were taken but never listed in a manifest.
  void put_back(PageRun run) { gaps_.emplace(run.count, run.first); }
  // Takes all pages from the end up to this one.
  void extend_to(uint64_t end_page);
  uint64_t end_page() const { return end_page_; }
  bool grows_in_order() const { return grows_in_order_; }
  // Makes the file as long as the pages taken, unless it grows in order.
  void grow();

  void retire(PageRun run) { retired_.push_back(run); }
  // Frees all pages but those `used` and those that the manifest gives this drive. No reader may know an older one.
  void give_back(const Manifest& manifest, size_t drive, std::vector<PageRun> used = {});
  // Gaps that still take space, so that only moving extents into them can free it. In ascending order.
  std::vector<PageRun> unreturned_gaps() const;

 private:
  DiskAccess& disk_;
  File file_;
  uint64_t end_page_;
  bool grows_in_order_;
  std::multimap<uint64_t, uint64_t> gaps_;  // From a count of pages to the first.
  std::vector<PageRun> retired_;
  bool has_given_back_ = false;
  bool can_punch_ = true;
};

// Ways to shorten a drive's data file where the file system has no holes.

struct ExtentPages {
  size_t extent = 0;
  PageRun pages;
};

// Rounds of extents with their new pages. No round writes to a page that is in use when it begins.
using Moves = std::vector<std::vector<ExtentPages>>;

// In file order.
std::vector<ExtentPages> extents_on(const Manifest& manifest, size_t drive);

// Moves the file's last extents into gaps, for as long as they fit. Both lists are in file order.
Moves fill_gaps(const std::vector<ExtentPages>& extents, std::vector<PageRun> gaps, uint64_t round_pages);

// Closes gaps of any size, by moving every extent that follows the first. The first round makes a way for the others:
// it moves `round_pages`, and less than one extent more, past the file's end. No extent may be longer than a round.
Moves close_gaps(const std::vector<ExtentPages>& extents, uint64_t round_pages);

}  // namespace millrace
