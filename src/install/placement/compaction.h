#pragma once

#include <vector>

#include "install/placement/drive_space.h"

// Ways to shorten a drive's data file where the file system has no holes.
namespace millrace {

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
