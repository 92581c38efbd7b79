#include "storage/formats/usage_counts.h"

#include <cstdlib>
#include <thread>

#include "base/system.h"
#include "shapes.h"
#include "support/files.h"

namespace millrace {
namespace {

std::filesystem::path usage_sample() { return golden_path("../formats/usage-1/sample.counts"); }

class UsageFile : public testing::Test {
 protected:
  // What the committed sample holds.
  UsageCounts sample() const {
    UsageCounts counts(config_);
    counts.add(1, 0, 7);
    counts.add(1, 2, 0x0102030405060708);
    return counts;
  }

  UsageCounts load() {
    notices_.clear();
    return load_usage_counts(path_, config_, [&](const std::string& line) { notices_.push_back(line); });
  }

  const ModelConfig config_ = routing_shape(2, 3, 1);
  const TemporaryFolder folder_;
  std::filesystem::path path_ = folder_ / "model.counts";
  std::vector<std::string> notices_;
};

TEST_F(UsageFile, TheFirstVersionIsReadAndWritten) {
  add_usage_counts(path_, sample());
  EXPECT_EQ(read_bytes(path_), read_bytes(usage_sample()));
  path_ = usage_sample();
  EXPECT_EQ(load(), sample());
  EXPECT_THAT(notices_, ElementsAre());
}

TEST_F(UsageFile, StartsAtZeroAndAddsUpWithoutOverflow) {
  path_ = folder_ / "new/folder/model.counts";
  EXPECT_EQ(load(), UsageCounts(config_));
  EXPECT_THAT(notices_, ElementsAre());
  UsageCounts run = sample();
  run.add(0, 1, UINT64_MAX - 1);
  add_usage_counts(path_, run);
  add_usage_counts(path_, run);
  EXPECT_EQ(load().at(1, 0), 14);
  EXPECT_EQ(load().at(0, 1), UINT64_MAX);
}

TEST_F(UsageFile, RunsAtOnceLoseNothing) {
  std::vector<std::thread> runs(4);
  for (std::thread& run : runs) {
    run = std::thread([&] {
      for (int save = 0; save < 10; ++save) add_usage_counts(path_, sample());
    });
  }
  for (std::thread& run : runs) run.join();
  EXPECT_EQ(load().at(1, 0), 4 * 10 * 7);
}

TEST_F(UsageFile, AnyFlippedBitOrOtherLengthGivesZerosAndANotice) {
  const std::string whole = read_bytes(usage_sample());
  std::vector<std::string> damaged = {whole + "x"};
  for (size_t byte = 0; byte < whole.size(); ++byte) {
    damaged.push_back(whole.substr(0, byte));
    damaged.push_back(whole);
    damaged.back()[byte] ^= 1;
  }
  for (const std::string& bytes : damaged) {
    write_bytes(path_, bytes);
    EXPECT_EQ(load(), UsageCounts(config_));
    EXPECT_THAT(notices_, ElementsAre(HasSubstr("model.counts")));
  }
  add_usage_counts(path_, sample());
  EXPECT_EQ(load(), sample());
}

TEST_F(UsageFile, AnotherShapeStartsOver) {
  UsageCounts transposed(3, 2);
  transposed.add(0, 0, 5);
  add_usage_counts(path_, transposed);
  EXPECT_EQ(load(), UsageCounts(config_));
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("another shape")));
  add_usage_counts(path_, sample());
  EXPECT_EQ(load(), sample());
}

TEST_F(UsageFile, ALaterVersionIsLeftAlone) {
  const std::string later = "\x02" + read_bytes(usage_sample()).substr(1, 15) + "new";
  write_bytes(path_, later);
  EXPECT_EQ(load(), UsageCounts(config_));
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("version 2")));
  EXPECT_THAT(error_of([&] { add_usage_counts(path_, sample()); }), HasSubstr("version 2"));
  EXPECT_EQ(read_bytes(path_), later);
}

TEST_F(UsageFile, AFolderInItsPlaceIsReported) {
  std::filesystem::create_directory(path_);
  EXPECT_EQ(load(), UsageCounts(config_));
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("not a regular file")));
  EXPECT_EQ(load_usage_counts(path_, config_, {}), UsageCounts(config_));
  EXPECT_THAT(error_of([&] { add_usage_counts(path_, sample()); }), HasSubstr("not a regular file"));
}

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name), before_(environment_variable(name)) {
    ::setenv(name, value, 1);
  }
  ~ScopedVariable() { ::setenv(name_, before_.value_or("").c_str(), 1); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

TEST(UsagePath, IsInTheStateFolderAndKeyedByTheModel) {
  const ModelConfig config = routing_shape(2, 3, 1);
  const auto path_of = [&](const std::vector<Shard>& shards) { return default_usage_path(config, {shards}); };
  const ScopedVariable state("XDG_STATE_HOME", "/state");
  const std::filesystem::path path = path_of({{"a", 1}, {"b", 2}});
  // Later releases must find the same file.
  EXPECT_EQ(path, "/state/millrace/usage/a9a3fe7320e48e21.counts");
  EXPECT_EQ(path_of({{"b", 2}, {"a", 1}}), path);
  EXPECT_NE(path_of({{"a", 1}, {"b", 3}}), path);
  EXPECT_NE(path_of({{"a", 1}, {"c", 2}}), path);
  EXPECT_NE(default_usage_path(routing_shape(2, 4, 1), {{{"a", 1}, {"b", 2}}}), path);

  const ScopedVariable relative("XDG_STATE_HOME", "state");
  const ScopedVariable home("HOME", "/home/user");
  EXPECT_THAT(path_of({}).native(), testing::StartsWith("/home/user/"));
  const ScopedVariable no_home("HOME", "");
  EXPECT_THAT(error_of([&] { path_of({}); }), HasSubstr("set HOME"));
}

}  // namespace
}  // namespace millrace
