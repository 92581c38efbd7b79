#include <cstring>

#include "base/checksum.h"
#include "install/placement/planner.h"
#include "install/placement/reservation.h"
#include "install/placement/rig.h"
#include "measure/emulation/emulated_drive.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/shard_folder.h"
#include "storage/formats/manifest.h"
#include "storage/inventory/drive_search.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

class Opening : public ::testing::Test, protected Rig {
 protected:
  Path at(const Path& name) const { return *this / name; }
  static std::string shard(size_t index) { return ShardFolder(original_model()).find().present.at(index); }
  void copy_shard(size_t index, const std::string& drive) const {
    fs::copy_file(original_model() / shard(index), at(drive) / shard(index));
  }
  std::string open_error(const std::vector<Path>& mirrors = {}) {
    return error_of([&] { open(mirrors); });
  }
  void replace_with_other_weights() const {
    write_small_model(at("other"), 2);
    fs::copy(at("other"), root, fs::copy_options::overwrite_existing | fs::copy_options::recursive);
  }

  const Rates three_ = {{"a", 3}, {"b", 2}, {"c", 1}};
};

// Changes a byte of a record and gives it a right checksum again.
void rewrite_byte(const Path& path, size_t offset, char value) {
  std::string bytes = read_bytes(path);
  bytes.at(offset) = value;
  const uint64_t checksum = checksum_of(bytes_of(bytes).first(bytes.size() - sizeof checksum));
  std::memcpy(&bytes[bytes.size() - sizeof checksum], &checksum, sizeof checksum);
  write_bytes(path, bytes);
}

TEST_F(Opening, ShardsGetRecordedChecksumsFromIndex) {
  EXPECT_THAT(checked_states(open()), ElementsAre(false));
  EXPECT_THAT(notices, ElementsAre());
  EXPECT_GT(index_shards(root, disk), 0U);
  const StoredModel model = open();
  EXPECT_THAT(notices, ElementsAre());
  EXPECT_THAT(checked_states(model), ElementsAre(true));
  EXPECT_EQ(first_wrong_home(model), "");
  EXPECT_EQ(index_shards(root, disk), 0U);
}

TEST_F(Opening, ADamagedTableIsNamedAndNotUsed) {
  index_shards(root, disk);
  flip_bit(root / kChecksumTableName, 200);
  EXPECT_THAT(checked_states(open()), ElementsAre(false));
  EXPECT_THAT(notices, ElementsAre(HasSubstr("millrace.checksums' is damaged, so it is not used")));
  index_shards(root, disk);
  EXPECT_THAT(checked_states(open()), ElementsAre(true));
}

TEST_F(Opening, ATableOfOtherWeightsIsStale) {
  index_shards(root, disk);
  replace_with_other_weights();
  EXPECT_THAT(checked_states(open()), ElementsAre(false));
  EXPECT_THAT(notices, ElementsAre(HasSubstr("is stale")));
}

TEST_F(Opening, DamagedShardsDoNotTurnCheckingOff) {
  index_shards(root, disk);
  write_small_model(at("other"), 2);
  fs::copy_file(at("other") / shard(0), root / shard(0), fs::copy_options::overwrite_existing);
  EXPECT_THAT(checked_states(open()), ElementsAre(true));

  const Catalogue catalogue = open().catalogue;
  const ExtentGrid grid(catalogue);
  for (const ShardSegment& segment : grid.segments()) {
    if (segment.kind == ShardSegment::Kind::kFiller) continue;
    const Path path = root / catalogue.shards[segment.range.shard].file_name;
    write_bytes(
        path, read_bytes(path).replace(segment.range.offset, segment.range.size_bytes, segment.range.size_bytes, '\0'));
  }
  EXPECT_THAT(checked_states(open()), ElementsAre(true));
}

