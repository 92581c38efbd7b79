#include "install/placement/planner.h"

#include <array>
#include <numeric>

#include "base/random.h"
#include "support/files.h"

namespace millrace {
namespace {

constexpr uint64_t kExpertBytes = 17'547'264;
constexpr size_t kLayers = 3;
constexpr size_t kExperts = 96;

using Homes = std::vector<DriveSet>;
using Drives = std::vector<PlanDrive>;

// Experts of the released size, at offsets that are no multiple of a page, and a large trunk tensor in each shard.
Catalogue make_catalogue() {
  Catalogue catalogue;
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    uint64_t offset = 818'704;
    catalogue.trunk[std::to_string(layer)].range = {layer, offset, 176'160'768};
    offset += 176'160'768;
    auto& experts = catalogue.experts.emplace_back();
    for (size_t expert = 0; expert < kExperts; ++expert, offset += kExpertBytes) {
      experts.push_back({layer, offset, kExpertBytes});
    }
    catalogue.shards.push_back({"shard", offset + 5});
  }
  return catalogue;
}

class Planner : public ::testing::Test {
 protected:
  // By set of homes.
  std::map<DriveSet, double> bytes_by_homes(const Homes& homes, const std::vector<ShardRange>& weights) const {
    std::map<DriveSet, double> bytes;
    for (const ShardRange& weight : weights) {
      for (IndexRange left = grid_.extents_of(weight); left.size() > 0; ++left.first) {
        bytes[homes[left.first]] += static_cast<double>(grid_.range_of(left.first).size_bytes);
      }
    }
    return bytes;
  }

  // The best schedule's time, over that of a perfect balance. The set of drives that is most overloaded by the extents
  // that have no home outside it decides.
  double slowdown(const Homes& homes, const Drives& drives, const std::vector<ShardRange>& weights) const {
    const auto bytes = bytes_by_homes(homes, weights);
    double worst = 0;
    double seconds = 0;
    for (DriveSet set = 1; set < only_drive(drives.size()); ++set) {
      double rate = 0;
      double load = 0;
      for_each_drive(set, [&](size_t drive) { rate += drives[drive].bytes_per_second; });
      for (const auto& [holders, amount] : bytes) load += (holders & ~set) == 0 ? amount : 0;
      seconds = load > 0 ? load / rate : 0;
      worst = std::max(worst, seconds);
    }
    return worst / seconds;
  }

  double mean_slowdown_of_16(const Homes& homes, const Drives& drives) const {
    constexpr size_t kDraws = 60;
    Random random(1);
    double sum = 0;
    for (size_t draw = 0; draw < kDraws; ++draw) {
      std::vector<ShardRange> experts = catalogue_.experts[draw % kLayers];
      for (size_t index = 0; index < 16; ++index) {
        std::swap(experts[index], experts[index + random.below(kExperts - index)]);
      }
      experts.resize(16);
      sum += slowdown(homes, drives, experts);
    }
    return sum / kDraws;
  }

  // Of the model's bytes, those on a drive in `after` but not in `before`.
  double gained(const Homes& before, const Homes& after, DriveSet drives = ~DriveSet{0}) const {
    uint64_t bytes = 0;
    grid_.for_each([&](size_t extent, const ShardRange& range) {
      bytes += count_drives(after[extent] & ~before[extent] & drives) * paged_bytes(range);
    });
    return static_cast<double>(bytes) / static_cast<double>(grid_.total_bytes());
  }
  double held(const Homes& homes, size_t drive) const { return gained(Homes(homes.size()), homes, only_drive(drive)); }
  uint64_t part(double fraction) const {
    return static_cast<uint64_t>(fraction * static_cast<double>(grid_.total_bytes()));
  }
  size_t copies_of(const Homes& homes, const ShardRange& weight) const {
    return count_drives(homes[grid_.extents_of(weight).first]);
  }

