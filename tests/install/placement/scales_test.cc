#include "base/checksum.h"
#include "install/placement/drive_space.h"
#include "install/placement/rig.h"
#include "measure/emulation/emulated_drive.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/formats/manifest.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

class Scales : public ::testing::Test, protected Rig {
 protected:
  Scales() : Rig(wide_model()) {}

  ScalePacking pack() { return set_scales(ScaleForm::kPacked); }
  ScalePacking undo() { return set_scales(ScaleForm::kPlain); }
  void expect_sound() {
    EXPECT_EQ(first_wrong_home(open(), original), "");
    EXPECT_THAT(notices, ElementsAre());
    expect_tidy_after_packing();
  }

  std::vector<size_t> packed_extents(const ShardRange& expert) const {
    const PackedSizes packed = manifest().packed;
    std::vector<size_t> extents;
    for (IndexRange left = grid_.extents_of(expert); left.size() > 0; ++left.first) {
      if (packed[left.first] > 0) extents.push_back(left.first);
    }
    return extents;
  }

  // In the first packed extent of `expert_`, this far from its end.
  void damage_packed_copy(size_t drive, uint64_t bytes_from_end) const {
    const Manifest placed = manifest();
    const size_t extent = packed_extents(expert_).at(0);
    const ShardRange stored = placed.stored_range(extent);
    flip_bit(drive_folder(placed.drives[drive].path, placed.id) / kDataName,
             home_offset(placed.drives[drive].pages[extent], stored) + stored.size_bytes - bytes_from_end);
  }

  // Reads `expert_` as a pass does, expects the shard's bytes, and returns how many the drives gave.
  uint64_t fetch_expert(const StoredModel& model) {
    const Cancellation cancellation;
    ReadScheduler scheduler(*model.map, make_drives(*model.map), cancellation);
    const BufferPool buffers(ReadScheduler::buffer_bytes_for(expert_.size_bytes));
    const std::string shard = read_bytes(original / catalogue_.shards[expert_.shard].file_name);
    EXPECT_EQ(checksum_of(scheduler.finish(scheduler.start(expert_, "the expert", buffers)).bytes),
              checksum_of(bytes_of(shard).subspan(expert_.offset, expert_.size_bytes)));
    uint64_t bytes = 0;
    for (const DriveCounters& drive : scheduler.drive_counters()) bytes += drive.bytes_read;
    return bytes;
  }

  const Rates two_ = {{"a", 3}, {"b", 1}};
  const Catalogue catalogue_ = read_catalogue(root, read_config(root));
  const ExtentGrid grid_{catalogue_};
  const ShardRange expert_ = catalogue_.experts[1][2];
};

TEST_F(Scales, PackingReadsFewerBytesAndUndoingGivesTheSameAsBefore) {
  place(two_, 1, true);
  const uint64_t plain_read_bytes = fetch_expert(open());
  const ScalePacking packing = pack();
  expect_sound();
  EXPECT_LT(packing.stored_expert_bytes, packing.plain_expert_bytes * 98 / 100);
  const uint64_t stored_bytes = manifest().bytes_on(0) + manifest().bytes_on(1);
  EXPECT_EQ(grid_.total_bytes() - stored_bytes, packing.plain_expert_bytes - packing.stored_expert_bytes);
  EXPECT_NEAR(manifest().bytes_on(0), 0.75 * stored_bytes, 2.0 * grid_.extent_bytes());
  const uint64_t packed_read_bytes = fetch_expert(open());
  EXPECT_LE(packed_read_bytes + packed_extents(expert_).size() * kPageBytes, plain_read_bytes);
  EXPECT_LT(packed_read_bytes, plain_read_bytes);

  StoredModel emulated = open();
  emulated.map = emulate_striping(emulated, std::vector{2e9, 1e9, 1e9}, 1, {});
  EXPECT_EQ(fetch_expert(emulated), packed_read_bytes);
  emulated = {};

  EXPECT_EQ(undo().stored_expert_bytes, packing.plain_expert_bytes);
  expect_sound();
  EXPECT_TRUE(manifest().packed == PackedSizes());
  EXPECT_EQ(fetch_expert(open()), plain_read_bytes);
}

TEST_F(Scales, TheSameCommandAgainChangesNothing) {
  place(two_);
  const uint64_t stored_bytes = pack().stored_expert_bytes;
  disk.changes = 0;
  EXPECT_EQ(pack().stored_expert_bytes, stored_bytes);
  place(two_);
  EXPECT_EQ(disk.changes, 0U);
}

TEST_F(Scales, AnExpertThatDoesNotShrinkStaysRaw) {
  const Path shard = root / catalogue_.shards[expert_.shard].file_name;
  std::string bytes = read_bytes(shard);
  Random random(1);
  for (char& byte : std::span(bytes).subspan(expert_.offset, expert_.size_bytes)) {
    byte = static_cast<char>(random.next());
  }
  write_bytes(shard, bytes);
  place(two_);
  pack();
  EXPECT_THAT(packed_extents(expert_), ElementsAre());
  EXPECT_FALSE(packed_extents(catalogue_.experts[1][0]).empty());
  EXPECT_EQ(first_wrong_home(open(), root), "");
}