TEST_F(Opening, WeightsThatOverlapOrPassTheirShardsEndGetNoExtents) {
  const auto error_after = [whole = open().catalogue](const auto& change) {
    Catalogue catalogue = whole;
    change(catalogue.trunk.begin()->second.range, catalogue);
    return error_of([&] { return ExtentGrid(catalogue).size(); });
  };
  EXPECT_THAT(error_after([](ShardRange& range, Catalogue& all) { range = all.trunk.rbegin()->second.range; }),
              HasSubstr("overlap or pass its end"));
  EXPECT_THAT(error_after([](ShardRange& range, Catalogue& all) { range.offset = all.shards[range.shard].size_bytes; }),
              HasSubstr("overlap or pass its end"));
}

TEST_F(Opening, MirrorsAreFurtherHomesAndBadCopiesAreLeftOut) {
  index_shards(root, disk);
  fs::copy(original_model(), at("a"));
  for (const size_t index : {1, 2, 3}) copy_shard(index, "b");
  fs::resize_file(at("b") / shard(2), fs::file_size(at("b") / shard(2)) - 1);
  flip_bit(at("b") / shard(3), 30);
  const StoredModel model = open({at("a"), at("b")});
  EXPECT_THAT(notices, ElementsAre(AllOf(HasSubstr(shard(2)), HasSubstr("bytes, not")),
                                   AllOf(HasSubstr(shard(3)), HasSubstr("another header"))));
  EXPECT_THAT(home_counts(model), ElementsAre(2, 3));
  EXPECT_EQ(model.map->drives().size(), 3U);
  EXPECT_EQ(first_wrong_home(model), "");
}

TEST_F(Opening, AMirrorWithNoUsableShardIsAnError) {
  EXPECT_THAT(open_error({at("a")}), HasSubstr("no usable copy"));
  EXPECT_THAT(open_error({at("nowhere")}), HasSubstr("nowhere"));
  write_small_model(at("other"), 2);
  EXPECT_THAT(open_error({at("other")}), HasSubstr("other weights"));
}

TEST_F(Opening, ShardsOnlyStandInForALostDrive) {
  place(three_);
  EXPECT_EQ(open().map->drives().size(), 3U);
  EXPECT_THAT(home_counts(open({root})), ElementsAre(2));
  fs::remove_all(at("b"));
  const StoredModel model = open();
  EXPECT_THAT(notices, ElementsAre(HasSubstr("/b' is missing")));
  EXPECT_THAT(home_counts(model), ElementsAre(1));
  EXPECT_THAT(checked_states(model), ElementsAre(true));
  EXPECT_EQ(first_wrong_home(model), "");
}

TEST_F(Opening, TwoCopiesSurviveTheLossOfAnyDriveAndOfTheModelsFolder) {
  place(three_, 2, true);
  for (const auto& [drive, rate] : three_) {
    fs::rename(at(drive), at("unplugged"));
    EXPECT_EQ(first_wrong_home(open()), "");
    EXPECT_THAT(notices, ElementsAre(HasSubstr(drive + "' is missing")));
    fs::rename(at("unplugged"), at(drive));
  }
  fs::resize_file(folder_on("a") / kDataName, kPageBytes);
  root = folder_on("c");
  fs::remove_all(at("home"));
  EXPECT_EQ(first_wrong_home(open()), "");
  EXPECT_THAT(notices, ElementsAre(HasSubstr("/a' has lost a part")));
  EXPECT_THAT(error_of([&] { place(three_); }), HasSubstr("is a drive's folder"));
}

TEST_F(Opening, ALostOnlyHomeIsAnErrorThatNamesTheDriveAndTheWeight) {
  place(three_, 1, true);
  fs::remove_all(at("b"));
  EXPECT_THAT(open_error(), AllOf(HasSubstr("/b' is missing"), HasSubstr("tensor 'language_model.")));
  EXPECT_THAT(error_of([&] { place({{"a", 1}, {"c", 1}}); }), HasSubstr("/b' is missing"));
  EXPECT_EQ(first_wrong_home(open({original_model()})), "");
}

