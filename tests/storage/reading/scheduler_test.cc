#include <algorithm>
#include <future>

#include "rig.h"
#include "storage/reading/range_reader.h"

namespace millrace {
namespace {

using ::testing::IsEmpty;

std::vector<uint32_t> both_drives(uint64_t /*page*/) { return {0, 1}; }

void answer_with(const DriveRead& read, std::byte filler) {
  std::fill(read.destination.begin(), read.destination.end(), filler);
  read.done(static_cast<int64_t>(read.destination.size()));
}

// Waits on another thread, as a pass does, while the test plays the drives.
std::future<Landed> finish_later(SchedulerRig& rig, const std::shared_ptr<Fetch>& fetch) {
  return std::async(std::launch::async, [&rig, fetch] { return rig.scheduler->finish(fetch); });
}

TEST(Scheduler, AssemblesARangeFromItsStripes) {
  SchedulerRig rig({.rates = {1e9, 1e9, 1e9},
                    .homes = [](uint64_t page) { return std::vector{static_cast<uint32_t>(page % 3)}; },
                    .checksums = true});
  const ShardRange range = SchedulerRig::range(5, 9);
  const auto fetch = rig.start(range);
  for (ManualDrive* drive : rig.drives) EXPECT_EQ(drive->serve_all().size(), 3U);
  EXPECT_TRUE(text_of(rig.scheduler->finish(fetch).bytes) == rig.file.bytes_in(range));
  EXPECT_EQ(rig.scheduler->drive_counters()[1].bytes_read, 3 * kPageBytes);
  EXPECT_THAT(rig.notices, IsEmpty());
}

TEST(Scheduler, SharesPiecesByExpectedFinishTime) {
  SchedulerRig rig({.rates = {3e9, 1e9}, .homes = both_drives});
  const auto fetch = rig.start(SchedulerRig::range(0, 40));
  EXPECT_EQ(rig.drives[0]->pending(), 30U);
  EXPECT_EQ(rig.drives[1]->pending(), 10U);
}

TEST(Scheduler, MovesQueuedPiecesToADriveThatRunsDry) {
  // By these guesses the second drive gets most of the work, but the first is the one that delivers.
  SchedulerRig rig({.rates = {1, 3}, .homes = both_drives});
  const auto fetch = rig.start(SchedulerRig::range(0, 200));
  const size_t already_sent = rig.drives[1]->pending();
  size_t served = rig.drives[0]->serve_all().size();
  rig.scheduler->promote({});
  served += rig.drives[0]->serve_all().size();
  EXPECT_EQ(served, 200 - already_sent);
  EXPECT_EQ(rig.drives[1]->serve_all().size(), already_sent);
  EXPECT_TRUE(rig.scheduler->status_of(*fetch).ended);
}

TEST(Scheduler, ServesDemandsBeforeReadAhead) {
  SchedulerRig rig({});
  const auto ahead = rig.start(SchedulerRig::range(0, 200), Priority::kLikely);
  const auto already_sent = static_cast<ptrdiff_t>(rig.drives[0]->pending());
  const auto demand = rig.start(SchedulerRig::range(500, 20));
  const std::vector<uint64_t> offsets = rig.drives[0]->serve_all();
  ASSERT_EQ(offsets.size(), 220U);
  ASSERT_LT(already_sent, 100);
  EXPECT_THAT(std::vector(offsets.begin() + already_sent, offsets.begin() + already_sent + 20),
              ::testing::Each(::testing::Ge(500 * kPageBytes)));
}

TEST(Scheduler, KeepsLittleOfAGuessInFlightAndWithdrawsTheRest) {
  SchedulerRig rig({.rates = {1e6}});
  auto guess = rig.start(SchedulerRig::range(0, 200), Priority::kGuess);
  guess.reset();
  EXPECT_EQ(rig.drives[0]->serve_all().size(), 3U);
}

TEST(Scheduler, ReadsAPackedExtentBeforeTheOthers) {
  SchedulerRig rig({});
  rig.file.packed_page = 7;
  const auto fetch = rig.start(SchedulerRig::range(5, 4));
  EXPECT_THAT(rig.drives[0]->serve_all(),
              ::testing::ElementsAre(7 * kPageBytes, 5 * kPageBytes, 6 * kPageBytes, 8 * kPageBytes));
}

TEST(Scheduler, TakesAnotherHomeForWrongBytesAndSetsTheDriveAside) {
  for (const auto& [filler, cause] : {std::pair{std::byte{0}, "zeros"}, std::pair{std::byte{7}, "fail the checksum"}}) {
    SchedulerRig rig({.rates = {9e9, 1e9}, .homes = both_drives, .checksums = true});
    const ShardRange range = SchedulerRig::range(3, 1);
    const auto fetch = rig.start(range);
    answer_with(rig.drives[0]->take(), filler);
    ManualDrive::serve(rig.drives[1]->take());
    EXPECT_TRUE(text_of(rig.scheduler->finish(fetch).bytes) == rig.file.bytes_in(range));
    EXPECT_THAT(rig.notices, ElementsAre(AllOf(HasSubstr("'/mnt/0'"), HasSubstr(cause), HasSubstr("set aside"))));

    const auto next = rig.start(SchedulerRig::range(10, 8));
    EXPECT_EQ(rig.drives[0]->pending(), 0U);
  }
}

TEST(Scheduler, TriesALoneDriveAgainAndSaysSo) {
  SchedulerRig rig({});
  const ShardRange range = SchedulerRig::range(3, 1);
  const auto fetch = rig.start(range);
  rig.drives[0]->take().done(100);
  rig.drives[0]->serve_all();
  EXPECT_TRUE(text_of(rig.scheduler->finish(fetch).bytes) == rig.file.bytes_in(range));
  EXPECT_THAT(rig.notices, ElementsAre(HasSubstr("took another try")));
}

TEST(Scheduler, NamesTheDriveAndTheWeightWhenNoHomeIsGood) {
  SchedulerRig rig({});
  const auto fetch = rig.start(SchedulerRig::range(3, 1));
  while (rig.drives[0]->pending() > 0) rig.drives[0]->take().done(-EIO);
  EXPECT_THAT(error_of([&] { rig.scheduler->finish(fetch); }),
              AllOf(HasSubstr("expert 7 of layer 3"), HasSubstr("'/mnt/0'"), HasSubstr(describe_errno(EIO))));
}

TEST(Scheduler, RetriesAStragglerElsewhereAndKeepsItsLateBytesOut) {
  SchedulerRig rig({.rates = {1e9, 1e9},
                    .homes =
                        [](uint64_t page) {
                          return page == 4 ? std::vector<uint32_t>{0, 1} : std::vector<uint32_t>{1};
                        },
                    .straggler_seconds = 0});
  const ShardRange range = SchedulerRig::range(3, 3);
  const auto fetch = rig.start(range);
  const DriveRead straggler = rig.drives[0]->take();
  rig.drives[1]->serve_all();
  std::future<Landed> landing = finish_later(rig, fetch);
  ManualDrive::serve(rig.drives[1]->take());
  const Landed landed = landing.get();

  answer_with(straggler, std::byte{0xee});
  EXPECT_TRUE(text_of(landed.bytes) == rig.file.bytes_in(range));
  EXPECT_EQ(rig.scheduler->drive_counters()[0].stragglers, 1U);
}

TEST(Scheduler, GivesUpOnAHungDriveAndTakesItBackWhenItAnswers) {
  SchedulerRig rig({.straggler_seconds = 0, .hung_seconds = 0.01});
  const auto fetch = rig.start(SchedulerRig::range(3, 1));
  const auto named = AllOf(HasSubstr("expert 7 of layer 3"), HasSubstr("'/mnt/0'"), HasSubstr("answer"));
  EXPECT_THAT(error_of([&] { rig.scheduler->finish(fetch); }), named);
  EXPECT_THAT(error_of([&] { rig.scheduler->finish(rig.start(SchedulerRig::range(9, 1))); }), named);

  rig.drives[0]->serve_all();
  const auto later = rig.start(SchedulerRig::range(9, 1));
  rig.drives[0]->serve_all();
  EXPECT_EQ(error_of([&] { rig.scheduler->finish(later); }), "no error");
}

TEST(Scheduler, StopsWaitingWhenCancelled) {
  SchedulerRig rig({});
  const auto fetch = rig.start(SchedulerRig::range(3, 1));
  rig.cancellation.request();
  EXPECT_THROW(rig.scheduler->finish(fetch), Cancelled);
}

TEST(RangeReader, DeliversLongAndShortRangesInOrder) {
  const PagedFile file(
      10 * kMiB, {0}, [](uint64_t) { return std::vector<uint32_t>{0}; }, true);
  ReadScheduler scheduler(file, make_drives(file), Cancellation::never());
  const std::vector<NamedRange> ranges = {{{0, 4095, 2}, "short"}, {{0, 77, 10 * kMiB - 77}, "long"}};
  std::vector<std::string> received(2);
  RangeReader(scheduler).read(ranges, [&](size_t index, uint64_t offset, std::span<const std::byte> bytes) {
    EXPECT_EQ(offset, received[index].size());
    received[index] += text_of(bytes);
  });
  for (size_t index = 0; index < 2; ++index) EXPECT_TRUE(received[index] == file.bytes_in(ranges[index].range));
}

}  // namespace
}  // namespace millrace
