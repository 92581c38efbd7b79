#include <future>

#include "base/checksum.h"
#include "measure/emulation/emulated_drive.h"
#include "rig.h"
#include "storage/drives/drive.h"

namespace millrace {
namespace {

int64_t read_through(Drive& drive, const std::shared_ptr<const File>& file, uint64_t offset,
                     std::span<std::byte> destination) {
  const auto result = std::make_shared<std::promise<int64_t>>();
  drive.submit({file, offset, destination, [result](int64_t count) { result->set_value(count); }});
  return result->get_future().get();
}

class EveryDrive : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    drive_ = GetParam() == "uring" ? make_uring_drive() : make_pread_drive();
    if (!drive_) GTEST_SKIP() << "io_uring is not available";
    if (GetParam() == "emulated") drive_ = std::make_unique<EmulatedDrive>(std::move(drive_), DriveEmulation{});
    write_bytes(folder_ / "data", content_);
    file_ = std::make_shared<File>(GetParam() == "cached" ? File::open(folder_ / "data")
                                                          : File::open_uncached(folder_ / "data"));
  }

  TemporaryFolder folder_;
  std::string content_ = random_bytes(200 * kPageBytes + 123);
  HostMemory memory_{201 * kPageBytes};
  std::shared_ptr<const File> file_;
  std::unique_ptr<Drive> drive_;
};

TEST_P(EveryDrive, FillsManyReadsAndStopsAtTheFilesEnd) {
  std::vector<std::future<int64_t>> results;
  for (size_t offset = 0; offset < content_.size(); offset += kPageBytes) {
    const auto result = std::make_shared<std::promise<int64_t>>();
    results.push_back(result->get_future());
    drive_->submit({file_, offset, memory_.bytes().subspan(offset, kPageBytes),
                    [result](int64_t count) { result->set_value(count); }});
  }
  for (size_t page = 0; page < results.size(); ++page) EXPECT_EQ(results[page].get(), page < 200 ? 4096 : 123);
  EXPECT_TRUE(text_of(memory_.bytes().first(content_.size())) == content_);
}

TEST_P(EveryDrive, ReportsAnError) {
  const auto write_only = std::make_shared<File>(File::create(folder_ / "other"));
  EXPECT_EQ(read_through(*drive_, write_only, 0, memory_.bytes().first(kPageBytes)), -EBADF);
}

INSTANTIATE_TEST_SUITE_P(, EveryDrive, ::testing::Values("uring", "pread", "cached", "emulated"),
                         [](const auto& kind) { return kind.param; });

// A lower bound holds however slow the machine is.
TEST(EmulatedDrive, IsNeverFasterThanItsRateAndLatency) {
  const TemporaryFolder folder;
  write_bytes(folder / "data", random_bytes(10 * kPageBytes));
  const auto file = std::make_shared<File>(File::open(folder / "data"));
  const HostMemory memory(10 * kPageBytes);
  EmulatedDrive drive(make_pread_drive(), {});
  drive.set_speed(1e6, 0.02);
  const Stopwatch time;
  EXPECT_EQ(read_through(drive, file, 0, memory.bytes()), 40960);
  EXPECT_GE(time.seconds(), 0.06);
}

TEST(DriveMeter, FollowsADriveThatThrottlesAndIgnoresIdleTime) {
  DriveMeter meter(7e9);
  double now = 100;
  for (const double rate : {4e9, 1e9}) {
    for (int read = 0; read < 150; ++read) {
      const double start = now += 5;
      meter.begin_read(kMaxExtentBytes, start);
      meter.end_read(kMaxExtentBytes, start, now += kMaxExtentBytes / rate);
    }
    EXPECT_NEAR(meter.bytes_per_second() / rate, 1, 0.02);
  }
}

TEST(DriveMeter, TakesNoWaitInItsQueueForLatency) {
  constexpr double kReadSeconds = 0x1p-13;
  DriveMeter meter(7e9);
  double now = 100;
  for (int read = 0; read < 8; ++read) meter.begin_read(kMaxExtentBytes, now);
  for (int read = 0; read < 5000; ++read) {
    now += kReadSeconds;
    meter.end_read(kMaxExtentBytes, std::max(100.0, now - 8 * kReadSeconds), now);
    if (read < 4992) meter.begin_read(kMaxExtentBytes, now);
  }
  EXPECT_LT(meter.latency_seconds(), 1.5 * kReadSeconds);

  for (int read = 0; read < 100; ++read) {
    const double start = now += 1;
    meter.begin_read(kMaxExtentBytes, start);
    meter.end_read(kMaxExtentBytes, start, now += 8 * kReadSeconds);
  }
  EXPECT_EQ(meter.latency_seconds(), 8 * kReadSeconds);
}

TEST(DriveMeter, ForgivesOnePause) {
  DriveMeter meter(7e9);
  double now = 100;
  for (int read = 0; read < 148; ++read) {
    const double start = now;
    meter.begin_read(kMaxExtentBytes, start);
    meter.end_read(kMaxExtentBytes, start, now += read == 100 ? 5 : kMaxExtentBytes / 7e9);
  }
  EXPECT_GT(meter.bytes_per_second(), 2e9);
}

TEST(Checksum, IsXxh3) {
  EXPECT_EQ(checksum_of({}), 0x2d06800538d394c2U);
  EXPECT_EQ(checksum_of(bytes_of(std::string(100000, 'a'))), 0x8f809ef04c54838U);
}

TEST(BufferPool, NeverHandsOutABufferThatIsStillHeld) {
  const BufferPool pool(kPageBytes);
  std::shared_ptr<HostMemory> first = pool.take();
  const std::byte* address = first->data();
  std::shared_ptr<HostMemory> holder = std::move(first);
  const std::shared_ptr<HostMemory> second = pool.take();
  EXPECT_NE(second->data(), address);
  holder.reset();
  EXPECT_EQ(pool.take()->data(), address);
}

TEST(BufferPool, ItsLimitCountsTheBuffersThatAreHeld) {
  const BufferPool pool(kPageBytes);
  const auto pin = std::make_shared<int>();
  pool.stock(5, [&](const HostMemory& buffer) { buffer.set_pin(pin); });
  const std::array held = {pool.take(), pool.take()};
  for (const auto& [limit, left] : {std::pair{6, 5}, {3, 3}, {0, 2}}) {
    pool.trim(limit);
    EXPECT_EQ(pin.use_count() - 1, left);
  }
}

}  // namespace
}  // namespace millrace
