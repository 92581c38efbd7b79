#include <array>

#include "compute/packed_bf16.h"
#include "install/packing/pack_trunk.h"
#include "install/placement/rig.h"
#include "measure/emulation/emulated_drive.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/pack_file.h"
#include "storage/formats/usage_counts.h"
#include "storage/reading/packed_model.h"
#include "storage/reading/range_reader.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using Fault = FaultyDisk::Fault;
using ::testing::IsEmpty;

constexpr size_t kPacks = 10;
const std::string kHead(kHeadTensor);

std::string read_range(const WeightMap& map, const ShardRange& range) {
  ReadScheduler scheduler(map, make_drives(map), Cancellation::never());
  const BufferPool buffers(ReadScheduler::buffer_bytes_for(range.size_bytes + 2 * kPageBytes));
  const Landed landed = scheduler.finish(scheduler.start(range, "a tensor", buffers));
  return {reinterpret_cast<const char*>(landed.bytes.data()), landed.bytes.size()};
}

// The first packed matrix that does not unpack to the bytes in `original`, or nothing.
std::string first_wrong_matrix(const StoredModel& model, const Path& original) {
  const Catalogue shipped = read_catalogue(original, model.config);
  ReadScheduler scheduler(*model.map, make_drives(*model.map), Cancellation::never());
  RangeReader reader(scheduler);
  for (const auto& [name, tensor] : model.catalogue.trunk) {
    if (tensor.form != MatrixForm::kPacked) continue;
    std::vector<std::byte> packed;
    const NamedRange range{tensor.range, name};
    reader.read({&range, 1},
                [&](size_t, uint64_t, auto bytes) { packed.insert(packed.end(), bytes.begin(), bytes.end()); });
    const ShardRange& source = shipped.trunk.at(name).range;
    std::vector<std::byte> expected(source.size_bytes);
    File::open(original / shipped.shards[source.shard].file_name).read_at(source.offset, expected);
    std::vector<std::byte> unpacked(source.size_bytes);
    unpack_bf16(Matrix::over(WeightFormat::kPackedBf16, tensor.shape[0], tensor.shape[1], packed.data()), unpacked);
    if (unpacked != expected) return name;
  }
  return {};
}

size_t packs_in(const StoredModel& model) {
  return static_cast<size_t>(std::count_if(model.catalogue.shards.begin(), model.catalogue.shards.end(),
                                           [](const Shard& shard) { return shard.file_name.ends_with(kPackSuffix); }));
}

// The rig, with the tiny golden checkpoint, since its rows are whole groups.
class PackRig : public Rig {
 public:
  PackRig() {
    fs::remove_all(root);
    fs::copy(golden_path("tiny"), root);
    index_shards(root, disk);
  }

  PackRequest pack_request(MatrixForm form = MatrixForm::kPacked) {
    notices.clear();
    return {root, form, no_progress, [this](const std::string& line) { notices.push_back(line); }, 2};
  }
  TrunkPacking pack(MatrixForm form = MatrixForm::kPacked) { return pack_trunk(pack_request(form), disk); }
  Path head_pack() const { return root / kPackFolderName / "bf16-head.pack"; }

  void expect_all_packed() {
    const StoredModel model = open();
    EXPECT_THAT(notices, IsEmpty());
    EXPECT_EQ(packs_in(model), kPacks);
    EXPECT_EQ(first_wrong_matrix(model, golden_path("tiny")), "");
  }

  // Returns the shard.
  Path overwrite_head(uint64_t offset, std::string_view bytes) const {
    const Catalogue catalogue = read_catalogue(root, read_config(root));
    const ShardRange& range = catalogue.trunk.at(kHead).range;
    Path shard = root / catalogue.shards[range.shard].file_name;
    write_bytes(shard, read_bytes(shard).replace(range.offset + offset, bytes.size(), bytes));
    return shard;
  }
};

class Packs : public testing::Test, protected PackRig {};

