#include "storage/inventory/shard_changes.h"

#include <mutex>

#include "base/error.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/inventory/difference.h"
#include "storage/inventory/owner.h"
#include "storage/inventory/verdicts.h"

namespace millrace {
namespace {

Change compare_with_placement(const Inventory& inventory, size_t shard, const File& file, BulkWorkers& workers) {
  const Manifest& manifest = inventory.manifest;
  std::map<size_t, Difference> differences;
  Change least = Change::kNone;
  std::mutex mutex;
  workers.for_each(manifest.grid.extents_of_shard(shard), [&](size_t extent, const HostMemory& buffer) {
    const ShardRange range = manifest.grid.range_of(extent);
    const uint64_t known = manifest.checksums.extents[extent];
    if (known == kUnknownChecksum || !inventory.is_in_source(extent)) return range.size_bytes;
    const std::optional<uint64_t> found = try_checksum(file, range.offset, range.size_bytes, buffer);
    if (found == known) return range.size_bytes;
    const auto copy = buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes);
    const HostMemory other_buffer = make_extent_buffer();
    const std::span<const std::byte> right = inventory.read_from_homes(extent, other_buffer);
    const std::optional difference =
        found && !right.empty() ? std::optional(find_difference(range.offset, copy, right)) : std::nullopt;
    const std::lock_guard lock(mutex);
    if (difference) {
      differences[extent] = *difference;
    } else {
      least = std::max(least, !found || has_hole(copy) ? Change::kAccident : Change::kUnclear);
    }
    return range.size_bytes;
  });
  return std::max(least, judge_differences(differences, manifest.grid, expert_layout(inventory.config.moe)));
}

std::string question_about(const Inventory& inventory, size_t shard, uint64_t stamp) {
  return fmt::format("placement {} shard {} stamp {}", inventory.manifest.id, shard, stamp);
}

}  // namespace

bool shards_supersede_placement(Inventory& inventory, const ByteProgress& progress) {
  const size_t count = inventory.sources.size();
  std::vector<uint64_t> vouched = read_owner(inventory.root, inventory.manifest.id).value_or(Owner()).shard_stamps;
  vouched.resize(count);
  std::vector<uint64_t> stamps(count);
  std::vector<std::optional<Change>> changes(count, Change::kNone);
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < count; ++shard) {
    const Inventory::Source& source = inventory.sources[shard];
    if (source.is_foreign) changes[shard] = Change::kUnclear;
    // What set-up began to download may be damaged, but it is no other checkpoint.
    if (source.file && source.file->source() != nullptr && !is_deltafin_root(inventory.root)) continue;
    if (!source.file || (stamps[shard] = source.stamp()) == vouched[shard]) continue;
    const std::optional<uint8_t> verdict = recall_verdict(question_about(inventory, shard, stamps[shard]));
    changes[shard] = verdict ? std::optional(static_cast<Change>(*verdict)) : std::nullopt;
    if (!verdict) total_bytes += source.file->size_bytes();
  }

  std::optional<BulkWorkers> workers;
  std::optional<size_t> doubtful;
  for (size_t shard = 0; shard < count; ++shard) {
    const std::optional<File>& file = inventory.sources[shard].file;
    Change change = changes[shard].value_or(Change::kNone);
    if (!changes[shard] && file) {
      if (!workers) workers.emplace(total_bytes, progress);
      change = compare_with_placement(inventory, shard, *file, *workers);
      // A drive that is missing now may settle it later.
      if (change != Change::kUnclear) {
        remember_verdict(question_about(inventory, shard, stamps[shard]), static_cast<uint8_t>(change));
      }
    }
    if (change == Change::kOtherWeights && has_whole_checkpoint(inventory.root, inventory.config)) return true;
    if (change >= Change::kUnclear) {
      doubtful = doubtful.value_or(shard);
    } else if (change == Change::kAccident) {
      inventory.damaged_shards.push_back(fmt::format("{} is damaged, so the placed weights are used; delete that file",
                                                     quote_path(inventory.shard_path(shard))));
    } else {
      inventory.vouched_stamps[shard] = stamps[shard];
    }
  }
  if (!doubtful) return false;
  fail(
      "{} differs from what was placed, so it is unclear which weights are meant; to run the placed ones, move that "
      "file out of the folder, and to run new ones, give them a folder of their own",
      quote_path(inventory.shard_path(*doubtful)));
}

}  // namespace millrace