TEST_F(Scales, PlacingAgainKeepsThemPackedAndRestoringGivesTheShards) {
  place(two_);
  pack();
  const PackedSizes packed = manifest().packed;
  // Its extents come from the shards.
  fs::remove_all(folder_on("a"));
  EXPECT_EQ(first_wrong_home(open(), original), "");
  place({{"b", 1}, {"c", 1}, {"d", 2}}, 2, true);
  expect_sound();
  EXPECT_TRUE(manifest().packed == packed);
  EXPECT_EQ(plan.model_bytes, packed.room_for(grid_));
  restore_shards(request({}), disk);
  EXPECT_TRUE(has_original_shards());
}

TEST_F(Scales, SpaceComesBackWithoutHolesToo) {
  disk.has_holes = false;
  place({{"a", 1}}, 1, true);
  // Such small batches put each packed extent into the gap of a longer one.
  PlaceRequest wish = request({});
  wish.batch_bytes = grid_.extent_bytes();
  set_scale_form(wish, ScaleForm::kPacked, disk);
  expect_sound();
  undo();
  expect_sound();
}

TEST(Compaction, ClosesEveryGapAndNeverWritesOverAnExtent) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Random random(seed);
    std::vector<ExtentPages> extents;
    uint64_t end_page = 0;
    uint64_t used_pages = 0;
    for (size_t left = 1 + random.below(40); left > 0; --left) {
      extents.push_back({extents.size(), {end_page + random.below(2) * random.below(4), 1 + random.below(8)}});
      end_page = extents.back().pages.end();
      used_pages += extents.back().pages.count;
    }
    const uint64_t round_pages = 8 + random.below(30);
    for (const std::vector<ExtentPages>& round : close_gaps(extents, round_pages)) {
      std::vector<ExtentPages> in_use = extents;
      for (const ExtentPages& move : round) {
        ASSERT_LT(move.pages.end(), end_page + round_pages + 8) << seed;
        for (const ExtentPages& other : in_use) {
          ASSERT_TRUE(move.pages.end() <= other.pages.first || other.pages.end() <= move.pages.first) << seed;
        }
        in_use.push_back(move);
        extents[move.extent] = move;
      }
    }
    for (const ExtentPages& extent : extents) ASSERT_LE(extent.pages.end(), used_pages) << seed;
  }
}

TEST_F(Scales, ADamagedCopyIsNeverUsed) {
  place(two_, 2, true);
  pack();
  // Each field of the trailer, and what lies before it.
  for (const uint64_t bytes_from_end : {4, 8, 12, 16, 20, 21, 500}) {
    damage_packed_copy(0, bytes_from_end);
    fetch_expert(open());
    damage_packed_copy(1, bytes_from_end);
    if (bytes_from_end != 8 && bytes_from_end != 12) {  // Rows with equal bases may be cut anywhere.
      EXPECT_THAT(error_of([&] { fetch_expert(open()); }), AllOf(HasSubstr("the expert"), HasSubstr("checksum")));
    }
    for (const size_t drive : {0, 1}) damage_packed_copy(drive, bytes_from_end);
  }
  for (const size_t drive : {0, 1}) damage_packed_copy(drive, 500);
  fetch_expert(open({original}));
  EXPECT_THAT(error_of([&] { undo(); }), HasSubstr("expert 2 of layer 1 is damaged"));
  damage_packed_copy(1, 500);
  undo();
  expect_sound();
}

TEST_F(Scales, ARunningModelKeepsItsCopies) {
  place(two_, 1, true);
  {
    const StoredModel running = open();
    EXPECT_FALSE(pack().is_freed);
    EXPECT_EQ(first_wrong_home(running, original), "");
    EXPECT_EQ(first_wrong_home(open(), original), "");
  }
  EXPECT_TRUE(pack().is_freed);
  expect_sound();
}

TEST_F(Scales, PackingNeedsLittleRoomAndUndoingSaysWhenItLacksSome) {
  place({{"a", 1}}, 1, true);
  disk.capacities["a"] = allocated_bytes(*this / "a") + 6 * grid_.extent_bytes();
  pack();
  expect_sound();
  disk.capacities["a"] = allocated_bytes(*this / "a") + grid_.extent_bytes();
  EXPECT_THAT(error_of([&] { undo(); }), HasSubstr("; "));
  EXPECT_EQ(first_wrong_home(open(), original), "");
  disk.capacities.clear();
  undo();
  expect_sound();
}

TEST_F(Scales, NeedAWholePlacementOfTheirOwn) {
  EXPECT_FALSE(set_scale_form(request({}), ScaleForm::kPacked, disk).has_value());
  EXPECT_EQ(list_folder(root), list_folder(original));
  place(two_);
  {
    const File lock = lock_for_writing(root);
    EXPECT_THAT(error_of([&] { pack(); }), HasSubstr("is at work"));
  }
  fs::resize_file(folder_on("b") / kDataName, kPageBytes);
  EXPECT_THAT(error_of([&] { pack(); }), HasSubstr("run millrace place again first"));
  fs::remove_all(folder_on("b"));
  EXPECT_THAT(error_of([&] { pack(); }), HasSubstr("/b' is missing"));
}

}  // namespace
}  // namespace millrace
