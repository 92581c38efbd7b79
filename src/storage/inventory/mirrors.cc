#include "storage/inventory/mirrors.h"

#include "base/error.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/inventory/published.h"

namespace millrace {
namespace {

constexpr std::string_view kCopyAgain = "copy or download it again";

// A cheap look, so that another checkpoint of the same shape is named at once and not by a failed read.
void compare_sample(const Inventory& inventory, const File& copy, size_t extent, const std::filesystem::path& path) {
  const Manifest& manifest = inventory.manifest;
  const ShardRange sample = manifest.grid.range_of(extent);
  const std::optional<File>& own = inventory.sources[sample.shard].file;
  if (!own || !holds_range(*own, sample) || manifest.checksums.knows(manifest.grid.extents_of_shard(sample.shard)))
    return;
  const HostMemory buffer = make_extent_buffer();
  if (try_checksum(copy, sample.offset, sample.size_bytes, buffer) !=
      try_checksum(*own, sample.offset, sample.size_bytes, buffer)) {
    fail("{} holds other weights than the model's shard; {}", quote_path(path), kCopyAgain);
  }
}

// Fails unless the file is a copy of the shard, as far as that shows without reading it all.
File open_shard_copy(const Inventory& inventory, size_t shard, const ShardFolder& folder) {
  const Shard& listed = inventory.manifest.catalogue.shards[shard];
  const uint64_t header = header_checksum(folder.open(listed.file_name));
  File file = folder.open_uncached(listed.file_name);
  if (file.size_bytes() != listed.size_bytes) {
    fail("{} has {} bytes, not {}; {}", quote_path(file.path()), file.size_bytes(), listed.size_bytes, kCopyAgain);
  }
  // A Deltafin installation's headers are made anew, so only its weights can be compared with the Hub's shards.
  if (header != inventory.manifest.checksums.headers[shard] && !is_deltafin_root(inventory.root)) {
    fail("{} has another header than the model's shard; {}", quote_path(file.path()), kCopyAgain);
  }
  const IndexRange extents = inventory.manifest.grid.extents_of_shard(shard);
  compare_sample(inventory, file, extents.first + extents.size() / 2, file.path());
  return file;
}

File open_loose_experts(const Inventory& inventory, size_t shard, const std::filesystem::path& folder,
                        const std::vector<LooseShard::Piece>& experts) {
  const Shard& listed = inventory.manifest.catalogue.shards[shard];
  const std::filesystem::path name = folder / listed.file_name;
  File file = File::over(name, std::make_shared<LooseShard>(name, listed.size_bytes, "", experts));
  const LooseShard::Piece& first = experts.front();
  const size_t extent = inventory.manifest.grid.extents_of({static_cast<uint32_t>(shard), first.offset, 1}).first;
  compare_sample(inventory, file, extent, first.path);
  return file;
}

bool would_give_unchecked_bytes(const Inventory& inventory, size_t shard, const File& copy) {
  return std::ranges::any_of(
      unchecked_segments(inventory.manifest.grid, inventory.manifest.checksums, shard, copy),
      [&](const ShardSegment* segment) { return !inventory.is_in_source(segment->extents.first); });
}

// Leaves out the copies that fail.
void prove_copies(Inventory& inventory, Mirror& mirror, std::vector<std::string>& faults,
                  const ByteProgress& progress) {
  std::vector<std::pair<size_t, PublishedDigest>> doubtful;
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < mirror.copies.size(); ++shard) {
    std::shared_ptr<const File>& copy = mirror.copies[shard];
    if (!copy || !would_give_unchecked_bytes(inventory, shard, *copy)) continue;
    std::optional<PublishedDigest> digest = published_digest(inventory, shard);
    if (!digest) continue;
    if (copy->source() != nullptr) {
      faults.push_back(fmt::format("Deltafin's files in {} cannot be checked against {}; copy whole shards there",
                                   quote_path(mirror.folder), quote(digest->file.path)));
      copy.reset();
      continue;
    }
    total_bytes += copy->size_bytes();
    doubtful.emplace_back(shard, std::move(*digest));
  }
  if (doubtful.empty()) return;

  Manifest& manifest = inventory.manifest;
  std::vector<std::vector<uint64_t>> proven(doubtful.size());
  for_each_with_progress(doubtful.size(), total_bytes, progress, [&](size_t index, const auto& step) {
    const auto& [shard, digest] = doubtful[index];
    proven[index] = digest.prove(*mirror.copies[shard], manifest.grid, shard,
                                 [&](size_t, std::span<const std::byte> bytes) { step(bytes.size()); });
  });
  for (size_t index = 0; index < doubtful.size(); ++index) {
    const size_t shard = doubtful[index].first;
    if (!proven[index].empty() && manifest.checksums.adopt(manifest.grid.extents_of_shard(shard), proven[index]))
      continue;
    faults.push_back(fmt::format("{} fails the checksum that the Hub published for it; {}",
                                 quote_path(mirror.copies[shard]->path()), kCopyAgain));
    mirror.copies[shard].reset();
  }
}

}  // namespace

Mirror open_mirror(Inventory& inventory, const std::filesystem::path& folder, const Notice& notice,
                   const ByteProgress& progress) {
  const Catalogue& catalogue = inventory.manifest.catalogue;
  Mirror mirror{folder, std::vector<std::shared_ptr<const File>>(catalogue.shards.size())};
  const std::vector<std::string> names = list_folder(folder);
  const auto experts = find_loose_experts(folder, catalogue);
  std::vector<std::string> faults;
  for (size_t shard = 0; shard < mirror.copies.size(); ++shard) {
    try {
      if (inventory.has_weights(shard) && std::ranges::binary_search(names, catalogue.shards[shard].file_name)) {
        mirror.copies[shard] = std::make_shared<File>(open_shard_copy(inventory, shard, folder));
      } else if (!experts[shard].empty()) {
        mirror.copies[shard] = std::make_shared<File>(open_loose_experts(inventory, shard, folder, experts[shard]));
      }
    } catch (const Error& error) {
      faults.emplace_back(error.what());
    }
  }
  const bool has_copies = std::ranges::any_of(mirror.copies, [](const auto& copy) { return copy != nullptr; });
  if (!has_copies) {
    fail("the mirror {} has no usable copy of a shard{}", quote_path(folder),
         faults.empty() ? "; copy some of the model's shards, or of Deltafin's expert files, into it"
                        : ": " + faults.front());
  }
  prove_copies(inventory, mirror, faults, progress);
  for (const std::string& fault : faults) notice("left out of the mirror: " + fault);
  return mirror;
}

}  // namespace millrace