TEST_F(Packs, HoldEveryMatrixButTheEmbeddingAndTheLatentExpansion) {
  const Path usage_path = default_usage_path(read_config(root), open().catalogue);
  const TrunkPacking packing = pack();
  EXPECT_EQ(packing.packs_written, kPacks);
  expect_all_packed();
  const StoredModel model = open();
  uint64_t stored_bytes = 0;
  for (const auto& [name, tensor] : model.catalogue.trunk) {
    const bool is_multiplied = tensor.shape.size() == 2 && tensor.shape[0] > 1 && name != kEmbeddingTensor;
    EXPECT_EQ(tensor.form == MatrixForm::kPacked, is_multiplied && name.find("kv_b") == std::string::npos) << name;
    stored_bytes += name == kEmbeddingTensor ? 0 : tensor.range.size_bytes;
  }
  EXPECT_EQ(packing.stored_bytes, stored_bytes);
  EXPECT_EQ(default_usage_path(model.config, model.catalogue), usage_path);

  const size_t changes = disk.changes;
  EXPECT_EQ(pack().stored_bytes, stored_bytes);
  EXPECT_EQ(disk.changes, changes);
}

TEST_F(Packs, ChangeNoBitOfTheLogitsOnAnyBackend) {
  // Subnormals, zeros and an outlier.
  overwrite_head(6, std::string_view("\x01\x00\x00\x80\x7f\x80\x00\x47", 8));
  fs::remove(root / kChecksumTableName);
  const Tokens tokens = {5, 99, 300, 7, 8, 41, 2, 3, 4, 400, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26};
  const auto logits_on = [&](const BackendKind& kind) {
    LoadedModel model(root, kind, 2);
    Sequence sequence = model.new_sequence();
    Table logits = model.feed(sequence, tokens);
    append(logits, model.feed(sequence, {1}));
    return logits;
  };
  std::vector<Table> shipped;
  for (const BackendKind& kind : backend_kinds()) shipped.push_back(logits_on(kind));
  pack();
  ASSERT_EQ(open().catalogue.trunk.at(kHead).form, MatrixForm::kPacked);
  for (size_t kind = 0; kind < shipped.size(); ++kind)
    EXPECT_TRUE(same_bits(logits_on(backend_kinds()[kind]), shipped[kind]));
}

TEST_F(Packs, LeaveAMatrixOfNoiseAsShipped) {
  Random random(1);
  const std::string name = layer_tensor_name(1, "self_attn.k_proj.weight");
  const Catalogue catalogue = open().catalogue;
  const ShardRange& range = catalogue.trunk.at(name).range;
  const Path shard = root / catalogue.shards[range.shard].file_name;
  std::string bytes = read_bytes(shard);
  std::generate_n(&bytes[range.offset], range.size_bytes, [&] { return static_cast<char>(random.next()); });
  write_bytes(shard, bytes);
  fs::remove(root / kChecksumTableName);
  EXPECT_EQ(pack().matrices_left_as_shipped, 1U);
  const StoredModel model = open();
  EXPECT_EQ(model.catalogue.trunk.at(name).form, MatrixForm::kShipped);
  EXPECT_EQ(packs_in(model), kPacks);
  EXPECT_EQ(first_wrong_matrix(model, root), "");
}

TEST_F(Packs, AreReadInPartsAlsoFromEmulatedDrives) {
  pack();
  const StoredModel model = open();
  const auto emulated = emulate_striping(model, std::array{2e9, 1e9}, 1, {});
  const ShardRange range = model.catalogue.trunk.at(layer_tensor_name(0, "mlp.up_proj.weight")).range;
  const std::string whole = read_range(*model.map, range);
  Random random(1);
  for (size_t trial = 0; trial < 20; ++trial) {
    const uint64_t offset = trial == 0 ? kPageBytes : random.below(whole.size());
    const ShardRange part{range.shard, range.offset + offset,
                          trial == 0 ? kPageBytes : 1 + random.below(whole.size() - offset)};
    EXPECT_TRUE(read_range(trial % 2 == 0 ? *model.map : *emulated, part) == whole.substr(offset, part.size_bytes));
    EXPECT_LT(model.map->extents_of(part).size(), trial == 0 ? 2 : part.size_bytes / kPageBytes + 3);
  }
}

