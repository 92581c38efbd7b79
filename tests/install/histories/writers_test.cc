// What each writer owes a disk that fails, or that has no holes.

#include "install/histories/household.h"
#include "install/histories/hub_process.h"
#include "install/setup/setup.h"
#include "storage/formats/usage_counts.h"
#include "storage/reading/kept_experts.h"

namespace millrace {
namespace {

// Returns whether the work was stopped.
bool is_stopped(Household& house, uint64_t seed, const std::function<void()>& work) {
  house.disk.arm(seed % 2 == 0 ? FaultyDisk::Fault::kKill : FaultyDisk::Fault::kFull, seed, 4);
  try {
    work();
    return false;
  } catch (const Killed&) {
    return true;
  } catch (const Error&) {
    return true;
  }
}

TEST(Writers, GrowEachFileInOrderWhereThereAreNoHoles) {
  const HubProcess hub(released_weights().folder);
  Household house;
  house.disk.has_holes = false;
  const Path root = house.new_root();
  set_up({.model_root = root, .drives = {{house / "a", 1e9}, {house / "b", 2e9}}, .packs = false}, house.disk);
  EXPECT_EQ(house.disk.zeroed_bytes, 0U);
  EXPECT_LT(house.disk.data_bytes_written, released_weights().grid.total_bytes() * 11 / 10);
  place_model({.model_root = root, .drives = {{house / "c", 1e9}, {house / "d", 1e9}}, .copies = 2}, house.disk);
  EXPECT_EQ(house.disk.zeroed_bytes, 0U);
  restore_shards({.model_root = root}, house.disk);
  EXPECT_EQ(house.disk.zeroed_bytes, 0U);
  EXPECT_EQ(logits_in(root), released_weights().logits);
}

TEST(Writers, LeaveUsageCountsAsTheyWereOrWithTheRunAdded) {
  Household house;
  const ModelConfig config = read_config(released_weights().folder);
  UsageCounts one_run(config);
  one_run.add(1, 1, 1);
  size_t stopped = 0;
  uint64_t count = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const bool was_stopped =
        is_stopped(house, seed, [&] { add_usage_counts(house / "home/usage", one_run, house.disk); });
    const uint64_t now = load_usage_counts(house / "home/usage", config, [](const std::string& line) {
                           ADD_FAILURE() << line;
                         }).at(1, 1);
    EXPECT_TRUE(now == count + 1 || (was_stopped && now == count)) << seed;
    count = now;
    stopped += was_stopped ? 1 : 0;
  }
  EXPECT_GT(stopped, 10U);
  EXPECT_GT(count, 0U);
}

TEST(Writers, LeaveAFetchedExpertRightOrUnreadable) {
  const Weights& weights = released_weights();
  const Catalogue catalogue = read_catalogue(weights.folder, read_config(weights.folder));
  const ShardRange range = catalogue.experts[1][2];
  const auto right = bytes_of(weights.shards[range.shard]).subspan(range.offset, range.size_bytes);
  size_t kept = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    Household house;
    const auto open = [&] { return KeptExperts(house / "home", catalogue, {}, kGiB, house.disk); };
    is_stopped(house, seed, [&] { open().keep({1, 2}, right); });
    house.disk.arm(FaultyDisk::Fault::kNone);
    std::vector<std::byte> bytes(right.size());
    if (!open().read({1, 2}, bytes)) continue;
    EXPECT_TRUE(std::ranges::equal(bytes, right)) << seed;
    ++kept;
  }
  EXPECT_THAT(kept, AllOf(::testing::Gt(0U), ::testing::Lt(40U)));
}

}  // namespace
}  // namespace millrace
