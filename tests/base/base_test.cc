#include <atomic>
#include <latch>

#include "base/file.h"
#include "base/host_memory.h"
#include "base/stopwatch.h"
#include "base/threads.h"
#include "base/units.h"
#include "support/files.h"

namespace millrace {
namespace {

using namespace std::string_view_literals;

TEST(Quote, KeepsAMessageOnOneLine) {
  EXPECT_EQ(quote("a\nb\x1b[2J"), "'a\\x0ab\\x1b[2J'");
  EXPECT_EQ(quote("\xc2\x9bJ \xc2\xa3 \xc3\x9b \xc2"), "'\\xc2\\x9bJ \xc2\xa3 \xc3\x9b \xc2'");
  EXPECT_LT(quote(std::string(100000, 'x')).size(), 500U);
}

TEST(Units, FormatsSizesAndDurations) {
  EXPECT_EQ(format_bytes(17547264), "17.5 MB");
  EXPECT_EQ(format_bytes(999999), "1.00 MB");
  EXPECT_EQ(format_bytes(1560860324864), "1.56 TB");
  EXPECT_EQ(format_duration(200), "3 min 20 s");
  EXPECT_EQ(format_duration(7500), "2 h 5 min");
}

TEST(Units, ParsesSizesAsPeopleTypeThem) {
  for (const char* text : {"8G", "8GB", "8g", "8 gb", "8000M", "8000000000"})
    EXPECT_EQ(parse_bytes(text), 8'000'000'000U) << text;
  EXPECT_EQ(parse_bytes("7.5GiB"), 15 * kGiB / 2);
  EXPECT_EQ(parse_bytes("0"), 0U);
  for (const char* text : {"", "G", "-1G", "1.2.3G", "8X", "8GG", "7,5G", "1e9", "9999999999T"}) {
    EXPECT_THAT(error_of([&] { parse_bytes(text); }), HasSubstr("is not a size")) << text;
  }
}

TEST(Units, RefusesASmallNumberWithoutAUnit) {
  for (const char* text : {"1", "300", "300 ", "7.5", "0.5", "65536"})
    EXPECT_THAT(error_of([&] { parse_bytes(text); }), HasSubstr("has no unit")) << text;
  EXPECT_EQ(parse_bytes("300B"), 300U);
  EXPECT_EQ(parse_bytes("100000"), 100'000U);
}

TEST(TextFile, ReadsEveryByteOrderMark) {
  const TemporaryFolder folder;
  for (const auto saved : {"\xef\xbb\xbfh\xc3\xa9\xf0\x9f\x98\x80"sv, "\xff\xfeh\0\xe9\0\x3d\xd8\0\xde"sv,
                           "\xfe\xff\0h\0\xe9\xd8\x3d\xde\0"sv}) {
    write_bytes(folder / "text", saved);
    EXPECT_EQ(read_text_file(folder / "text", 100), "hé😀");
  }
  write_bytes(folder / "text", "\xff\xfe\x3d\xd8h\0"sv);
  EXPECT_THAT(error_of([&] { read_text_file(folder / "text", 100); }), HasSubstr("not valid UTF-16"));
}

TEST(TextFile, StopsAtItsLimit) {
  EXPECT_THAT(error_of([] { read_text_file("/dev/zero", 1000); }), HasSubstr("larger than the limit of 1.00 kB"));
}

TEST(File, NamesTheCauseOfAFailure) {
  const TemporaryFolder folder;
  EXPECT_THAT(error_of([&] { File::open(folder / "absent"); }), AllOf(HasSubstr("absent"), HasSubstr("No such file")));
  EXPECT_THAT(error_of([&] { File::open(folder.path()); }), HasSubstr("not a regular file"));
  write_bytes(folder / "short", "abc");
  std::array<std::byte, 4> bytes{};
  EXPECT_THAT(error_of([&] { File::open(folder / "short").read_at(0, bytes); }), HasSubstr("ends early, at byte 3"));
  if (std::filesystem::exists("/dev/full")) {
    EXPECT_THAT(error_of([&] { File::create("/dev/full").append(bytes); }), HasSubstr("free some space"));
  }
}

TEST(Shortage, HasACauseAndARemedy) {
  EXPECT_THAT(error_of([] { HostMemory(uint64_t{1} << 60); }),
              AllOf(HasSubstr("out of memory"), HasSubstr("; close other programs")));
  EXPECT_EQ(describe_shortage(std::bad_alloc()), "out of memory; close other programs");
  EXPECT_THAT(describe_shortage(std::system_error(EAGAIN, std::generic_category())),
              testing::Optional(HasSubstr("cannot start a thread")));
  EXPECT_EQ(describe_shortage(std::system_error(ENOENT, std::generic_category())), std::nullopt);
  EXPECT_EQ(describe_shortage(Cancelled()), std::nullopt);
}

TEST(ThreadPool, RunsEachTaskOnceInEveryRound) {
  ThreadPool pool(4);
  for (size_t count = 0; count < 300; ++count) {
    std::vector<int> runs(count);
    pool.for_each(count, [&](size_t index, size_t worker) { runs[index] += worker < 4 ? 1 : 100; });
    ASSERT_EQ(runs, std::vector<int>(count, 1));
  }
}

TEST(ThreadPool, WakesThoseThatHaveFallenAsleep) {
  ThreadPool pool(3);
  for (size_t round = 0; round < 20; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    // No thread can do two tasks, and the caller has to sleep until the others end.
    std::atomic<size_t> begun = 0;
    std::vector<size_t> seen(3);
    pool.for_each(3, [&](size_t, size_t worker) {
      ++begun;
      for (const Stopwatch time; begun < 3 && time.seconds() < 30;) std::this_thread::yield();
      if (worker > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      seen[worker] = begun;
    });
    ASSERT_EQ(seen, std::vector<size_t>(3, 3));
  }
}

// Each task posts a job, and holds its thread until the job has run or for `patience`. Returns how many ran by then.
size_t jobs_run_beside_tasks(size_t pool_threads, size_t queue_threads, std::chrono::milliseconds patience) {
  WorkQueue queue(queue_threads, WorkQueue::Kind::kBriefJobs);
  ThreadPool pool(pool_threads);
  pool.help_with(queue.jobs());
  std::latch all_busy(static_cast<ptrdiff_t>(pool_threads));
  std::latch all_done(static_cast<ptrdiff_t>(pool_threads));
  std::atomic<size_t> jobs_run = 0;
  pool.for_each(pool_threads, [&](size_t, size_t) {
    all_busy.arrive_and_wait();
    const auto ran = std::make_shared<std::promise<void>>();
    const std::future<void> end = ran->get_future();
    queue.post([ran] { ran->set_value(); });
    jobs_run += end.wait_for(patience) == std::future_status::ready ? 1 : 0;
    all_done.arrive_and_wait();
  });
  return jobs_run;
}

TEST(WorkQueue, LeavesItsJobsToAPoolOnlyIfThatHasEnoughThreadsAwake) {
  EXPECT_EQ(jobs_run_beside_tasks(2, 3, std::chrono::seconds(10)), 2U);
  EXPECT_EQ(jobs_run_beside_tasks(4, 3, std::chrono::milliseconds(100)), 0U);
}

TEST(ThreadPool, PassesOnAFailureAndStaysUsable) {
  ThreadPool pool(3);
  EXPECT_EQ(error_of([&] { pool.for_each(50, [](size_t, size_t) { fail("broken"); }); }), "broken");
  std::atomic<int> runs = 0;
  pool.for_each(50, [&](size_t, size_t) { ++runs; });
  EXPECT_EQ(runs, 50);
}

TEST(ThreadPool, StopsBetweenTasksWhenCancelled) {
  Cancellation cancellation;
  ThreadPool pool(2, cancellation);
  std::atomic<int> runs = 0;
  const auto cancel = [&](size_t, size_t) {
    ++runs;
    cancellation.request();
  };
  EXPECT_THROW(pool.for_each(1000, cancel), Cancelled);
  EXPECT_LE(runs, 2);
}

}  // namespace
}  // namespace millrace
