#include <set>

#include "base/random.h"
#include "measure/drive_rate.h"
#include "support/files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kSampleBytes = 2 * kMinSampleFileBytes;

std::string noise(size_t size_bytes) {
  std::string bytes(size_bytes, '\0');
  Random random(1);
  for (char& byte : bytes) byte = static_cast<char>(random.next());
  return bytes;
}

DriveSample sample_of(const TemporaryFolder& folder, uint64_t size_bytes = kSampleBytes) {
  return take_drive_sample(folder.path(), size_bytes, {}, Cancellation::never());
}

TEST(DriveSample, ATrialFileHasNoNameAndNoPageTwice) {
  const TemporaryFolder folder;
  const DriveSample sample = sample_of(folder);
  EXPECT_TRUE(sample.is_trial_file);
  EXPECT_TRUE(fs::is_empty(folder.path()));
  ASSERT_EQ(sample.files.at(0)->size_bytes(), kSampleBytes);
  const HostMemory content(kSampleBytes);
  sample.files[0]->read_at(0, content.bytes());
  std::set<std::string_view> pages;
  for (size_t at = 0; at < kSampleBytes; at += kPageBytes) pages.emplace(content.as<char>() + at, kPageBytes);
  EXPECT_EQ(pages.size(), kSampleBytes / kPageBytes);
}

TEST(DriveSample, TakesExistingFilesButNoHolesZerosOrLinks) {
  const TemporaryFolder folder;
  const TemporaryFolder elsewhere;
  const std::string bytes = noise(kSampleBytes);
  write_bytes(elsewhere / "linked", bytes);
  fs::create_symlink(elsewhere / "linked", folder / "file link");
  fs::create_directory_symlink(elsewhere.path(), folder / "folder link");
  write_bytes(folder / "zeros", std::string(kSampleBytes, '\0'));
  write_bytes(folder / "small", bytes.substr(0, kMinSampleFileBytes - 1));
  File::create(folder / "sparse").resize(kSampleBytes);
  File::create(folder / "small hole").write_at(256 * kKiB, bytes_of(bytes));
  EXPECT_TRUE(sample_of(folder).is_trial_file);

  fs::create_directory(folder / "model");
  write_bytes(folder / "model/shard", bytes);
  const DriveSample sample = sample_of(folder);
  ASSERT_EQ(sample.files.size(), 1);
  EXPECT_EQ(sample.files[0]->path(), folder / "model/shard");
  EXPECT_TRUE(sample_of(folder, 2 * kSampleBytes).is_trial_file);
}

TEST(DriveSample, WithoutRoomItMakesDoOrSaysSo) {
  constexpr uint64_t kMoreThanAnyDrive = uint64_t{1} << 56;
  const TemporaryFolder folder;
  EXPECT_THAT(error_of([&] { sample_of(folder, kMoreThanAnyDrive); }), HasSubstr("; free some space"));
  EXPECT_TRUE(fs::is_empty(folder.path()));
  write_bytes(folder / "shard", noise(kMinSampleFileBytes));
  EXPECT_EQ(sample_of(folder, kMoreThanAnyDrive).size_bytes, kMinSampleFileBytes);
}

TEST(DriveRate, StopsWritingWhenCancelled) {
  const TemporaryFolder folder;
  Cancellation cancellation;
  const auto cancel = [&](uint64_t, uint64_t) { cancellation.request(); };
  EXPECT_THROW(take_drive_sample(folder.path(), kSampleBytes, cancel, cancellation), Cancelled);
  EXPECT_THROW(measure_drive_rate(folder.path(), cancellation), Cancelled);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(DriveRate, JointTrialsGiveEachARateOrNameTheFolderThatFailed) {
  const TemporaryFolder folder;
  const TemporaryFolder other;
  write_bytes(other / "shard", noise(kSampleBytes));
  DriveProbe first(sample_of(folder));
  DriveProbe second(sample_of(other));
  const std::vector<DriveProbe*> both = {&first, &second};
  const auto trial = [&] { return measure_together(both, 0.01, Cancellation::never()); };
  EXPECT_THAT(trial(), ElementsAre(::testing::Gt(0), ::testing::Gt(0)));
  fs::resize_file(other / "shard", 0);
  EXPECT_THAT(error_of(trial), HasSubstr("cannot measure " + quote_path(other.path())));
}

}  // namespace
}  // namespace millrace
