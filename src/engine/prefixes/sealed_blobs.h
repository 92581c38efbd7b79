// Blobs that are too many for the memory, and must leave nothing on the disk.
#pragma once

#include "engine/prefixes/blob_store.h"

namespace millrace {

// They lie in a file that has no name, encrypted with a key that is only in this process's memory. So they end with the
// process, however it ends. The file takes up to half of the folder's limit. Every fault is only a notice.
class SealedBlobs {
 public:
  explicit SealedBlobs(BlobFolder& folder) : folder_(folder) {}

  bool has(const BlobKey& key) const { return by_key_.contains(key); }
  // These are as BlobFolder's.
  bool touch(const BlobKey& key);
  void mark_outdated(const BlobKey& key);
  std::optional<Blob> read(const BlobKey& key, size_t size_bytes);
  bool make_room(std::span<const BlobPart> parts);
  void write(const BlobKey& key, const Blob& blob);

 private:
  struct Entry {
    BlobKey key;
    uint64_t number = 0;  // No two have the same, so no part of the key stream is used twice.
    uint64_t checksum = 0;
    std::vector<uint32_t> chunks;
    bool is_outdated = false;
  };
  using Entries = std::list<Entry>;

  void open();
  void remove(Entries::iterator entry);
  // Encrypts or decrypts. `to` may be `from`.
  void crypt(const Entry& entry, size_t chunk, std::span<const std::byte> from, std::byte* to) const;

  BlobFolder& folder_;
  std::optional<File> writer_;
  std::optional<File> reader_;
  std::array<uint8_t, 32> secret_{};
  uint64_t written_blobs_ = 0;
  uint32_t file_chunks_ = 0;
  std::vector<uint32_t> free_chunks_;  // The last is taken first.
  Entries entries_;                    // In the order of eviction.
  std::map<BlobKey, Entries::iterator> by_key_;
};

}  // namespace millrace
