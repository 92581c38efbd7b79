#include "engine/prefixes/blob_store.h"

namespace millrace {

void BlobStore::evict_for(uint64_t size_bytes) {
  for (; !entries_.empty() && used_bytes_ + aside_bytes_ + size_bytes > memory_bytes_; entries_.pop_front()) {
    used_bytes_ -= entries_.front().second.size();
    by_key_.erase(entries_.front().first);
  }
}

void BlobStore::set_aside(uint64_t size_bytes) {
  aside_bytes_ = size_bytes;
  evict_for(0);
}

void BlobStore::touch_in_memory(const BlobKey& key) {
  if (const auto held = by_key_.find(key); held != by_key_.end())
    entries_.splice(entries_.end(), entries_, held->second);
}

void BlobStore::touch(const BlobKey& key) {
  touch_in_memory(key);
  if (folder_) folder_->touch(key);
}

void BlobStore::put(std::span<const BlobPart> parts) {
  uint64_t size_bytes = 0;
  for (const BlobPart& part : parts) {
    size_bytes += part.size_bytes;
    touch_in_memory(part.key);  // What is there already must not be evicted for the rest.
  }
  const bool fits_memory = aside_bytes_ + size_bytes <= memory_bytes_;
  const bool fits_folder = folder_ && folder_->make_room(parts);
  if (!fits_memory && !fits_folder) return;
  for (const BlobPart& part : parts) {
    const bool is_in_folder = folder_ && folder_->touch(part.key);
    if (const auto held = by_key_.find(part.key); held != by_key_.end()) {
      if (fits_folder && !is_in_folder) folder_->write(part.key, held->second->second);
      touch_in_memory(part.key);
    } else if (!is_in_folder) {
      evict_for(part.size_bytes);
      Blob blob = part.make();
      if (fits_folder) folder_->write(part.key, blob);
      if (!fits_memory) continue;
      used_bytes_ += blob.size();
      by_key_[part.key] = entries_.emplace(entries_.end(), part.key, std::move(blob));
    }
  }
}

bool BlobStore::get(const BlobKey& key, size_t size_bytes, const std::function<void(const Blob&)>& use) {
  if (const auto held = by_key_.find(key); held != by_key_.end()) {
    use(held->second->second);
    return true;
  }
  if (!folder_ || !folder_->has(key)) return false;
  evict_for(size_bytes);
  const std::optional<Blob> blob = folder_->read(key, size_bytes);
  if (blob) use(*blob);
  return blob.has_value();
}

}  // namespace millrace
