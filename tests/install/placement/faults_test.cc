#include <array>

#include "install/placement/planner.h"
#include "install/placement/rig.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

using Fault = FaultyDisk::Fault;

enum class Change : uint8_t { kFirstPlacing, kMove, kAddDrive, kRemoveDrive, kReplaceDrive, kLoseDrive, kRestore };
constexpr uint64_t kChanges = 7;

uint64_t seed_count() { return fault_seeds(350); }

// Runs the work under seeded faults, checking after each that every weight is still right, and then lets it finish.
// Returns how many faults struck.
size_t survive_faults(Rig& rig, Random& random, const std::function<void()>& work) {
  size_t struck = 0;
  for (uint64_t attempts = 1 + random.below(4); attempts > 0; --attempts) {
    constexpr std::array kFaults = {Fault::kKill, Fault::kKill, Fault::kFull, Fault::kSilentDamage};
    rig.disk.arm(kFaults[random.below(kFaults.size())], random.next());
    try {
      work();
    } catch (const Killed&) {
      EXPECT_TRUE(rig.disk.has_struck());
    } catch (const Error& error) {
      EXPECT_TRUE(rig.disk.has_struck()) << error.what();
      EXPECT_THAT(error.what(), HasSubstr("; "));
    }
    struck += rig.disk.has_struck() ? 1 : 0;
    EXPECT_EQ(first_wrong_home(rig.open(), rig.original), "");
  }
  rig.disk.arm(Fault::kNone);
  work();
  return struck;
}

size_t run_seed(Change change, uint64_t seed) {
  Random random(seed);
  Rig rig;
  rig.disk.has_holes = random.below(3) > 0;
  const auto any_rate = [&] { return 1 + 12 * random.uniform(); };
  const auto any_copies = [&] { return std::array{1.0, 1.0, 1.4, 2.0, kCopiesThatFit}[random.below(5)]; };
  Rates rates = {{"a", any_rate()}, {"b", any_rate()}, {"c", any_rate()}};
  double copies = change == Change::kLoseDrive ? 2 : any_copies();
  const bool move = change != Change::kFirstPlacing && (change == Change::kMove || random.below(4) > 0);
  if (random.below(3) == 0) index_shards(rig.root, rig.disk);
  if (change == Change::kMove && random.below(2) == 0) rig.place(rates, copies);
  if (change != Change::kFirstPlacing && change != Change::kMove) rig.place(rates, copies, move);

  if (change == Change::kLoseDrive) std::filesystem::remove_all(rig.folder_on("b"));
  if (change == Change::kRemoveDrive || change == Change::kReplaceDrive || change == Change::kLoseDrive) {
    rates.erase("b");
  }
  if (change == Change::kAddDrive || change == Change::kReplaceDrive) rates["d"] = any_rate();
  const size_t struck = survive_faults(rig, random, [&] {
    // A user may come back from a failure with another wish.
    if (random.below(6) == 0) copies = any_copies();
    if (random.below(6) == 0 && rates.erase("e") == 0) rates["e"] = any_rate();
    PlaceRequest request = rig.request(rates, copies, move);
    request.threads = 1;  // So that a seed always fails in the same way.
    if (change != Change::kRestore) {
      place_model(request, rig.disk);
    } else if (!is_absent(rig.root / kManifestName)) {
      restore_shards(request, rig.disk);
    }
  });

  const StoredModel model = rig.open();
  EXPECT_THAT(rig.notices, ElementsAre());
  EXPECT_EQ(first_wrong_home(model), "");
  EXPECT_THAT(checked_states(model), ElementsAre(true));
  EXPECT_EQ(rig.has_original_shards(), !move || change == Change::kRestore);
  if (change == Change::kRestore) {
    for (const auto& [drive, rate] : rates) EXPECT_THAT(list_folder(rig / drive), ElementsAre());
  } else {
    const std::set<size_t> counts = copies == 1.4 ? std::set<size_t>{1, 2} : std::set<size_t>{copies == 1 ? 1U : 2U};
    EXPECT_EQ(home_counts(model), counts);
    rig.expect_tidy();
  }
  return struck;
}

