#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/stopwatch.h"
#include "base/threads.h"
#include "base/units.h"

namespace millrace {
namespace {

size_t count_own_threads() { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); }

// A server tries again and again, and would gather them.
TEST(WorkQueue, LeavesNoThreadBehindIfTheSystemRefusesOne) {
  const size_t threads_before = count_own_threads();
  uint64_t mapped_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages;
  rlimit usual{};
  ::getrlimit(RLIMIT_AS, &usual);
  const rlimit tight{mapped_pages * ::getpagesize() + 40 * kMiB, usual.rlim_max};
  ::setrlimit(RLIMIT_AS, &tight);
  EXPECT_THROW(WorkQueue(1000), std::system_error);
  ::setrlimit(RLIMIT_AS, &usual);

  for (const Stopwatch time; count_own_threads() > threads_before && time.seconds() < 30;) std::this_thread::yield();
  EXPECT_LE(count_own_threads(), threads_before);
}

}  // namespace
}  // namespace millrace
