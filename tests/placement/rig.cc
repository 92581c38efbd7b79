#include "placement/rig.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base/checksum.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/shard_folder.h"
#include "checkpoint/synth.h"
#include "storage/placement/drive_folder.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// A rearrangement makes some hundreds of writes of data, and some dozens of other changes.
constexpr uint64_t kWritesPerFault = 500;
constexpr uint64_t kChangesPerFault = 90;

// In memory where possible, since hundreds of runs make small direct reads.
Path make_base() {
  std::string pattern =
      (::access("/dev/shm", W_OK) == 0 ? Path("/dev/shm") : fs::temp_directory_path()) / "millrace-test-XXXXXX";
  require(::mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
  return fs::canonical(pattern);
}

template <typename Visit>
void for_each_extent(const StoredModel& model, Visit visit) {
  const ExtentGrid grid(model.catalogue);
  for (const ShardSegment& segment : grid.segments()) {
    for (const Extent& extent : model.map->extents_of(segment.range)) visit(segment, extent);
  }
}

}  // namespace

void FaultyDisk::arm(Fault fault, uint64_t seed) {
  fault_ = fault;
  has_struck_ = false;
  random_ = Random(seed);
}

bool FaultyDisk::strikes(uint64_t one_in) {
  ++changes;
  if (has_struck_ || fault_ == Fault::kNone || random_.below(one_in) != 0) return false;
  return has_struck_ = true;
}

void FaultyDisk::act_out_fault(bool takes_space) {
  if (!has_struck_) return;
  if (fault_ == Fault::kFull && takes_space) fail("no space left on the device; free some space");
  if (fault_ != Fault::kKill) return;
  for (const auto& [path, writes] : std::exchange(unsynced_, {})) {
    if (is_absent(path) || random_.below(2) == 0) continue;
    const File file = File::open_for_update(path);
    const HostMemory zeros(kPageBytes);
    const std::string content = read_bytes(path);
    for (const auto& [offset, size] : writes) {
      // A page that was freed since is gone already.
      const bool still_exists = content.find_first_not_of('\0', offset) < offset + size;
      if (random_.below(2) == 0 && still_exists) file.write_at(offset, zeros.bytes());
    }
  }
  throw Killed();
}

void FaultyDisk::before_change(bool takes_space) {
  if (fault_ != Fault::kSilentDamage || has_struck_) {
    strikes(kChangesPerFault);
    act_out_fault(takes_space);
  }
}

uint64_t FaultyDisk::device(const Path& path) { return std::hash<std::string>()(volume_of(fs::canonical(path))); }

uint64_t FaultyDisk::free_bytes(const Path& folder) {
  const auto capacity = capacities.find(volume_of(folder));
  if (capacity == capacities.end()) return kGiB;
  return capacity->second - std::min(capacity->second, allocated_bytes(base_ / capacity->first));
}

void FaultyDisk::create_folder(const Path& path) {
  before_change(true);
  DiskAccess::create_folder(path);
}

File FaultyDisk::create(const Path& path) {
  before_change(true);
  unsynced_.erase(path);
  return DiskAccess::create(path);
}

File FaultyDisk::open_for_update(const Path& path) {
  before_change(is_absent(path));
  return DiskAccess::open_for_update(path);
}

void FaultyDisk::rename_unsynced(const Path& from, const Path& to) {
  before_change(false);
  DiskAccess::rename_unsynced(from, to);
  unsynced_[to] = std::exchange(unsynced_[from], {});
}

void FaultyDisk::remove(const Path& path) {
  before_change(false);
  DiskAccess::remove(path);
}

void FaultyDisk::write(const File& file, uint64_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  const bool is_data = file.path().filename() == kDataName;
  unsynced_[file.path()].emplace_back(offset, bytes.size());
  if (strikes(is_data ? kWritesPerFault : kChangesPerFault)) {
    // Torn: only a first part is right.
    const HostMemory torn(bytes.size());
    std::memset(torn.data(), 0x5a, bytes.size());
    std::memcpy(torn.data(), bytes.data(), random_.below(bytes.size()));
    DiskAccess::write(file, offset, torn.bytes());
  } else if (!has_struck_ || fault_ == Fault::kSilentDamage) {
    DiskAccess::write(file, offset, bytes);
  }
  act_out_fault(true);
  if (is_data) data_bytes_written += bytes.size();
}

void FaultyDisk::sync(const File& file) {
  before_change(false);
  unsynced_.erase(file.path());
  for (const auto& [volume, capacity] : capacities) EXPECT_LE(allocated_bytes(base_ / volume), capacity) << volume;
}

void FaultyDisk::resize(const File& file, uint64_t size_bytes) {
  before_change(size_bytes > file.size_bytes());
  DiskAccess::resize(file, size_bytes);
}

bool FaultyDisk::punch_hole(const File& file, uint64_t offset, uint64_t size_bytes) {
  if (fault_ != Fault::kSilentDamage && strikes(kWritesPerFault)) act_out_fault(false);
  return has_holes && DiskAccess::punch_hole(file, offset, size_bytes);
}

uint64_t allocated_bytes(const Path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) return 0;
  if (!S_ISDIR(status.st_mode)) return static_cast<uint64_t>(status.st_blocks) * 512;
  uint64_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(path)) bytes += allocated_bytes(entry.path());
  return bytes;
}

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

Rig::Rig(Path source) : base_(make_base()), original(std::move(source)), root(base_ / "home" / "model"), disk(base_) {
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
  return open_stored_model(root, mirrors, [this](const std::string& line) { notices.push_back(line); });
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
