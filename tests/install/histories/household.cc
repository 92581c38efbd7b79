#include "install/histories/household.h"

#include "base/checksum.h"
#include "storage/inventory/inventory.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

const Path& checkpoints() {
  static const TemporaryFolder folder;
  return folder.path();
}

Path write_released() {
  write_small_model(checkpoints() / "released", 1, 96, 3, 4);
  return checkpoints() / "released";
}

Path write_tuned() {
  Path tuned = checkpoints() / "tuned";
  fs::copy(released_weights().folder, tuned);
  write_small_model(checkpoints() / "other", 2, 96, 3, 4);
  const Catalogue catalogue = read_catalogue(tuned, read_config(tuned));
  for (const auto& [name, tensor] : catalogue.trunk) {
    if (name.find("o_proj") == std::string::npos) continue;
    const std::string& shard = catalogue.shards[tensor.range.shard].file_name;
    const std::string other =
        read_bytes(checkpoints() / "other" / shard).substr(tensor.range.offset, tensor.range.size_bytes);
    File::open_for_writing(tuned / shard).write_at(tensor.range.offset, bytes_of(other));
  }
  return tuned;
}

// An extent keeps its place within a page wherever it is stored.
bool contains(std::string_view file, std::string_view bytes, uint64_t shard_offset) {
  for (uint64_t at = shard_offset % kPageBytes; at + bytes.size() <= file.size(); at += kPageBytes) {
    if (file[at] == bytes[0] && file.substr(at, bytes.size()) == bytes) return true;
  }
  return false;
}

bool needs_only_its_own(const Inventory& inventory) {
  DriveSet own = 0;
  for (size_t drive = 0; drive < inventory.drives.size(); ++drive)
    own |= inventory.drives[drive].is_own() ? only_drive(drive) : 0;
  for (size_t extent = 0; extent < inventory.manifest.grid.size(); ++extent) {
    if ((inventory.readable_homes(extent) & own) == 0 && !inventory.is_in_source(extent)) return false;
  }
  return true;
}

StoredModel open_shipped(const Path& root) { return open_stored_model(root, {.trunk_matrices = MatrixForm::kShipped}); }

}  // namespace

Table logits_in(const Path& root) { return LoadedModel(root).logits_of({5, 6, 7, 8, 9}); }

Weights::Weights(Path its_folder)
    : folder(std::move(its_folder)), grid(read_catalogue(folder, read_config(folder))), logits(logits_in(folder)) {
  for (const std::string& name : ShardFolder(folder).find().present) shards.push_back(read_bytes(folder / name));
}

const Weights& released_weights() {
  static const Weights weights(write_released());
  return weights;
}

const Weights& tuned_weights() {
  static const Weights weights(write_tuned());
  return weights;
}

bool reads_right(const StoredModel& model, const Weights& weights) {
  static const HostMemory buffer = make_extent_buffer();
  bool reads_all = true;
  for (const ShardSegment& segment : weights.grid.segments()) {
    if (segment.kind == ShardSegment::Kind::kFiller) continue;
    for (const Extent& extent : model.map->extents_of(segment.range)) {
      const uint64_t right =
          checksum_of(bytes_of(weights.shards[segment.range.shard]).subspan(extent.shard_offset, extent.size_bytes));
      bool is_read = false;
      for (const Home& home : extent.homes) {
        if (model.map->drives()[home.drive].kind > DriveKind::kLoose) {
          is_read = true;
          continue;
        }
        const auto found = try_checksum(*home.file, home.offset, extent.size_bytes, buffer, home.packed_bytes);
        const auto bytes = buffer.bytes().subspan(home.offset % kPageBytes, extent.size_bytes);
        const bool is_taken =
            found && (extent.checksum ? found == extent.checksum : extent.witness->see(extent.number, bytes).empty());
        EXPECT_TRUE(!is_taken || found == right)
            << name_of(segment, model.catalogue) << " is wrong in " << home.file->path();
        is_read |= is_taken;
      }
      reads_all &= is_read;
    }
  }
  return reads_all;
}

Household::Household() : base_(make_fast_folder()), disk(base_) {
  for (const char* name : {"home", "away"}) fs::create_directory(base_ / name);
  for (const char* drive : kDrives) {
    fs::create_directory(base_ / drive);
    fs::create_directory(base_ / "away" / drive);
  }
}

Household::~Household() {
  std::error_code ignored;
  fs::remove_all(base_, ignored);
}

void Household::swap_in(const std::string& drive) const {
  fs::rename(base_ / drive, base_ / "away" / "between");
  fs::rename(base_ / "away" / drive, base_ / drive);
  fs::rename(base_ / "away" / "between", base_ / "away" / drive);
}

void Household::unmount(const std::string& drive) {
  if (unmounted_.insert(drive).second) swap_in(drive);
}

void Household::mount(const std::string& drive) {
  if (unmounted_.erase(drive) > 0) swap_in(drive);
}

Household::Holdings Household::holdings() {
  for (const std::string& drive : unmounted_) swap_in(drive);
  Holdings found;
  std::vector<std::string> files;
  for (auto entry = fs::recursive_directory_iterator(base_); entry != fs::recursive_directory_iterator(); ++entry) {
    const std::string name = entry->path().filename();
    if (name == "away") entry.disable_recursion_pending();
    if (name == "extents" || (name.find(".safetensors") != std::string::npos && !name.ends_with(".partial") &&
                              !name.ends_with(".download"))) {
      files.push_back(read_bytes(entry->path()));
    }
  }
  const Weights& tuned = tuned_weights();
  tuned.grid.for_each([&](size_t extent, const ShardRange& range) {
    const std::string_view bytes = std::string_view(tuned.shards[range.shard]).substr(range.offset, range.size_bytes);
    if (bytes == std::string_view(released_weights().shards[range.shard]).substr(range.offset, range.size_bytes))
      return;
    if (std::ranges::any_of(files, [&](const std::string& file) { return contains(file, bytes, range.offset); })) {
      found.tuned_extents.insert(extent);
    }
  });
  for (const Installation& installation : installations) {
    try {
      const StoredModel model = open_shipped(installation.root);
      if (needs_only_its_own(*model.inventory) && !model.downloads && reads_right(model, *installation.weights))
        found.whole.insert(installation.root);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is not whole.
    }
  }
  for (const std::string& drive : unmounted_) swap_in(drive);
  return found;
}

void Household::expect_right_or_refused() const {
  for (const Installation& installation : installations) {
    SCOPED_TRACE(installation.root.filename());
    try {
      reads_right(open_shipped(installation.root), *installation.weights);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("; "));
    }
  }
}

}  // namespace millrace