TEST_F(Opening, SwappedAndRemountedDrivesAreFound) {
  fs::create_directory(at("c/models"));
  place({{"a", 3}, {"b", 1}, {"c/models", 2}}, 1, true);
  fs::rename(at("a"), at("spare"));
  fs::rename(at("b"), at("a"));
  fs::rename(at("spare"), at("b"));
  const StoredModel model = open();
  EXPECT_EQ(first_wrong_home(model), "");
  EXPECT_EQ(model.map->drives()[0].name, at("b"));
  EXPECT_EQ(model.map->drives()[0].bytes_per_second, 3e9);

  fs::rename(at("c"), at("d/volume"));
  const auto mounts = [&] { return std::vector{at("e"), at("d/volume")}; };
  std::vector<Path> found;
  for (const auto& drive : find_drives(manifest(), root, {}, mounts)) found.push_back(drive.value().path);
  EXPECT_THAT(found, ElementsAre(at("b"), at("a"), at("d/volume/models")));
  EXPECT_THAT(mount_points(), ::testing::Not(::testing::Contains(Path("/proc"))));
}

TEST_F(Opening, AManifestThatCannotBeTrustedIsRefused) {
  place({{"a", 1}}, 1, true);
  const Path path = root / kManifestName;
  const std::string sound = read_bytes(path);
  rewrite_byte(path, 8, 2);
  EXPECT_THAT(open_error(), AllOf(HasSubstr("version 2"), HasSubstr("upgrade")));
  write_bytes(path, sound);
  constexpr size_t kLastExtentAndChecksumBytes = 21 + 8;
  rewrite_byte(path, sound.size() - kLastExtentAndChecksumBytes, 7);
  EXPECT_THAT(open_error(), AllOf(HasSubstr("codec 7"), HasSubstr("upgrade")));
  for (size_t offset = 12; offset < sound.size(); offset += 499) {
    write_bytes(path, sound);
    flip_bit(path, offset);
    EXPECT_THAT(open_error(), HasSubstr("damaged, and a drive has a spare"));
    write_bytes(path, sound.substr(0, offset));
    EXPECT_THAT(open_error(), HasSubstr("damaged, and a drive has a spare"));
  }
}

TEST_F(Opening, APlacementMustFitTheConfig) {
  place(three_, 1, true);
  std::string config = read_bytes(root / "config.json");
  write_bytes(root / "config.json", config.replace(config.find(": 40"), 4, ": 48"));
  EXPECT_THAT(open_error(), HasSubstr("describes another model"));
}

TEST_F(Opening, APlacementOfOtherWeightsIsNotUsed) {
  place(three_);
  replace_with_other_weights();
  EXPECT_EQ(first_wrong_home(open(), at("other")), "");
  EXPECT_THAT(notices, ElementsAre(HasSubstr("is stale")));
  EXPECT_THAT(error_of([&] { place(three_); }), HasSubstr("other weights than were placed"));
}

TEST_F(Opening, AnOldCopyOfTheFolderIsRefused) {
  place(three_, 1, true);
  fs::copy(root, at("copy"));
  place({{"a", 1}, {"b", 5}});
  root = at("copy");
  EXPECT_THAT(open_error(), HasSubstr("out of date"));
  EXPECT_THAT(error_of([&] { place(three_); }), HasSubstr("out of date"));
}