  const Catalogue catalogue_ = make_catalogue();
  const ExtentGrid grid_{catalogue_};
  const Drives four_ = {{13.6}, {7.1}, {7.1}, {5.7}};
};

TEST_F(Planner, GridTilesEveryShardAndCutsAtPages) {
  EXPECT_EQ(grid_.extent_bytes(), 512 * kKiB);
  EXPECT_EQ(grid_.extents_of(catalogue_.experts[1][7]).size(), 34U);
  std::vector<uint64_t> ends(kLayers);
  grid_.for_each([&](size_t extent, const ShardRange& range) {
    ASSERT_EQ(range.offset, std::exchange(ends[range.shard], range.offset + range.size_bytes));
    ASSERT_TRUE(range.offset % kPageBytes == 0 || extent == grid_.segment_of(extent).extents.first);
    ASSERT_LE(paged_bytes(range), grid_.extent_bytes());
    ASSERT_EQ(grid_.extents_of({range.shard, range.offset + range.size_bytes - 1, 1}).first, extent);
    ASSERT_EQ(grid_.extents_of(range).size(), 1U);
  });
  for (size_t shard = 0; shard < kLayers; ++shard) EXPECT_EQ(ends[shard], catalogue_.shards[shard].size_bytes);
}

TEST_F(Planner, AnySixteenExpertsAndTheTrunkLoadTheDrivesEvenly) {
  for (const Drives& drives : {four_, Drives{{7}, {7}}, Drives{{13.6}, {7.1}, {7.1}}, Drives{{7}, {3.5}, {2}}}) {
    const Homes homes = plan_homes(grid_, drives, 1);
    EXPECT_LT(mean_slowdown_of_16(homes, drives), 1.025);
    EXPECT_LT(slowdown(homes, drives, {catalogue_.trunk.at("1").range}), 1.02);
    EXPECT_LT(slowdown(homes, drives, catalogue_.experts[2]), 1.003);
  }
}

TEST_F(Planner, ConsecutiveExtentsAlternate) {
  const Homes homes = plan_homes(grid_, four_, 1);
  for (size_t extent = 0; extent + 12 <= homes.size(); ++extent) {
    ASSERT_EQ(std::accumulate(&homes[extent], &homes[extent] + 12, 0U, std::bit_or()), 0b1111U) << extent;
  }
}

TEST_F(Planner, TwoCopiesStayBalancedWhenAnyDriveSlowsToAQuarter) {
  for (const Drives& drives : {four_, Drives(4, {7}), Drives(3, {7}), Drives(6, {7})}) {
    const Homes fewer = plan_homes(grid_, Drives(drives.begin(), drives.end() - 1), 2);
    for (const Homes& before : {Homes(), plan_homes(grid_, drives, 1), fewer}) {
      const Homes homes = plan_homes(grid_, drives, 2, before);
      EXPECT_TRUE(std::all_of(homes.begin(), homes.end(), [](DriveSet set) { return count_drives(set) == 2; }));
      for (size_t slow = 0; slow < drives.size(); ++slow) {
        Drives slowed = drives;
        slowed[slow].bytes_per_second /= 4;
        EXPECT_LT(mean_slowdown_of_16(homes, slowed), 1.01) << drives.size() << " drives, slow " << slow;
      }
    }
  }
}

TEST_F(Planner, AddingADriveMovesOnlyItsShareOntoIt) {
  for (const double copies : {1.0, 1.3, 2.0}) {
    const Homes before = plan_homes(grid_, std::span(four_).first(3), copies);
    const Homes after = plan_homes(grid_, four_, copies, before);
    EXPECT_NEAR(held(after, 3), copies * 5.7 / 33.5, 0.003);
    EXPECT_EQ(gained(before, after, 0b0111), 0);
    EXPECT_LT(mean_slowdown_of_16(after, four_), 1.03);
  }
}

TEST_F(Planner, RemovingOrReplacingADriveMovesOnlyWhatItHeld) {
  for (const double copies : {1.0, 1.3, 2.0}) {
    const Homes before = plan_homes(grid_, four_, copies);
    for (const Drives& drives : {Drives{{13.6}, {0}, {7.1}, {5.7}}, Drives{{13.6}, {0}, {7.1}, {5.7}, {7.1}}}) {
      const Homes after = plan_homes(grid_, drives, copies, before);
      EXPECT_EQ(held(after, 1), 0);
      // With two copies on three drives the fastest must hold everything, which takes a few moves more.
      EXPECT_NEAR(gained(before, after), held(before, 1), copies > 1 && drives.size() == 4 ? 0.1 : 0.002);
      EXPECT_LT(mean_slowdown_of_16(after, drives), 1.03);
    }
  }
}

TEST_F(Planner, AnInterruptedPlanGoesOnWithoutMovingWhatItPlaced) {
  for (const double copies : {1.0, 2.0}) {
    const Homes whole = plan_homes(grid_, four_, copies);
    Homes half = whole;
    std::fill(half.begin() + 5001, half.end(), 0);
    EXPECT_EQ(gained(plan_homes(grid_, four_, copies, half), half), 0);
    EXPECT_TRUE(plan_homes(grid_, four_, copies, whole) == whole);
  }
}

TEST_F(Planner, MendsWeightsThatAreLopsidedThoughTheTotalsAreRight) {
  Homes halves(grid_.size(), 0b01);
  std::fill(halves.begin() + static_cast<ptrdiff_t>(grid_.size() / 2), halves.end(), 0b10);
  const Drives two(2, {7});
  EXPECT_LT(mean_slowdown_of_16(plan_homes(grid_, two, 1, halves), two), 1.03);
}

TEST_F(Planner, AFullDriveGetsWhatFitsAndTheOthersShareTheRest) {
  const Homes homes = plan_homes(grid_, Drives{{13.6, part(0.2)}, {6}, {2}}, 1);
  EXPECT_NEAR(held(homes, 0), 0.2, 0.003);
  EXPECT_NEAR(held(homes, 1), 0.6, 0.003);
  EXPECT_THAT(error_of([&] { plan_homes(grid_, Drives{{1, part(0.5)}, {1, part(0.4)}}, 1); }), HasSubstr("room for"));
  EXPECT_THAT(error_of([&] { plan_homes(grid_, Drives{{1, part(0.5)}, {1, part(9)}}, 2); }), HasSubstr("twice"));
}

TEST_F(Planner, SecondHomesGoToTheHottestExpertsAndStayThere) {
  UsageCounts usage(kLayers, kExperts);
  for (size_t expert = 0; expert < kExperts; ++expert) usage.add(1, expert, expert);
  usage.add(2, 5, 1000);
  const Homes homes = plan_homes(grid_, four_, 1.1, {}, &usage);
  EXPECT_NEAR(gained(Homes(homes.size()), homes), 1.1, 0.004);
  EXPECT_EQ(copies_of(homes, catalogue_.experts[2][5]), 2U);
  EXPECT_EQ(copies_of(homes, catalogue_.experts[1][70]), 2U);
  EXPECT_EQ(copies_of(homes, catalogue_.experts[1][60]), 1U);
  EXPECT_EQ(copies_of(homes, catalogue_.trunk.at("0").range), 1U);
  usage.add(0, 0, 5000);
  EXPECT_TRUE(plan_homes(grid_, four_, 1.1, homes, &usage) == homes);

  const Homes without_counts = plan_homes(grid_, four_, 1.1);
  for (const auto& layer : catalogue_.experts) EXPECT_EQ(copies_of(without_counts, layer[3]), 2U);
}

TEST_F(Planner, RandomChangesKeepToTheCapacitiesAndTheCopies) {
  Random random(7);
  Homes homes;
  size_t plans = 0;
  for (size_t round = 0; round < 200; ++round) {
    Drives drives(6, {0});
    double room = 0;
    for (PlanDrive& drive : drives) {
      if (random.below(3) == 0) continue;
      drive = {0.5 + 13 * random.uniform(), part(0.01 + 1.2 * random.uniform())};
      room += std::min(1.0, static_cast<double>(drive.capacity_bytes) / static_cast<double>(part(1)));
    }
    const double copies = std::array{1.0, 1.5, 2.0, 2.2, kCopiesThatFit}[random.below(5)];
    const double expected = copies == kCopiesThatFit ? std::clamp(room, 1.0, 2.0) : copies;
    if (room < (copies == kCopiesThatFit ? 1 : copies) + 0.01) continue;
    SCOPED_TRACE(round);
    ++plans;
    homes = plan_homes(grid_, drives, copies, homes);
    // The trunk's tensors are the last to get a further home, and each is 3% of this model.
    EXPECT_NEAR(gained(Homes(homes.size()), homes), expected - 0.02, 0.025);
    for (size_t drive = 0; drive < drives.size(); ++drive) {
      EXPECT_LE(part(held(homes, drive)), drives[drive].bytes_per_second > 0 ? drives[drive].capacity_bytes : 0);
    }
    for (const DriveSet set : homes) ASSERT_GE(count_drives(set), copies == kCopiesThatFit ? 1 : size_t(copies));
    EXPECT_LT(gained(homes, plan_homes(grid_, drives, copies, homes)), 0.005);
  }
  EXPECT_GT(plans, 100U);
}

}  // namespace
}  // namespace millrace
