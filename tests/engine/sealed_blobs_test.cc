// Prefixes that are not to be stored.
#include <gmock/gmock.h>

#include <fstream>

#include "engine/prefixes/blob_store.h"
#include "support/files.h"

namespace millrace {
namespace {

class Sealing : public testing::Test {
 protected:
  static constexpr size_t kBlobBytes = 100'000;  // Two chunks, so four fit in half of the limit.

  BlobStore open() {
    return {0, BlobFolder(folder_.path(), kMiB, {}, [this](const std::string& line) { notices_.push_back(line); })};
  }
  static Blob blob_of(uint8_t number) {
    Blob blob(kBlobBytes, std::byte{number});
    return blob;
  }
  void put(uint8_t number, bool is_sealed = true) {
    store_.put(std::vector<BlobPart>{{{number}, kBlobBytes, [=] { return blob_of(number); }}},
               {.is_sealed = is_sealed});
  }
  static bool holds(BlobStore& store, uint8_t number) {
    return store.get({number}, kBlobBytes, [&](const Blob& blob) { EXPECT_EQ(blob, blob_of(number)); });
  }
  std::filesystem::path nameless_file() const {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
      if (std::filesystem::read_symlink(entry, ignored).parent_path() == folder_.path()) return entry;
    }
    return {};
  }

  TemporaryFolder folder_;
  std::vector<std::string> notices_;
  BlobStore store_ = open();
};

TEST_F(Sealing, OnlyThisProcessHasThemUntilARequestStoresThem) {
  put(1);
  EXPECT_TRUE(holds(store_, 1));
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
  BlobStore other = open();
  EXPECT_FALSE(holds(other, 1));
  put(1, false);
  EXPECT_TRUE(holds(other, 1));
}

TEST_F(Sealing, OutdatedOnesGoFirstAndTheFolderGivesUpItsRoom) {
  for (uint8_t number = 10; number < 20; ++number) put(number, false);
  for (const uint8_t number : {1, 2, 3, 4}) put(number);
  store_.mark_outdated({3});
  put(5);
  put(6);
  for (const uint8_t number : {1, 2, 3, 4, 5, 6}) EXPECT_EQ(holds(store_, number), number != 1 && number != 3);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 5);
  EXPECT_THAT(notices_, testing::IsEmpty());
}

TEST_F(Sealing, TheDiskGetsNoPlainByteAndDamageIsAMiss) {
  put(1);
  if (!std::filesystem::exists("/proc")) GTEST_SKIP() << "only Linux shows the file";
  std::ifstream file(nameless_file());
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  EXPECT_EQ(bytes.size(), kBlobBytes);
  EXPECT_EQ(bytes.find(std::string(8, '\1')), std::string::npos);
  EXPECT_NE(bytes.substr(0, 16), bytes.substr(64 * kKiB, 16));
  std::fstream(nameless_file(), std::ios::in | std::ios::out) << "damage";
  EXPECT_FALSE(holds(store_, 1));
  EXPECT_THAT(notices_, testing::SizeIs(1));
}

}  // namespace
}  // namespace millrace
