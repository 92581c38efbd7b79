#include "prefixes/blob_store.h"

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

void BlobStore::touch(const BlobKey& key) {
  if (const auto held = by_key_.find(key); held != by_key_.end())
    entries_.splice(entries_.end(), entries_, held->second);
  if (folder_) folder_->touch(key);
}

void BlobStore::put(const BlobKey& key, size_t size_bytes, const std::function<Blob()>& make) {
  if (const auto held = by_key_.find(key); held != by_key_.end()) {
    if (folder_ && !folder_->has(key)) folder_->write(key, held->second->second);
    return touch(key);
  }
  if (folder_ && folder_->touch(key)) return;
  evict_for(size_bytes);
  Blob blob = make();
  if (folder_) folder_->write(key, blob);
  if (used_bytes_ + aside_bytes_ + blob.size() > memory_bytes_) return;
  used_bytes_ += blob.size();
  by_key_[key] = entries_.emplace(entries_.end(), key, std::move(blob));
}

// Whatever is evicted here is in the folder too, so loading a prefix never loses a part of it.
bool BlobStore::get(const BlobKey& key, size_t size_bytes, const std::function<void(const Blob&)>& use) {
  if (const auto held = by_key_.find(key); held != by_key_.end()) {
    use(held->second->second);
    return true;
  }
  if (!folder_) return false;
  evict_for(size_bytes);
  const std::optional<Blob> blob = folder_->read(key, size_bytes);
  if (blob) use(*blob);
  return blob.has_value();
}

}  // namespace millrace