TEST_F(Opening, EmulatedStripingHasThePlannersDrivesAndTheRealBytes) {
  StoredModel model = open();
  uint64_t read_bytes = 0;
  const std::vector rates = {13.6e9, 7.1e9, 5.7e9};
  model.map = emulate_striping(model, rates, 2, [&](uint64_t done, uint64_t) { read_bytes = done; });
  EXPECT_GT(read_bytes, 0U);
  EXPECT_EQ(model.map->drives()[2].name, "emulated drive 3");
  EXPECT_EQ(model.map->drives()[2].bytes_per_second, 5.7e9);
  const ExtentGrid grid(model.catalogue);
  const std::vector<DriveSet> planned = plan_homes(grid, std::vector<PlanDrive>{{13.6e9}, {7.1e9}, {5.7e9}}, 2);
  const HostMemory buffer = make_extent_buffer();
  grid.for_each([&](size_t index, const ShardRange& range) {
    if (grid.segment_of(index).kind == ShardSegment::Kind::kFiller) return;
    const Extent extent = model.map->extents_of(range).at(0);
    EXPECT_EQ(only_drive(extent.homes.at(0).drive) | only_drive(extent.homes.at(1).drive), planned[index]);
    EXPECT_EQ(extent.homes[1].offset, range.offset);
    EXPECT_EQ(extent.checksum, try_checksum(*extent.homes[1].file, range.offset, range.size_bytes, buffer));
  });
}

// These files were written once, and must open in every later release.
TEST(StoredSamples, VersionOneOpensAndGivesBackItsShards) {
  const Path samples = golden_path("").parent_path().parent_path() / "formats" / "placement-1";
  const TemporaryFolder copy;
  fs::copy(samples, copy.path(), fs::copy_options::recursive);
  for (const char* name : {"indexed", "moved"}) {
    const StoredModel model =
        open_stored_model(copy / name, {.notice = [](const std::string& line) { ADD_FAILURE() << line; }});
    EXPECT_THAT(checked_states(model), ElementsAre(true));
    EXPECT_EQ(first_wrong_home(model, samples / "indexed"), "");
  }
  DiskAccess disk;
  restore_shards({.model_root = copy / "moved"}, disk);
  for (const std::string& name : list_folder(samples / "indexed")) {
    EXPECT_TRUE(read_bytes(copy / "moved" / name) == read_bytes(samples / "indexed" / name)) << name;
  }
}

TEST(StoredSamples, AnOwnerOfVersionOneAndAReservationOfVersionTwoOpen) {
  const TemporaryFolder copy;
  fs::copy(golden_path("../formats/placement-1"), copy.path(), fs::copy_options::recursive);
  fs::copy(golden_path("../formats/reservation-2"), copy / "moved", fs::copy_options::recursive);
  fs::copy(golden_path("../formats/owner-1"), copy / "moved");
  DiskAccess disk;
  const PlacementFiles files(copy / "moved", {}, disk, {});
  const Owner owner = read_owner(files.root, files.manifest.id).value();
  EXPECT_EQ(owner.root, "/models/moved");
  EXPECT_THAT(owner.drives, ElementsAre("/models/a", "/models/b"));
  EXPECT_THAT(owner.shard_stamps, ElementsAre(0, 7));
  EXPECT_TRUE(files.drives.at(0).is_own());

  const Reservation::Extents extents = Reservation(files, 0).extents();
  ASSERT_EQ(extents.size(), 1U);
  EXPECT_EQ(extents.at(1).checksum, 99U);
  EXPECT_EQ(extents.at(1).homes.at(1).page, 5U);
}

TEST(StoredSamples, AReservationOfVersionOneGoesOn) {
  const TemporaryFolder copy;
  fs::copy(golden_path("../formats/placement-1"), copy.path(), fs::copy_options::recursive);
  fs::copy(golden_path("../formats/reservation-1"), copy / "moved", fs::copy_options::recursive);
  // That version grew the data files first.
  for (const char* drive : {"a", "b"})
    fs::resize_file(copy / drive / list_folder(copy / drive).at(0) / kDataName, kMiB);
  DiskAccess disk;
  const PlacementFiles files(copy / "moved", {}, disk, [](const std::string&) {});
  const Reservation reservation(files, 0);
  ASSERT_EQ(reservation.extents().size(), 1U);
  EXPECT_EQ(reservation.extents().at(0).homes.at(0).page, 40U);
  EXPECT_GT(reservation.unwritten_bytes(), 0U);
}

}  // namespace
}  // namespace millrace
