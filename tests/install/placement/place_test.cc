#include "install/placement/planner.h"
#include "install/placement/rig.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/formats/manifest.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;

class Placing : public ::testing::Test, protected Rig {
 protected:
  Path at(const Path& name) const { return *this / name; }
  std::string place_error(const Rates& rates, std::optional<double> copies = std::nullopt, bool move = false) {
    return error_of([&] { place(rates, copies, move); });
  }
  void expect_sound() {
    EXPECT_EQ(first_wrong_home(open()), "");
    expect_tidy();
  }
  // The first byte of an expert's middle extent, in its shard or on a drive that holds it.
  void damage_expert(const Path& file, std::optional<size_t> drive = std::nullopt) const {
    flip_bit(file, drive ? manifest().drives[*drive].pages[grid_.extents_of(expert_).first + 1] * kPageBytes
                         : expert_.offset + kPageBytes);
  }

  const Rates three_ = {{"a", 3}, {"b", 2}, {"c", 1}};
  const Catalogue catalogue_ = read_catalogue(root, read_config(root));
  const ExtentGrid grid_{catalogue_};
  const ShardRange expert_ = catalogue_.experts[2][5];
  const Path expert_shard_ = root / catalogue_.shards[expert_.shard].file_name;
};

TEST_F(Placing, StripesByRateAndKeepsTheShards) {
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
  PlaceRequest wish = request(three_);
  wish.progress = [&](const std::string&) {
    return [&](uint64_t done, uint64_t total) { done_bytes = done, total_bytes = total; };
  };
  EXPECT_TRUE(place_model(wish, disk));
  EXPECT_GT(done_bytes, grid_.total_bytes() / 2);
  EXPECT_EQ(done_bytes, total_bytes);
  expect_sound();
  EXPECT_TRUE(has_original_shards());
  EXPECT_EQ(disk.data_bytes_written, grid_.total_bytes());
  EXPECT_NEAR(manifest().bytes_on(0), grid_.total_bytes() * 0.5, 2.0 * kPageBytes);
}

TEST_F(Placing, ADryRunChangesNothing) {
  PlaceRequest wish = request(three_, 2, true);
  wish.dry_run = true;
  place_model(wish, disk);
  EXPECT_EQ(plan.bytes_to_write, 2 * grid_.total_bytes());
  EXPECT_EQ(disk.changes, 0U);
  EXPECT_EQ(list_folder(root), list_folder(original_model()));
}

TEST_F(Placing, TheSameCommandAgainMeasuresAndChangesNothing) {
  size_t measured = 0;
  PlaceRequest wish = request({{"a", 0}, {"b", 0}}, kCopiesThatFit);
  wish.measure_rate = [&](const Path&) { return 1e9 * static_cast<double>(++measured); };
  disk.capacities = {{"a", grid_.total_bytes()}, {"b", grid_.total_bytes()}};
  place_model(wish, disk);
  EXPECT_THAT(home_counts(open()), ElementsAre(1, 2));
  disk.capacities["a"] += kPageBytes;
  disk.changes = 0;
  place_model(wish, disk);
  EXPECT_EQ(measured, 2U);
  EXPECT_EQ(disk.changes, 0U);
}

// The record that a kill interrupted may be one that the next run has no cause to write.
TEST_F(Placing, RemovesTheHalfWrittenRecordsOfAKilledRun) {
  place({{"a", 2}, {"b", 1}});
  for (const Rates& rates : {Rates{{"a", 2}, {"b", 1}}, Rates{{"a", 1}, {"b", 2}}}) {
    write_bytes(root / "millrace.owner.partial", "half");
    for (const std::string name : {"millrace.owner", "config.json"})
      write_bytes(folder_on("a") / (name + ".partial"), "half");
    place(rates);
    expect_sound();
  }
}

TEST_F(Placing, SecondHomesFollowTheSavedCountsAndCopiesAreKept) {
  UsageCounts usage(read_config(root));
  usage.add(2, 5, 9);
  add_usage_counts(at("usage"), usage);
  place(three_, 1.03);
  place({{"a", 3}, {"b", 2}, {"d", 1}});
  EXPECT_EQ(open().map->extents_of(expert_).at(0).homes.size(), 2U);
  EXPECT_EQ(open().map->extents_of(catalogue_.experts[2][4]).at(0).homes.size(), 1U);
}