TEST_F(Packs, FollowThePlacedDrives) {
  pack();
  place({{"a", 3}, {"b", 1}}, 1, true);
  expect_all_packed();
  EXPECT_EQ(pack().packs_written, kPacks);
  expect_all_packed();
  const StoredModel model = open();
  std::array<double, 2> bytes{};
  for (const auto& [name, tensor] : model.catalogue.trunk) {
    if (tensor.form == MatrixForm::kShipped) continue;
    for (const Extent& extent : model.map->extents_of(tensor.range))
      bytes.at(extent.homes.at(0).drive) += static_cast<double>(extent.size_bytes);
  }
  EXPECT_NEAR(bytes[0] / (bytes[0] + bytes[1]), 0.75, 0.02);
  EXPECT_TRUE(is_absent(root / kPackFolderName));
}

TEST_F(Packs, GoWithADriveThatLeaves) {
  place({{"a", 3}, {"b", 1}});
  pack();
  const Path left = folder_on("b");
  place({{"a", 3}, {"c", 2}});
  EXPECT_TRUE(is_absent(left));
  EXPECT_EQ(packs_in(open()), 0U);
  EXPECT_THAT(notices, ElementsAre(AllOf(HasSubstr("lacks 1 of its 2 parts"), HasSubstr("; run millrace pack"))));
  pack();
  expect_all_packed();
}

