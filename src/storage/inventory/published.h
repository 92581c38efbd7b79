// The digests that the Hub has published for shards, and what reading whole shards has shown.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "storage/hub/repository.h"
#include "storage/inventory/inventory.h"

namespace millrace {

// What reading a whole file has shown, so that it is read only once. A cache in the user's state folder.

// `question` names what was asked and the file's stamp. Neither throws.
std::optional<uint8_t> recall_verdict(std::string_view question);
void remember_verdict(std::string_view question, uint8_t verdict);

// The digest that the Hub has published for a shard.

struct PublishedDigest {
  using ExtentVisit = std::function<void(size_t extent, std::span<const std::byte> bytes)>;

  RemoteFile file;
  std::string remedy;  // For a shard of the folder that contradicts it.

  // Reads a whole copy of the shard in order. If it has this digest, returns its extents' checksums, which the state
  // folder then keeps. Empty if not.
  std::vector<uint64_t> prove(const File& copy, const ExtentGrid& grid, size_t shard, const ExtentVisit& visit) const;
  // What prove() has returned for any copy, or nothing.
  std::vector<uint64_t> recall_checksums(const ExtentGrid& grid, size_t shard) const;
  // What prove() has found for this very copy, unless it was touched since.
  std::optional<bool> recall_match(const File& copy) const;
};

// From set-up's record, from the notes of the Hub's own client, or from the name that a link into its cache leads to.
std::optional<PublishedDigest> published_digest(const std::filesystem::path& root, const std::optional<Origin>& origin,
                                                const Shard& listed);
inline std::optional<PublishedDigest> published_digest(const Inventory& inventory, size_t shard) {
  return published_digest(inventory.root, inventory.origin, inventory.manifest.catalogue.shards[shard]);
}

// A digest is taken in order, so several shards are read at once. A task tells `step` of each few bytes.
using ShardTask = std::function<void(size_t index, const std::function<void(uint64_t bytes)>& step)>;
void for_each_with_progress(size_t count, uint64_t total_bytes, const ByteProgress& progress, const ShardTask& task);

}  // namespace millrace
