#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/units.h"
#include "checkpoint/catalogue.h"

namespace millrace {

inline constexpr uint64_t kMaxExtentBytes = 512 * kKiB;

// One copy of an extent. Its offset has the same place within a page as the extent has in its shard.
struct Home {
  uint32_t drive = 0;  // Index into WeightMap::drives().
  std::shared_ptr<const File> file;
  uint64_t offset = 0;
};

// The unit of reading. A weight's extents meet at page boundaries, so direct reads fill one buffer without overlap.
struct Extent {
  uint64_t shard_offset = 0;
  uint64_t size_bytes = 0;
  std::vector<Home> homes;
};

struct DriveInfo {
  std::string name;  // For messages: the folder on it.
  bool bypasses_cache = false;
};

// Says where a checkpoint's bytes can be read.
class WeightMap {
 public:
  // The shards in place.
  WeightMap(const std::filesystem::path& model_root, const Catalogue& catalogue);

  const std::vector<DriveInfo>& drives() const { return drives_; }
  // The consecutive extents that cover a weight or a part of one.
  std::vector<Extent> extents_of(const ShardRange& range) const;

 private:
  std::vector<DriveInfo> drives_;
  std::vector<Home> shards_;
};

}  // namespace millrace