TEST_F(Placing, NewPathsAreRecordedAndNothingMoves) {
  place(three_, 1, true);
  fs::rename(at("a"), at("d/mount"));
  fs::rename(at("b"), at("a"));
  disk.data_bytes_written = 0;
  place({{"d/mount", 0}, {"a", 0}, {"c", 0}});
  EXPECT_EQ(disk.data_bytes_written, 0U);
  EXPECT_EQ(manifest().drives[0].path, at("d/mount"));
  expect_sound();
}

TEST_F(Placing, FreedSpaceIsGivenBackWithOrWithoutHoles) {
  for (const bool has_holes : {true, false}) {
    disk.has_holes = has_holes;
    place({{"a", 1}}, 1, true);
    disk.data_bytes_written = 0;
    place(three_);
    expect_sound();
    EXPECT_EQ(disk.data_bytes_written == plan.bytes_to_write, has_holes);
    EXPECT_NEAR(plan.bytes_to_write, grid_.total_bytes() * 0.5, 3.0 * kPageBytes);
  }
}

TEST_F(Placing, ExtentsOfSeveralPagesShareGapsAndAreCompacted) {
  write_small_model(at("wide"), 3, 416);
  fs::copy(at("wide"), root = at("home/wide"));
  disk.has_holes = false;
  for (const Rates& rates : {Rates{{"a", 1}}, three_, Rates{{"a", 1}, {"b", 5}}, Rates{{"a", 1}, {"c", 1}}}) {
    PlaceRequest wish = request(rates, 1, true);
    wish.batch_bytes = kMiB;
    place_model(wish, disk);
    EXPECT_EQ(first_wrong_home(open(), at("wide")), "");
    const Manifest placed = manifest();
    ASSERT_EQ(placed.grid.extent_bytes(), 2 * kPageBytes);
    // Gaps that are smaller than the file's last extent remain.
    EXPECT_LT(allocated_bytes(folder_on("a") / kDataName), placed.bytes_on(0) + placed.grid.total_bytes() / 50);
  }
}

TEST_F(Placing, MoveFitsWhereACopyWouldNot) {
  const Rates rates = {{"home", 3}, {"a", 1}};
  disk.capacities = {{"home", allocated_bytes(at("home")) + grid_.total_bytes() / 2}, {"a", grid_.total_bytes() / 2}};
  EXPECT_THAT(place_error(rates), HasSubstr("room for"));
  EXPECT_TRUE(is_absent(root / kManifestName));
  place(rates, 1, true);
  EXPECT_GT(manifest().bytes_on(1), grid_.total_bytes() * 3 / 5);
  expect_sound();
}

TEST_F(Placing, MoveLeavesShardsWithoutWeightsAndTheTargetsOfLinks) {
  fs::rename(expert_shard_, at("e/blob"));
  fs::create_symlink(at("e/blob"), expert_shard_);
  fs::create_hard_link(root / catalogue_.shards[0].file_name, at("e/twin"));
  const std::string header = R"({"vision_tower.x":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}})";
  const Path vision = root / shard_file_name(catalogue_.shards.size() + 1, catalogue_.shards.size());
  write_bytes(vision, static_cast<char>(header.size()) + std::string(7, '\0') + header + "abc");
  place(three_, 1, true);
  EXPECT_THAT(notices, ElementsAre(AllOf(HasSubstr("2 of the shards are links"))));
  EXPECT_EQ(shards_present(), 1U);
  EXPECT_FALSE(is_absent(vision));
  EXPECT_EQ(read_bytes(at("e/blob")), read_bytes(original_model() / expert_shard_.filename()));
  EXPECT_EQ(index_shards(root, disk), 0U);

  restore_shards(request({}), disk);
  EXPECT_TRUE(has_original_shards());
  EXPECT_THAT(list_folder(at("a")), ElementsAre());
  EXPECT_THAT(checked_states(open()), ElementsAre(true));
}

