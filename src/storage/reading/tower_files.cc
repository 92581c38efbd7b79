#include "storage/reading/tower_files.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "storage/hub/names.h"

namespace millrace {
namespace {

constexpr uint64_t kTowerPieceBytes = 4 * kMiB;

// A plain setup would turn a streamed installation into a full one.
[[noreturn]] void fail_for_missing(const std::filesystem::path& root, std::string_view file) {
  const std::optional<Origin> origin = read_origin(root);
  const auto is_partial = [](const OriginFile& listed) {
    return is_shard_name(listed.name) && listed.state != OriginFile::State::kVerified;
  };
  const bool may_be_streamed = is_deltafin_root(root) || (origin && std::ranges::any_of(origin->files, is_partial));
  throw MissingTower(fmt::format("{} lacks {}, which images need; run {}{}", quote_path(root), file,
                                 command_for("setup", root), may_be_streamed ? " --stream" : ""));
}

VisionConfig read_installed_vision_config(const std::filesystem::path& root) {
  if (!has_vision_config(root))
    throw NoTower("this checkpoint has no vision tower, so images are not supported; send text only");
  if (is_absent(metadata_folder(root) / kPreprocessorConfigName)) fail_for_missing(root, kPreprocessorConfigName);
  return read_vision_config(root);
}

// A placement may have taken all the others.
std::vector<std::string> shards_last_first(const ShardFolder& folder) try {
  std::vector<std::string> names = folder.find().present;
  std::ranges::reverse(names);
  return names;
} catch (const Error&) {
  return {};
}

}  // namespace

TowerFiles::TowerFiles(const std::filesystem::path& model_root) : config_(read_installed_vision_config(model_root)) {
  find_tensors(model_root);
  const TowerConfig& tower = config_.tower;
  identity_ = fmt::format("{} {} {} {} {} {} {} {};", tower.heads, tower.projector_epsilon, tower.means,
                          tower.deviations, config_.most_patches, config_.most_side_patches,
                          config_.chessboard.square_pixels, config_.chessboard.levels);
  for (const auto& [stored, digest] : shards_)
    identity_ += (digest ? digest->file.digest : std::to_string(writing_stamp(stored.file().path()))) + ";";
}

void TowerFiles::find_tensors(const std::filesystem::path& model_root) {
  std::map<std::string, TensorSpec> wanted;
  for (TensorSpec& spec : all_tower_tensors(config_.tower)) wanted.emplace(spec.name, spec);
  const ShardFolder folder(model_root);
  const std::optional<Origin> origin = read_origin(model_root);
  for (const std::string& name : shards_last_first(folder)) {
    SafetensorsFile stored(folder.open(name));
    const size_t found_before = places_.size();
    for (const StoredTensor& tensor : stored.tensors()) {
      if (!tensor.name.starts_with("vision_tower.") && !tensor.name.starts_with("mm_projector.")) continue;
      const auto spec = wanted.find(tensor.name);
      if (spec == wanted.end() || tensor.dtype != "BF16" || tensor.shape != spec->second.shape) {
        fail(
            "{}: tensor {} is {} {}, which vision_config does not imply; check that config.json and the shards belong "
            "together",
            quote_path(stored.file().path()), quote(tensor.name), quote(tensor.dtype), format_shape(tensor.shape));
      }
      if (!stored.file().holds(tensor.offset, tensor.size_bytes))
        fail_for_missing(model_root, "most of " + quote(name));
      places_.try_emplace(tensor.name, Place{shards_.size(), tensor.offset, tensor.size_bytes});
    }
    if (places_.size() == found_before) continue;
    const Shard listed{name, stored.file().size_bytes()};
    const bool is_whole = stored.file().holds(0, listed.size_bytes);
    shards_.push_back({std::move(stored), is_whole ? published_digest(model_root, origin, listed) : std::nullopt});
    if (places_.size() == wanted.size()) return;
  }
  fail_for_missing(model_root, "the vision tower's shards");
}

void TowerFiles::verify(const ByteProgress& progress) {
  if (is_verified_) return;
  uint64_t total_bytes = 0;
  for (const TowerShard& shard : shards_) total_bytes += shard.stored.file().size_bytes();
  uint64_t done_bytes = 0;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    verify_shard(shard, [&](uint64_t bytes) {
      if (progress) progress(done_bytes += bytes, total_bytes);
    });
  }
  is_verified_ = true;
}

void TowerFiles::verify_shard(size_t shard, const std::function<void(uint64_t)>& on_read) {
  const TowerShard& checked = shards_[shard];
  const File& file = checked.stored.file();
  std::optional<Digester> digester;
  if (checked.digest) digester.emplace(checked.digest->file);
  std::vector<std::byte> piece;
  // What lies between the tower's tensors matters only to the digest.
  const auto take = [&](uint64_t offset, uint64_t end, std::vector<uint64_t>* checksums) {
    for (; offset < end && (digester || checksums != nullptr); offset += piece.size()) {
      piece.resize(std::min(kTowerPieceBytes, end - offset));
      file.read_at(offset, piece);
      if (digester) digester->update(piece);
      if (checksums != nullptr) checksums->push_back(checksum_of(piece));
      on_read(piece.size());
    }
  };
  uint64_t offset = 0;
  for (const StoredTensor& tensor : checked.stored.tensors()) {
    const auto place = places_.find(tensor.name);
    if (place == places_.end() || place->second.shard != shard) continue;
    take(offset, tensor.offset, nullptr);
    place->second.checksums.clear();
    take(tensor.offset, offset = tensor.offset + tensor.size_bytes, &place->second.checksums);
  }
  take(offset, file.size_bytes(), nullptr);
  if (digester && !digester->matches())
    fail("{} fails the Hub's checksum; {}", quote_path(file.path()), checked.digest->remedy);
}

void TowerFiles::read(const TensorSpec& tensor, std::span<std::byte> bytes) const {
  const Place& place = places_.at(tensor.name);
  require(is_verified_ && bytes.size() == place.size_bytes, "a tower's tensor is verified, and read whole");
  const File& file = shards_[place.shard].stored.file();
  for (uint64_t done = 0; done < bytes.size(); done += kTowerPieceBytes) {
    const std::span piece = bytes.subspan(done, std::min<uint64_t>(kTowerPieceBytes, bytes.size() - done));
    file.read_at(place.offset + done, piece);
    if (checksum_of(piece) != place.checksums[done / kTowerPieceBytes]) {
      fail("tensor {} of {} has changed since it was last read; run millrace doctor --deep --repair",
           quote(tensor.name), quote_path(file.path()));
    }
  }
}

}  // namespace millrace
