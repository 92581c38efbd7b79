#include "base/file.h"
#include "base/host_memory.h"
#include "base/system.h"
#include "base/units.h"
#include "fake_macos.h"
#include "support/files.h"

namespace millrace {
namespace {

using fake_macos::cached_bytes;
using fake_macos::kPagesPerGib;
using fake_macos::machine;
using fake_macos::plant_in_cache;

class Macos : public testing::Test {
 protected:
  void TearDown() override { machine() = {}; }

  static std::string text_at(const File& file, uint64_t offset) {
    std::string text(5, '\0');
    file.read_unaligned(offset, std::as_writable_bytes(std::span(text)));
    return text;
  }

  // The drive says "drive" there, and the cache "cache".
  void make_cache_differ_at(uint64_t offset) const {
    File::create(path_).write_at(offset, bytes_of("drive"));
    plant_in_cache(path_, offset, "cache");
    ASSERT_EQ(text_at(File::open(path_), offset), "cache");
  }

  TemporaryFolder folder_;
  std::filesystem::path path_ = folder_ / "file";
};

TEST_F(Macos, NoWriteStaysInTheCache) {
  File::create(path_).write_at(0, bytes_of("created"));
  File::open_for_writing(path_).write_at(7, bytes_of(" and opened"));
  EXPECT_EQ(cached_bytes(path_), 0U);
  EXPECT_EQ(read_bytes(path_), "created and opened");
}

TEST_F(Macos, AnUncachedReadComesFromTheDriveWhateverWasCached) {
  for (const auto open : {&File::open_uncached, &File::open_for_update}) {
    for (const uint64_t offset : {uint64_t{0}, 17 * kGiB + 3}) {
      make_cache_differ_at(offset);
      EXPECT_EQ(text_at(open(path_), offset), "drive") << offset;
    }
  }
}

TEST_F(Macos, DropsARangeAtAnyOffsetThroughAnyDescriptor) {
  constexpr uint64_t kOffset = 3 * fake_macos::kPageBytes + kPageBytes + 1;
  for (const auto open : {&File::open, &File::open_for_writing}) {
    make_cache_differ_at(kOffset);
    open(path_).drop_cached(0, kPageBytes);
    EXPECT_EQ(text_at(File::open(path_), kOffset), "cache");
    open(path_).drop_cached(kOffset, 5);
    EXPECT_EQ(text_at(File::open(path_), kOffset), "drive");
  }
}

TEST_F(Macos, AvailableMemoryIsAllThatProgramsDoNotHold) {
  machine().settings["hw.memsize"] = 64 * kGiB;
  // After a download, files' pages fill the rest of both queues.
  machine().pages = {.free_count = kPagesPerGib,
                     .inactive_count = 29 * kPagesPerGib,
                     .wire_count = 3 * kPagesPerGib,
                     .purgeable_count = kPagesPerGib,
                     .compressor_page_count = 2 * kPagesPerGib,
                     .internal_page_count = 6 * kPagesPerGib};
  EXPECT_EQ(available_memory_bytes(), 54 * kGiB);
  machine().settings["hw.memsize_usable"] = 63 * kGiB;
  EXPECT_EQ(available_memory_bytes(), 53 * kGiB);
  // Now the inactive queue is other programs' memory.
  machine().pages.internal_page_count = 57 * kPagesPerGib;
  EXPECT_EQ(available_memory_bytes(), 2 * kGiB);
  machine().pages.internal_page_count = 60 * kPagesPerGib;
  EXPECT_EQ(available_memory_bytes(), 0U);
}

TEST_F(Macos, OnlyPerformanceCoresCompute) {
  machine().settings["hw.physicalcpu"] = 12;
  EXPECT_EQ(usable_cores(), 12U);
  machine().settings.insert(
      {{"hw.nperflevels", 2}, {"hw.perflevel0.physicalcpu", 8}, {"hw.perflevel1.physicalcpu", 4}});
  EXPECT_EQ(usable_cores(), 8U);
  machine().texts = {{"hw.perflevel0.name", "Performance"}, {"hw.perflevel1.name", "Efficiency"}};
  EXPECT_EQ(usable_cores(), 8U);
  machine().texts = {{"hw.perflevel0.name", "Super"}, {"hw.perflevel1.name", "Performance"}};
  EXPECT_EQ(usable_cores(), 12U);
}

}  // namespace
}  // namespace millrace