TEST_F(Placing, ACopyThatRottedIsMendedBeforeTheOtherGoes) {
  place({{"a", 1}, {"b", 1}}, 2);
  damage_expert(folder_on("a") / kDataName, 0);
  place({{"a", 1}, {"b", 1}}, 2, true);
  EXPECT_EQ(first_wrong_home(open()), "");
  damage_expert(folder_on("a") / kDataName, 0);
  place({{"a", 1}});
  expect_sound();
  damage_expert(folder_on("a") / kDataName, 0);
  EXPECT_THAT(place_error({{"c", 1}}), HasSubstr("expert 5 of layer 2 is damaged"));
}

TEST_F(Placing, AShardThatDiffersFromItsChecksumsIsNeitherPlacedNorRemoved) {
  index_shards(root, disk);
  damage_expert(expert_shard_);
  EXPECT_THAT(place_error(three_), HasSubstr("expert 5 of layer 2 is damaged"));
  damage_expert(expert_shard_);
  place(three_);
  damage_expert(expert_shard_);
  EXPECT_THAT(error_of([&] { restore_shards(request({}), disk); }), HasSubstr("differs from what was placed"));
  EXPECT_THAT(place_error(three_, 1, true), HasSubstr("the shard is kept"));
  EXPECT_FALSE(is_absent(expert_shard_));
}

TEST_F(Placing, NothingIsFreedOrReusedUnderARunningModel) {
  {
    const StoredModel on_shards = open();
    EXPECT_FALSE(place(three_, 1, true));
    EXPECT_TRUE(has_original_shards());
  }
  EXPECT_TRUE(place(three_, 1, true));
  {
    const StoredModel running = open();
    EXPECT_FALSE(place({{"a", 1}, {"b", 9}}));
    EXPECT_FALSE(place({{"a", 9}, {"b", 1}}));
    EXPECT_EQ(first_wrong_home(running), "");
  }
  disk.data_bytes_written = 0;
  EXPECT_TRUE(place({{"a", 9}, {"b", 1}}));
  EXPECT_EQ(disk.data_bytes_written, 0U);
  expect_sound();
}

TEST_F(Placing, OnlyOneWriterAtATime) {
  const File lock = lock_for_writing(root);
  EXPECT_THAT(place_error(three_), HasSubstr("another millrace place"));
  EXPECT_THAT(error_of([&] { index_shards(root, disk); }), HasSubstr("another millrace place"));
}

TEST_F(Placing, TwoModelsShareDrives) {
  place(three_, 1, true);
  const Path first = std::exchange(root, at("home/second"));
  write_small_model(root, 2);
  write_small_model(at("other"), 2);
  place(three_, 2, true);
  place({{"a", 1}});
  EXPECT_EQ(first_wrong_home(open(), at("other")), "");
  root = first;
  expect_sound();
}

TEST_F(Placing, MendsALostLabelAndAShortDataFile) {
  place(three_, 2, true);
  flip_bit(folder_on("a") / kLabelName, 15);
  fs::resize_file(folder_on("b") / kDataName, 10 * kPageBytes + 7);
  place(three_);
  EXPECT_THAT(notices, Contains(HasSubstr("has lost")));
  expect_sound();
  EXPECT_THAT(home_counts(open()), ElementsAre(2));
}

TEST_F(Placing, RefusesDrivesThatMakeNoSense) {
  EXPECT_THAT(place_error({{"unmounted", 1}}), HasSubstr("is not a folder"));
  EXPECT_THAT(place_error({{"a", 1}, {"b/../a", 1}}), HasSubstr("given twice"));
  EXPECT_THAT(place_error({{"a", 1}}, 1.5), HasSubstr("need more drives"));
  place({{"a", 1}});
  fs::copy(at("a"), at("b"), fs::copy_options::recursive);
  EXPECT_THAT(place_error({{"a", 1}, {"b", 1}}), HasSubstr("the same drive's folder"));
}

}  // namespace
}  // namespace millrace
