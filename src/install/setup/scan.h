#pragma once

#include <optional>
#include <vector>

#include "storage/formats/extent_grid.h"
#include "storage/hub/digest.h"

namespace millrace {

// Gathers a shard's bytes, as they come in order, into whole extents.
class ExtentGatherer {
 public:
  // The extent's bytes lie in `buffer` at their place within a page.
  using Take = std::function<void(size_t extent, const ShardRange& range, const HostMemory& buffer)>;

  ExtentGatherer(const ExtentGrid& grid, uint32_t shard) : grid_(grid), shard_(shard) {}

  void add(uint64_t offset, std::span<const std::byte> bytes, const Take& take);

 private:
  const ExtentGrid& grid_;
  uint32_t shard_;
  HostMemory buffer_;
};

// What one pass over a file's beginning, or all of it, finds.
class Scan {
 public:
  // `grid` is null unless the file is a shard with weights. `hub_header`, if not empty, takes the place of the file's
  // first bytes in the digest.
  Scan(const RemoteFile& file, bool is_whole, const ExtentGrid* grid, uint32_t shard, std::string_view hub_header);

  void add(std::span<const std::byte> bytes);
  // A beginning has no digest to fail.
  bool passes_digest() { return !digester_ || digester_->matches(); }

  bool is_whole() const { return digester_.has_value(); }
  uint64_t offset() const { return offset_; }
  // Of the shard's extents, from its first.
  const std::vector<uint64_t>& extent_checksums() const { return extent_checksums_; }
  uint64_t header_checksum() const;

 private:
  void keep_header(std::span<const std::byte> bytes);

  std::optional<Digester> digester_;
  uint64_t undigested_bytes_;
  std::optional<ExtentGatherer> gatherer_;
  uint64_t offset_ = 0;
  std::vector<uint64_t> extent_checksums_;
  std::vector<std::byte> header_;
};

}  // namespace millrace
