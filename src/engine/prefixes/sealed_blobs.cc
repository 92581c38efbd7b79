#include "engine/prefixes/sealed_blobs.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include "base/checksum.h"
#include "base/disk_access.h"

namespace millrace {
namespace {

constexpr uint64_t kSealedChunkBytes = 64 * kKiB;

size_t chunks_for(size_t size_bytes) { return (size_bytes + kSealedChunkBytes - 1) / kSealedChunkBytes; }

template <typename Byte>
std::span<Byte> chunk_of(std::span<Byte> blob, size_t index) {
  const std::span<Byte> rest = blob.subspan(index * kSealedChunkBytes);
  return rest.first(std::min<size_t>(rest.size(), kSealedChunkBytes));
}

}  // namespace

void SealedBlobs::open() {
  if (RAND_bytes(secret_.data(), static_cast<int>(secret_.size())) != 1) fail("there is no random key; check OpenSSL");
  const std::filesystem::path path = folder_.unused_path();
  writer_ = system_disk().create_private(path);
  File reader = File::open(path);
  system_disk().remove(path);
  reader_ = std::move(reader);
}

void SealedBlobs::crypt(const Entry& entry, size_t chunk, std::span<const std::byte> from, std::byte* to) const {
  // The cipher counts its blocks in the last bytes.
  const std::array<uint64_t, 2> counter = {entry.number, chunk};
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> cipher(EVP_CIPHER_CTX_new(),
                                                                               EVP_CIPHER_CTX_free);
  int size_bytes = static_cast<int>(from.size());
  if (!cipher ||
      EVP_EncryptInit_ex(cipher.get(), EVP_aes_256_ctr(), nullptr, secret_.data(),
                         reinterpret_cast<const uint8_t*>(counter.data())) != 1 ||
      EVP_EncryptUpdate(cipher.get(), reinterpret_cast<uint8_t*>(to), &size_bytes,
                        reinterpret_cast<const uint8_t*>(from.data()), size_bytes) != 1)
    fail("AES does not work; check OpenSSL");
}

void SealedBlobs::remove(Entries::iterator entry) {
  free_chunks_.insert(free_chunks_.end(), entry->chunks.rbegin(), entry->chunks.rend());
  by_key_.erase(entry->key);
  entries_.erase(entry);
}

bool SealedBlobs::touch(const BlobKey& key) {
  const auto held = by_key_.find(key);
  if (held == by_key_.end()) return false;
  held->second->is_outdated = false;
  entries_.splice(entries_.end(), entries_, held->second);
  return true;
}

void SealedBlobs::mark_outdated(const BlobKey& key) {
  const auto held = by_key_.find(key);
  if (held == by_key_.end()) return;
  held->second->is_outdated = true;
  entries_.splice(entries_.begin(), entries_, held->second);
}

bool SealedBlobs::make_room(std::span<const BlobPart> parts) try {
  size_t new_chunks = 0;
  size_t kept_chunks = 0;
  for (const BlobPart& part : parts) {
    if (!folder_.touch(part.key)) (touch(part.key) ? kept_chunks : new_chunks) += chunks_for(part.size_bytes);
  }
  const size_t most_chunks = std::min<uint64_t>(folder_.limit_bytes() / 2 / kSealedChunkBytes, UINT32_MAX);
  if (new_chunks + kept_chunks > most_chunks)
    fail("one that is not to be stored may take half of --state-limit; raise that");
  // The file never shrinks, so it grows only when nothing in it is outdated.
  while (new_chunks > free_chunks_.size() && !entries_.empty() &&
         (entries_.front().is_outdated || file_chunks_ + new_chunks - free_chunks_.size() > most_chunks))
    remove(entries_.begin());
  if (new_chunks <= free_chunks_.size()) return true;
  const size_t more_chunks = new_chunks - free_chunks_.size();
  if (!reader_) open();
  folder_.lend_room(more_chunks * kSealedChunkBytes);
  free_chunks_.insert(free_chunks_.begin(), more_chunks, 0);
  for (size_t index = more_chunks; index-- > 0;) free_chunks_[index] = file_chunks_++;
  return true;
} catch (const Error& error) {
  folder_.note_once(error.what());
  return false;
}

void SealedBlobs::write(const BlobKey& key, const Blob& blob) {
  // A part that the folder had may have been evicted for the others.
  if (!writer_ || chunks_for(blob.size()) > free_chunks_.size()) return;
  const auto entry = by_key_[key] = entries_.insert(entries_.end(), {key, written_blobs_++, checksum_of(blob)});
  try {
    Blob sealed(kSealedChunkBytes);
    for (size_t index = 0; index < chunks_for(blob.size()); ++index) {
      entry->chunks.push_back(free_chunks_.back());
      free_chunks_.pop_back();
      const std::span<const std::byte> plain = chunk_of(std::span(blob), index);
      crypt(*entry, index, plain, sealed.data());
      system_disk().write(*writer_, entry->chunks.back() * kSealedChunkBytes, std::span(sealed).first(plain.size()));
    }
  } catch (const Error& error) {
    remove(entry);
    folder_.note_once(error.what());
  }
}

std::optional<Blob> SealedBlobs::read(const BlobKey& key, size_t size_bytes) {
  const Entries::iterator entry = by_key_.at(key);
  try {
    Blob blob(size_bytes);
    for (size_t index = 0; reader_ && index < std::min(entry->chunks.size(), chunks_for(size_bytes)); ++index) {
      const std::span<std::byte> bytes = chunk_of(std::span(blob), index);
      reader_->read_at(entry->chunks[index] * kSealedChunkBytes, bytes);
      crypt(*entry, index, bytes, bytes.data());
    }
    if (checksum_of(blob) != entry->checksum) fail("it came back changed; check the disk");
    return blob;
  } catch (const Error& error) {
    remove(entry);
    folder_.note_once(error.what());
    return std::nullopt;
  }
}

}  // namespace millrace