TEST_F(Packs, GoWhereThereIsRoom) {
  place({{"a", 3}, {"b", 1}});
  disk.capacities = {{"a", allocated_bytes(*this / "a") + 600'000},
                     {"b", allocated_bytes(*this / "b")},
                     {"home", allocated_bytes(*this / "home") + 600'000}};
  EXPECT_THAT(error_of([&] { pack(); }), AllOf(HasSubstr("the packs need up to"), HasSubstr("; free some space")));
  disk.capacities["home"] += 2'000'000;
  pack();
  expect_all_packed();
  EXPECT_GT(allocated_bytes(folder_on("a") / kPackFolderName), 400'000U);
  EXPECT_TRUE(is_absent(folder_on("b") / kPackFolderName));
}

TEST_F(Packs, InAMirrorAreFurtherHomes) {
  pack();
  fs::copy(root, *this / "a", fs::copy_options::recursive);
  flip_bit(head_pack(), kPageBytes);
  const StoredModel model = open({*this / "a"});
  EXPECT_EQ(model.map->extents_of(model.catalogue.trunk.at(kHead).range).front().homes.size(), 2U);
  EXPECT_EQ(first_wrong_matrix(model, root), "");
}

TEST_F(Packs, AreStaleAfterOneChangedByte) {
  for (const bool is_indexed_again : {false, true}) {
    pack();
    fs::remove(root / kChecksumTableName);
    const Path shard = overwrite_head(70'000, is_indexed_again ? "a" : "b");
    fs::last_write_time(shard, fs::last_write_time(shard) + std::chrono::seconds(1));
    if (is_indexed_again) index_shards(root, disk);
    const StoredModel model = open();
    EXPECT_EQ(model.catalogue.trunk.at(kHead).form, MatrixForm::kShipped);
    EXPECT_EQ(packs_in(model), kPacks - 1);
    EXPECT_THAT(notices.back(), AllOf(HasSubstr("bf16-head.pack' is stale"), HasSubstr("lm_head")));
  }
  EXPECT_EQ(pack().packs_written, 1U);
  EXPECT_EQ(first_wrong_matrix(open(), root), "");
}

TEST_F(Packs, AreStaleUnderOtherWeightsOfTheSameAge) {
  pack();
  fs::remove(root / kChecksumTableName);
  const Catalogue catalogue = open().catalogue;
  const auto time = fs::last_write_time(root / catalogue.shards[catalogue.trunk.at(kHead).range.shard].file_name);
  fs::last_write_time(overwrite_head(0, "other"), time);
  EXPECT_EQ(packs_in(open()), kPacks - 1);
}

TEST_F(Packs, OfAnotherModelOrLayerAreStale) {
  pack();
  fs::copy(root / kPackFolderName / "bf16-layer-001.pack", root / kPackFolderName / "bf16-layer-002.pack",
           fs::copy_options::overwrite_existing);
  EXPECT_EQ(packs_in(open()), kPacks - 1);
  EXPECT_THAT(notices, ElementsAre(HasSubstr("bf16-layer-002.pack' is stale: it holds other matrices")));
}

TEST_F(Packs, SurviveACopyThatChangesTheShardsTimes) {
  pack();
  const Path shard = overwrite_head(0, "");
  fs::last_write_time(shard, fs::last_write_time(shard) + std::chrono::seconds(1));
  EXPECT_EQ(packs_in(open()), kPacks);
  EXPECT_THAT(notices, ElementsAre(HasSubstr("each start reads them")));
  pack();
  expect_all_packed();
}

TEST_F(Packs, WithADamagedIndexAreNamedAndLeftOut) {
  pack();
  const std::string sound = read_bytes(head_pack());
  std::vector<std::string> variants = {"", sound.substr(0, 14), sound.substr(0, sound.size() - 1), sound + "\n"};
  for (size_t offset = 0; offset < 200; offset += 3) variants.emplace_back(sound)[offset] ^= 0x40;
  for (const std::string& variant : variants) {
    write_bytes(head_pack(), variant);
    EXPECT_EQ(packs_in(open()), kPacks - 1);
    EXPECT_THAT(notices, ElementsAre(HasSubstr("bf16-head.pack")));
  }
  EXPECT_EQ(pack().packs_written, 1U);
  EXPECT_TRUE(read_bytes(head_pack()) == sound);
}

TEST_F(Packs, OfALaterVersionSaySo) {
  pack();
  write_bytes(head_pack(), std::string("MILLPACK\2\0\0\0", 12) + std::string(100, '\xff'));
  open();
  EXPECT_THAT(notices, ElementsAre(HasSubstr("has format version 2")));
}

TEST_F(Packs, WithADamagedBlockFailTheReadUntilMadeAgain) {
  pack();
  flip_bit(head_pack(), 50'000);
  EXPECT_THROW(first_wrong_matrix(open(), root), DamagedPack);
  EXPECT_EQ(pack().packs_written, 1U);
  EXPECT_THAT(notices, ElementsAre(HasSubstr("bf16-head.pack' is damaged")));
  expect_all_packed();
}

TEST_F(Packs, AreNotMadeFromDamagedOriginalsNorDeletedWithoutAny) {
  const Path shard = overwrite_head(9000, "damage");
  EXPECT_THAT(error_of([&] { pack(); }), HasSubstr("fail the checksum"));
  EXPECT_EQ(list_folder(root / kPackFolderName).size(), kPacks - 1);
  fs::remove(shard);
  EXPECT_THAT(error_of([&] { remove_packs(pack_request(), disk); }), HasSubstr("is missing"));
  EXPECT_EQ(list_folder(root / kPackFolderName).size(), kPacks - 1);
}

TEST_F(Packs, Int8IsUsedOnlyOnRequestAndOnlyWhole) {
  const auto open_int8 = [&] { return open_stored_model(root, {.trunk_matrices = MatrixForm::kInt8}); };
  pack();
  EXPECT_THAT(error_of(open_int8), HasSubstr("; run millrace convert-spine-int8"));
  pack(MatrixForm::kInt8);
  expect_all_packed();
  remove_packs(pack_request(), disk);
  EXPECT_EQ(trunk_form(open().catalogue), MatrixForm::kShipped);
  const Catalogue catalogue = open_int8().catalogue;
  EXPECT_EQ(catalogue.trunk.at(kHead).form, MatrixForm::kInt8);
  EXPECT_EQ(catalogue.trunk.at(layer_tensor_name(1, "block_sparse_moe.gate.weight")).form, MatrixForm::kShipped);
  fs::remove(root / kPackFolderName / "int8-head.pack");
  EXPECT_THAT(error_of(open_int8), HasSubstr("only 9 of 10 packs"));
}

// Returns how many faults struck.
size_t pack_under_faults(uint64_t seed) {
  Random random(seed);
  PackRig rig;
  if (random.below(3) == 0) rig.pack();
  if (random.below(3) > 0) rig.place({{"a", 3}, {"b", 1}, {"c", 2}}, 1, true);
  size_t struck = 0;
  for (size_t attempt = 0; attempt < 4; ++attempt) {
    constexpr std::array kFaults = {Fault::kKill, Fault::kFull, Fault::kSilentDamage};
    rig.disk.arm(kFaults[random.below(kFaults.size())], random.next());
    try {
      if (random.below(5) == 0) remove_packs(rig.pack_request(), rig.disk);
      rig.pack();
    } catch (const Killed&) {
      EXPECT_TRUE(rig.disk.has_struck());
    } catch (const Error& error) {
      EXPECT_TRUE(rig.disk.has_struck()) << error.what();
      EXPECT_THAT(error.what(), HasSubstr("; "));
    }
    struck += rig.disk.has_struck() ? 1 : 0;
    EXPECT_EQ(first_wrong_matrix(rig.open(), golden_path("tiny")), "");
  }
  rig.disk.arm(Fault::kNone);
  rig.pack();
  rig.expect_all_packed();
  return struck;
}

TEST(PackFaults, NeverLeaveAWrongWeight) {
  size_t struck = 0;
  const size_t seeds = fault_seeds(20);
  for (uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    struck += pack_under_faults(seed);
  }
  EXPECT_GT(struck, seeds);
}

TEST_F(Packs, ResumeFromTheLastWholePack) {
  PackRequest request = pack_request();
  request.progress = [](const std::string&) -> ByteProgress {
    return [](uint64_t done_bytes, uint64_t total_bytes) {
      if (2 * done_bytes > total_bytes) throw Cancelled();
    };
  };
  EXPECT_THROW(pack_trunk(request, disk), Cancelled);
  const size_t made = packs_in(open());
  EXPECT_EQ(made, 4U);
  EXPECT_THAT(notices, ElementsAre(HasSubstr("only 4 of 10 packs are made")));
  EXPECT_EQ(pack().packs_written, kPacks - made);
  expect_all_packed();
}

// These files were written once, and must open in every later release.
TEST(StoredPacks, VersionOneOpens) {
  const Path samples = golden_path("").parent_path().parent_path() / "formats";
  const Path original = samples / "placement-1" / "indexed";
  const TemporaryFolder copy;
  fs::copy(original, copy.path());
  fs::copy(samples / "packs-1", copy / kPackFolderName);
  const StoredModel model = open_stored_model(copy.path());
  EXPECT_EQ(trunk_form(model.catalogue), MatrixForm::kPacked);
  EXPECT_EQ(first_wrong_matrix(model, original), "");
  const StoredModel int8 = open_stored_model(copy.path(), {.trunk_matrices = MatrixForm::kInt8});
  const TrunkTensor& head = int8.catalogue.trunk.at(kHead);
  EXPECT_EQ(read_range(*int8.map, head.range).size(), head.shape[0] * (head.shape[1] + sizeof(float)));
}

}  // namespace
}  // namespace millrace
