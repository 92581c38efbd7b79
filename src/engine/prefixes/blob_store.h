// Blocks of bytes under keys, kept in memory and in a folder, each within its limit.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "base/progress.h"
#include "engine/prefixes/identity.h"

namespace millrace {

using Blob = std::vector<std::byte>;

// One of the blobs that make up a saved state, and that are of use only together.
struct BlobPart {
  BlobKey key;
  size_t size_bytes = 0;
  std::function<Blob()> make;
};

// Where one request's blobs go. They reveal its text.
struct Keeping {
  bool is_on_disk_too = true;
  // Asked for each new file, so that it can be deleted together with the text. May be empty.
  std::function<bool(const std::filesystem::path& file)> may_write;
  bool is_sealed = false;  // The disk gets them only as SealedBlobs.
};

// A cache of files that only their owner can read, which several processes may share. The least recently used go first.
// Once it is open, every fault is only a notice.
class BlobFolder {
 public:
  BlobFolder(std::filesystem::path folder, uint64_t limit_bytes, const BlobKey& identity, Notice notice);

  bool has(const BlobKey& key) const;
  // Marks it as used. False if it is not there.
  bool touch(const BlobKey& key);
  // Puts it before all that are not so marked, in the order of eviction.
  void mark_outdated(const BlobKey& key) const;
  // One that is damaged or of another size is removed.
  std::optional<Blob> read(const BlobKey& key, size_t size_bytes);
  // Creates the folder again if it is gone, and evicts others until all these fit. If they never can, it evicts
  // nothing and returns false.
  bool make_room(std::span<const BlobPart> parts);
  // One of the parts that room was last made for.
  void write(const BlobKey& key, const Blob& blob, const Keeping& keeping = {});

  uint64_t limit_bytes() const { return limit_bytes_; }
  // For a file that is in no listing. It lowers the limit for good, and throws an Error if there is no room.
  void lend_room(uint64_t size_bytes);
  // If a kill leaves a file there, it is evicted in time.
  std::filesystem::path unused_path() const;
  // Says why a prefix is not saved, the first time.
  void note_once(const std::string& line);

 private:
  struct Listed {
    std::filesystem::path path;
    std::filesystem::file_time_type used;
    uint64_t size_bytes = 0;
  };

  std::filesystem::path path_of(const BlobKey& key) const;
  std::vector<Listed> list() const;
  void evict_for(uint64_t new_bytes, uint64_t kept_bytes);

  std::filesystem::path folder_;
  uint64_t limit_bytes_;
  std::string name_start_;
  Notice notice_;
  uint64_t lent_bytes_ = 0;
  uint64_t room_bytes_ = 0;  // What may be written before the folder is listed again.
  bool has_noted_failure_ = false;
  std::filesystem::file_time_type last_touch_ = std::filesystem::file_time_type::min();
};

// The user's own files may lie in the folder too. A killed writer leaves a longer name.
bool is_blob_name(std::string_view name);

// Creates it if it is missing. An Error if others could put files there.
void make_private_folder(const std::filesystem::path& folder);

// What a file of the folder holds. Throws an Error unless it is whole, and is the blob of `key`.
Blob read_blob_file(const std::filesystem::path& path, const BlobKey& key, size_t size_bytes);

class SealedBlobs;

// Blobs in memory, and in a folder too if there is one.
class BlobStore {
 public:
  BlobStore(uint64_t memory_bytes, std::optional<BlobFolder> folder);
  BlobStore(BlobStore&& other) noexcept;
  ~BlobStore();

  bool has(const BlobKey& key) const;
  void touch(const BlobKey& key);
  void mark_outdated(const BlobKey& key);
  // Memory and the folder each take all the parts or none, and later evict the first of them first. Only the parts that
  // are new are made.
  void put(std::span<const BlobPart> parts, const Keeping& keeping = {});
  // Shows the blob to `use`. False if it is missing or damaged.
  bool get(const BlobKey& key, size_t size_bytes, const std::function<void(const Blob&)>& use);
  // Keeps this much of the memory free for blobs that the caller holds, until the next call.
  void set_aside(uint64_t size_bytes);
  void resize_memory(uint64_t memory_bytes);

 private:
  using Entries = std::list<std::pair<BlobKey, Blob>>;

  void evict_for(uint64_t size_bytes);
  void touch_in_memory(const BlobKey& key);
  bool is_on_disk(const BlobKey& key, bool counts_sealed) const;

  uint64_t memory_bytes_;
  std::unique_ptr<BlobFolder> folder_;
  std::unique_ptr<SealedBlobs> sealed_;  // If there is a folder.
  uint64_t used_bytes_ = 0;
  uint64_t aside_bytes_ = 0;
  Entries entries_;  // The least recently used first.
  std::map<BlobKey, Entries::iterator> by_key_;
};

}  // namespace millrace