class PlaceFaults : public ::testing::TestWithParam<Change> {};

TEST_P(PlaceFaults, LoseNothingAndResume) {
  size_t runs = 0;
  size_t struck = 0;
  for (auto seed = static_cast<uint64_t>(GetParam()); seed < seed_count() && !HasFailure(); seed += kChanges, ++runs) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    ASSERT_NO_THROW(struck += run_seed(GetParam(), seed));
  }
  if (runs >= 20) {
    EXPECT_GT(struck, runs / 2);
  }
}

std::string name_of_change(const ::testing::TestParamInfo<Change>& test) {
  constexpr std::array kNames = {"FirstPlacing", "Move",      "AddDrive", "RemoveDrive",
                                 "ReplaceDrive", "LoseDrive", "Restore"};
  return kNames.at(test.index);
}

INSTANTIATE_TEST_SUITE_P(Seeded, PlaceFaults,
                         ::testing::Values(Change::kFirstPlacing, Change::kMove, Change::kAddDrive,
                                           Change::kRemoveDrive, Change::kReplaceDrive, Change::kLoseDrive,
                                           Change::kRestore),
                         name_of_change);

size_t run_scales_seed(uint64_t seed) {
  Random random(seed);
  Rig rig(wide_model());
  rig.disk.has_holes = random.below(2) == 0;
  Rates rates = {{"a", 1 + 12 * random.uniform()}, {"b", 1 + 12 * random.uniform()}};
  const double copies = std::array{1.0, 1.4, 2.0}[random.below(3)];
  rig.place(rates, copies, true);
  const auto request = [&] {
    PlaceRequest wish = rig.request(rates);
    wish.threads = 1;
    return wish;
  };
  const auto is_packed = [&] { return rig.manifest().packed != PackedSizes(); };

  size_t struck = survive_faults(rig, random, [&] {
    // A user may come back from a failure with another wish.
    if (random.below(6) == 0) set_scale_form(request(), ScaleForm::kPlain, rig.disk);
    if (random.below(6) == 0) place_model(request(), rig.disk);
    set_scale_form(request(), ScaleForm::kPacked, rig.disk);
  });
  EXPECT_TRUE(is_packed());
  rig.expect_tidy_after_packing();

  const bool undoes = random.below(2) == 0;
  if (!undoes) rates = {{"b", 1}, {"c", 2}};
  struck += survive_faults(rig, random, [&] {
    if (undoes) set_scale_form(request(), ScaleForm::kPlain, rig.disk);
    if (!undoes) place_model(request(), rig.disk);
  });
  EXPECT_EQ(is_packed(), !undoes);
  rig.expect_tidy_after_packing();
  EXPECT_EQ(*home_counts(rig.open()).begin(), static_cast<size_t>(copies));
  restore_shards(request(), rig.disk);
  EXPECT_TRUE(rig.has_original_shards());
  return struck;
}

TEST(ScaleFaults, LoseNothingAndResume) {
  const uint64_t seeds = 10 + seed_count() / kChanges;
  size_t struck = 0;
  for (uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    ASSERT_NO_THROW(struck += run_scales_seed(seed));
  }
  EXPECT_GT(struck, seeds / 2);
}

TEST(IndexFaults, LeaveATableThatIsRightAndResume) {
  size_t resumed = 0;
  const uint64_t all_bytes = [] {
    Rig rig;
    return index_shards(rig.root, rig.disk);
  }();
  for (uint64_t seed = 0; seed < 40 + seed_count() / 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    Rig rig;
    survive_faults(rig, random, [&] {
      const uint64_t bytes = index_shards(rig.root, rig.disk);
      resumed += bytes > 0 && bytes < all_bytes ? 1 : 0;
    });
    EXPECT_THAT(checked_states(rig.open()), ElementsAre(true));
  }
  EXPECT_GT(resumed, 0U);
}

}  // namespace
}  // namespace millrace
