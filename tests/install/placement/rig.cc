#include "install/placement/rig.h"

#include "base/checksum.h"
#include "measure/synth/synth.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/shard_folder.h"
#include "storage/formats/manifest.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

template <typename Visit>
void for_each_extent(const StoredModel& model, Visit visit) {
  const ExtentGrid grid(model.catalogue);
  for (const ShardSegment& segment : grid.segments()) {
    for (const Extent& extent : model.map->extents_of(segment.range)) visit(segment, extent);
  }
}

}  // namespace

void flip_bit(const Path& file, uint64_t offset) {
  std::string bytes = read_bytes(file);
  bytes.at(offset) ^= 1;
  write_bytes(file, bytes);
}

void write_small_model(const Path& folder, uint64_t seed, size_t expert_width, size_t layers, size_t experts) {
  ModelConfig config = resized_config(released_config(), layers, experts, kMinTokenizerVocabSize);
  config.stop_tokens = {0};
  config.hidden_width = 48;
  config.dense_inner_width = 40;
  config.kda.heads = 2;
  config.kda.head_width = 16;
  config.mla = {2, 24, 16, 16, 8, 16};
  config.moe.experts_per_token = 2;
  config.moe.latent_width = expert_width;
  config.moe.inner_width = expert_width;
  synthesize_checkpoint(folder, {config, seed});
}

const Path& original_model() {
  static const TemporaryFolder folder;
  static const Path model = (write_small_model(folder / "model", 1), folder / "model");
  return model;
}

const Path& wide_model() {
  static const TemporaryFolder folder;
  static const Path model = (write_small_model(folder / "model", 1, 640, 2, 4), folder / "model");
  return model;
}

Rig::Rig(Path source)
    : base_(make_fast_folder()), original(std::move(source)), root(base_ / "home" / "model"), disk(base_) {
  for (const char* name : {"home", "a", "b", "c", "d", "e"}) fs::create_directory(base_ / name);
  fs::copy(original, root);
}

Rig::~Rig() {
  std::error_code ignored;
  fs::remove_all(base_, ignored);
}

PlaceRequest Rig::request(const Rates& rates, std::optional<double> copies, bool move) {
  PlaceRequest request{.model_root = root, .copies = copies, .move = move};
  for (const auto& [name, rate] : rates) {
    request.drives.push_back({base_ / name, rate > 0 ? std::optional(rate * 1e9) : std::nullopt});
  }
  request.on_plan = [this](const PlanSummary& summary) { plan = summary; };
  request.notice = [this](const std::string& line) { notices.push_back(line); };
  request.usage_path = base_ / "usage";
  request.batch_bytes = 128 * kKiB;
  request.threads = 3;
  return request;
}

StoredModel Rig::open(const std::vector<Path>& mirrors) {
  notices.clear();
  return open_stored_model(root, {mirrors, [this](const std::string& line) { notices.push_back(line); }});
}

Path Rig::folder_on(const std::string& drive) const { return drive_folder(base_ / drive, manifest().id); }

size_t Rig::shards_present() const {
  size_t count = 0;
  for (const std::string& name : list_folder(root)) count += name.ends_with(".safetensors") ? 1 : 0;
  return count;
}

bool Rig::has_original_shards() const {
  const std::vector<std::string> names = ShardFolder(original).find().present;
  return std::all_of(names.begin(), names.end(), [&](const std::string& name) {
    return !is_absent(root / name) && read_bytes(root / name) == read_bytes(original / name);
  });
}

void Rig::expect_tidy(double gap_share) const {
  const Manifest placed = manifest();
  EXPECT_TRUE(placed.settled);
  std::set<Path> used;
  for (size_t drive = 0; drive < placed.drives.size(); ++drive) {
    const Path folder = drive_folder(placed.drives[drive].path, placed.id);
    used.insert(folder);
    // A file system needs blocks of its own for a file with many holes.
    EXPECT_LE((1 - gap_share) * allocated_bytes(folder / kDataName), placed.bytes_on(drive) + 2 * kPageBytes) << folder;
    EXPECT_EQ(read_bytes(folder / kManifestName), read_bytes(root / kManifestName));
  }
  for (const auto& entry : fs::recursive_directory_iterator(base_)) {
    EXPECT_NE(entry.path().extension(), ".partial") << entry.path();
    if (entry.path().filename() == drive_folder({}, placed.id)) {
      EXPECT_TRUE(used.contains(entry.path())) << entry.path();
    }
  }
}

std::string first_wrong_home(const StoredModel& model, const Path& original) {
  std::vector<std::string> shards;
  shards.reserve(model.catalogue.shards.size());
  for (const Shard& shard : model.catalogue.shards) shards.push_back(read_bytes(original / shard.file_name));
  const HostMemory buffer = make_extent_buffer();
  std::string wrong;
  for_each_extent(model, [&](const ShardSegment& segment, const Extent& extent) {
    const uint64_t right =
        checksum_of(bytes_of(shards[segment.range.shard]).subspan(extent.shard_offset, extent.size_bytes));
    bool is_right = !extent.homes.empty() && extent.checksum.value_or(right) == right;
    for (const Home& home : extent.homes) {
      is_right &= home.drive < model.map->drives().size() &&
                  home.offset % kPageBytes == extent.shard_offset % kPageBytes &&
                  try_checksum(*home.file, home.offset, extent.size_bytes, buffer, home.packed_bytes) == right;
    }
    if (!is_right && wrong.empty()) wrong = name_of(segment, model.catalogue);
  });
  return wrong;
}

std::set<size_t> home_counts(const StoredModel& model) {
  std::set<size_t> counts;
  for_each_extent(model, [&](const ShardSegment&, const Extent& extent) { counts.insert(extent.homes.size()); });
  return counts;
}

std::set<bool> checked_states(const StoredModel& model) {
  std::set<bool> states;
  for_each_extent(model,
                  [&](const ShardSegment&, const Extent& extent) { states.insert(extent.checksum.has_value()); });
  return states;
}

}  // namespace millrace
