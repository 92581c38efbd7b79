#include "storage/checkpoint/shard_folder.h"

#include <algorithm>

#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/origin.h"

namespace millrace {

bool ShardFolder::may_be_partial() const { return is_deltafin_root(root_) || !is_absent(root_ / kOriginName); }

const ShardFolder::LooseShards& ShardFolder::loose_shards() const {
  if (loose_) return *loose_;
  LooseShards shards;
  const auto add = [&](const std::string& name, uint64_t size_bytes, std::string head,
                       std::vector<LooseShard::Piece> pieces) {
    shards[name] = std::make_shared<LooseShard>(root_ / name, size_bytes, std::move(head), std::move(pieces));
  };
  if (is_deltafin_root(root_)) {
    for (auto& [name, shard] : read_deltafin_inventory(root_)) {
      std::erase_if(shard.pieces, std::not_fn(is_on_disk));
      add(name, shard.size_bytes, std::move(shard.header), std::move(shard.pieces));
    }
  } else if (const std::optional<Origin> origin = read_origin(root_)) {
    for (const OriginFile& listed : origin->files) {
      const std::filesystem::path path = download_path(root_ / listed.name);
      if (!is_shard_name(listed.name) || is_absent(path)) continue;
      // Held open, since a set-up that completes the file renames it.
      const auto file = std::make_shared<const File>(File::open_uncached(path));
      add(listed.name, listed.size_bytes, "", {{0, std::min(file->size_bytes(), listed.size_bytes), path, file}});
    }
  }
  return loose_.emplace(std::move(shards));
}

ShardFiles ShardFolder::find() const {
  std::vector<std::string> names = list_folder(root_);
  // A whole set of plain shards needs neither a record nor an inventory, so damage to those does not matter.
  if (std::any_of(names.begin(), names.end(), is_shard_name)) {
    if (ShardFiles files = find_shard_files(root_, names); files.absent.empty()) return files;
  }
  for (const auto& [name, shard] : loose_shards()) names.push_back(name);
  std::sort(names.begin(), names.end());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return find_shard_files(root_, names);
}

std::shared_ptr<const LooseShard> ShardFolder::loose(const std::string& name) const {
  if (!is_absent(root_ / name)) return nullptr;
  const auto found = loose_shards().find(name);
  return found == loose_shards().end() ? nullptr : found->second;
}

bool ShardFolder::has(const std::string& name) const { return !is_absent(root_ / name) || loose(name); }

File ShardFolder::open(const std::string& name) const {
  const auto shard = loose(name);
  return shard ? File::over(root_ / name, shard) : open_model_file(root_ / name);
}

File ShardFolder::open_uncached(const std::string& name) const {
  File file = open(name);
  return file.source() != nullptr ? std::move(file) : File::open_uncached(file.path());
}

std::vector<std::filesystem::path> ShardFolder::files_of(const std::string& name) const {
  if (!is_absent(root_ / name)) return {root_ / name};
  std::vector<std::filesystem::path> paths;
  if (const auto shard = loose(name)) {
    for (const LooseShard::Piece& piece : shard->pieces()) paths.push_back(piece.path);
  }
  return paths;
}

}  // namespace millrace
