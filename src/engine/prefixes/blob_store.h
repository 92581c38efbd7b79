#pragma once

#include <functional>
#include <list>
#include <map>

#include "engine/prefixes/blob_folder.h"

namespace millrace {

// Blobs in memory, and in a folder too if there is one.
class BlobStore {
 public:
  BlobStore(uint64_t memory_bytes, std::optional<BlobFolder> folder)
      : memory_bytes_(memory_bytes), folder_(std::move(folder)) {}

  bool has(const BlobKey& key) const { return by_key_.contains(key) || (folder_ && folder_->has(key)); }
  void touch(const BlobKey& key);
  // Memory and the folder each take all the parts or none, and later evict the first of them first. Only the parts that
  // are new are made.
  void put(std::span<const BlobPart> parts);
  // Shows the blob to `use`. False if it is missing or damaged.
  bool get(const BlobKey& key, size_t size_bytes, const std::function<void(const Blob&)>& use);
  // Keeps this much of the memory free for blobs that the caller holds, until the next call.
  void set_aside(uint64_t size_bytes);

 private:
  using Entries = std::list<std::pair<BlobKey, Blob>>;

  void evict_for(uint64_t size_bytes);
  void touch_in_memory(const BlobKey& key);

  uint64_t memory_bytes_;
  std::optional<BlobFolder> folder_;
  uint64_t used_bytes_ = 0;
  uint64_t aside_bytes_ = 0;
  Entries entries_;  // The least recently used first.
  std::map<BlobKey, Entries::iterator> by_key_;
};

}  // namespace millrace
