#include "engine/prefixes/blob_store.h"

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>
#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "base/checksum.h"
#include "base/disk_access.h"
#include "engine/prefixes/sealed_blobs.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".state";
constexpr size_t kIdentityBytes = 4;
constexpr size_t kNameKeyBytes = 16;
constexpr size_t kStemCharacters = 2 * (kIdentityBytes + kNameKeyBytes) + 1;
// The folder is listed again after this share of its limit has been written, since other processes write too.
constexpr uint64_t kListingsPerLimit = 16;
// The cache never takes the last of a disk.
constexpr uint64_t kLeastFreeBytes = kGiB;

struct Header {
  std::array<char, 8> magic = {'M', 'I', 'L', 'L', 'S', 'T', 'A', 'T'};
  uint32_t version = 1;
  uint32_t reserved = 0;
  BlobKey key{};
  uint64_t size_bytes = 0;
  uint64_t checksum = 0;

  bool operator==(const Header&) const = default;
};
static_assert(sizeof(Header) == 64 && std::endian::native == std::endian::little);

Header header_of(const BlobKey& key, const Blob& blob) {
  return {.key = key, .size_bytes = blob.size(), .checksum = checksum_of(blob)};
}

std::string hexadecimal(const BlobKey& key, size_t size_bytes) {
  return fmt::format("{:02x}", fmt::join(std::span(key).first(size_bytes), ""));
}

}  // namespace

bool is_blob_name(std::string_view name) {
  return name.find_first_not_of("0123456789abcdef-") == kStemCharacters &&
         name.substr(kStemCharacters).starts_with(kSuffix);
}

void make_private_folder(const fs::path& folder) {
  if (::access(folder.c_str(), F_OK) != 0) {
    create_folder(folder);
    ::chmod(folder.c_str(), S_IRWXU);
  }
  struct stat status {};
  if (::stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode))
    fail("{} is not a folder; choose another", quote_path(folder));
  if (status.st_uid != ::geteuid() || (status.st_mode & S_IWOTH) != 0)
    fail("other users can write to {}; choose a folder of your own", quote_path(folder));
}

Blob read_blob_file(const fs::path& path, const BlobKey& key, size_t size_bytes) {
  const File file = File::open(path);
  Header header;
  Blob blob(size_bytes);
  const bool has_size = file.size_bytes() == sizeof header + size_bytes;
  if (has_size) {
    file.read_at(0, std::as_writable_bytes(std::span(&header, 1)));
    file.read_at(sizeof header, blob);
  }
  if (!has_size || header != header_of(key, blob)) fail("{} is damaged or of another version", quote_path(path));
  return blob;
}

BlobFolder::BlobFolder(fs::path folder, uint64_t limit_bytes, const BlobKey& identity, Notice notice)
    : folder_(std::move(folder)),
      limit_bytes_(limit_bytes),
      name_start_(hexadecimal(identity, kIdentityBytes) + "-"),
      notice_(notice ? std::move(notice) : [](const std::string&) {}) {
  make_private_folder(folder_);
  const std::vector<Listed> files = list();
  const auto is_ours = [&](const Listed& file) { return file.path.filename().string().starts_with(name_start_); };
  if (!files.empty() && std::none_of(files.begin(), files.end(), is_ours)) {
    notice_(fmt::format("the prefixes saved in {} are of another model, drafter or version; prompts are recomputed",
                        quote_path(folder_)));
  }
}

fs::path BlobFolder::path_of(const BlobKey& key) const {
  return folder_ / (name_start_ + hexadecimal(key, kNameKeyBytes) + std::string(kSuffix));
}

std::vector<BlobFolder::Listed> BlobFolder::list() const {
  std::vector<Listed> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (!is_blob_name(entry->path().filename().string())) continue;
    std::error_code gone;
    const uint64_t size_bytes = entry->file_size(gone);
    if (!gone) files.push_back({entry->path(), entry->last_write_time(gone), size_bytes});
  }
  return files;
}

bool BlobFolder::has(const BlobKey& key) const { return ::access(path_of(key).c_str(), F_OK) == 0; }

bool BlobFolder::touch(const BlobKey& key) {
  last_touch_ = std::max(fs::file_time_type::clock::now(), last_touch_ + std::chrono::microseconds(1));
  std::error_code error;
  fs::last_write_time(path_of(key), last_touch_, error);
  return !error;
}

void BlobFolder::mark_outdated(const BlobKey& key) const {
  constexpr auto kOlderThanAnyUse = std::chrono::hours(10 * 365 * 24);
  std::error_code ignored;
  fs::last_write_time(path_of(key), fs::file_time_type::clock::now() - kOlderThanAnyUse, ignored);
}

std::optional<Blob> BlobFolder::read(const BlobKey& key, size_t size_bytes) {
  try {
    return read_blob_file(path_of(key), key, size_bytes);
  } catch (const Error& error) {
    std::error_code ignored;
    if (has(key)) notice_(fmt::format("a saved prefix is ignored and recomputed: {}", error.what()));
    fs::remove(path_of(key), ignored);
    return std::nullopt;
  }
}

// Deletes the least recently used files until `new_bytes` fit. The most recently used `kept_bytes` are spared.
void BlobFolder::evict_for(uint64_t new_bytes, uint64_t kept_bytes) {
  std::vector<Listed> files = list();
  std::sort(files.begin(), files.end(), [](const Listed& left, const Listed& right) { return left.used < right.used; });
  uint64_t used_bytes = 0;
  for (const Listed& file : files) used_bytes += file.size_bytes;
  std::error_code error;
  const uint64_t possible_bytes = used_bytes + fs::space(folder_, error).available;
  const uint64_t most_bytes =
      std::min(limit_bytes_ - lent_bytes_, possible_bytes - std::min(possible_bytes, kLeastFreeBytes));
  if (error || new_bytes + kept_bytes > most_bytes) {
    fail("{} has no room for its {}; {}", quote_path(folder_), format_bytes(new_bytes + kept_bytes),
         new_bytes + kept_bytes > limit_bytes_ - lent_bytes_ ? "raise --state-limit" : "free some space");
  }

  room_bytes_ = std::clamp(most_bytes / kListingsPerLimit, new_bytes, most_bytes - kept_bytes);
  for (auto file = files.begin(); used_bytes + room_bytes_ > most_bytes; used_bytes -= (file++)->size_bytes)
    fs::remove(file->path, error);
}

bool BlobFolder::make_room(std::span<const BlobPart> parts) try {
  make_private_folder(folder_);
  uint64_t new_bytes = 0;
  uint64_t kept_bytes = 0;
  for (const BlobPart& part : parts) (touch(part.key) ? kept_bytes : new_bytes) += sizeof(Header) + part.size_bytes;
  if (new_bytes > room_bytes_) evict_for(new_bytes, kept_bytes);
  room_bytes_ -= new_bytes;
  return true;
} catch (const Error& error) {
  note_once(error.what());
  return false;
}

void BlobFolder::lend_room(uint64_t size_bytes) {
  make_private_folder(folder_);
  if (size_bytes > room_bytes_) evict_for(size_bytes, 0);
  room_bytes_ -= size_bytes;
  lent_bytes_ += size_bytes;
}

fs::path BlobFolder::unused_path() const {
  make_private_folder(folder_);
  return unique_partial_path(path_of({}));
}

void BlobFolder::note_once(const std::string& line) {
  if (!std::exchange(has_noted_failure_, true)) notice_("a prefix is not saved on disk: " + line);
}

// Not synced: what a crash leaves half written fails its checksum.
void BlobFolder::write(const BlobKey& key, const Blob& blob, const Keeping& keeping) {
  try {
    const auto is_allowed = [&] { return !keeping.may_write || keeping.may_write(path_of(key)); };
    if (!is_allowed()) return;
    const Header header = header_of(key, blob);
    PendingFile pending(system_disk(), path_of(key), unique_partial_path(path_of(key)), PendingFile::Readers::kOwner);
    pending.write(0, std::as_bytes(std::span(&header, 1)));
    pending.write(sizeof header, blob);
    pending.publish_unsynced();
    touch(key);
    if (!is_allowed()) system_disk().remove(path_of(key));  // Its text was deleted meanwhile.
  } catch (const Error& error) {
    note_once(error.what());
  }
}

BlobStore::BlobStore(uint64_t memory_bytes, std::optional<BlobFolder> folder) : memory_bytes_(memory_bytes) {
  if (!folder) return;
  folder_ = std::make_unique<BlobFolder>(std::move(*folder));
  sealed_ = std::make_unique<SealedBlobs>(*folder_);
}

BlobStore::BlobStore(BlobStore&& other) noexcept = default;
BlobStore::~BlobStore() = default;

bool BlobStore::is_on_disk(const BlobKey& key, bool counts_sealed) const {
  return folder_ && ((counts_sealed && sealed_->has(key)) || folder_->has(key));
}

bool BlobStore::has(const BlobKey& key) const { return by_key_.contains(key) || is_on_disk(key, true); }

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

void BlobStore::resize_memory(uint64_t memory_bytes) {
  memory_bytes_ = memory_bytes;
  evict_for(0);
}

void BlobStore::touch_in_memory(const BlobKey& key) {
  if (const auto held = by_key_.find(key); held != by_key_.end())
    entries_.splice(entries_.end(), entries_, held->second);
}

void BlobStore::touch(const BlobKey& key) {
  touch_in_memory(key);
  if (!folder_) return;
  folder_->touch(key);
  sealed_->touch(key);
}

void BlobStore::mark_outdated(const BlobKey& key) {
  if (const auto held = by_key_.find(key); held != by_key_.end())
    entries_.splice(entries_.begin(), entries_, held->second);
  if (!folder_) return;
  folder_->mark_outdated(key);
  sealed_->mark_outdated(key);
}

void BlobStore::put(std::span<const BlobPart> parts, const Keeping& keeping) {
  // A state that is to outlive the process cannot rest on sealed parts.
  const bool counts_sealed = keeping.is_sealed || !keeping.is_on_disk_too;
  const auto write = [&](const BlobKey& key, const Blob& blob) {
    keeping.is_sealed ? sealed_->write(key, blob) : folder_->write(key, blob, keeping);
  };
  uint64_t size_bytes = 0;
  for (const BlobPart& part : parts) {
    if (by_key_.contains(part.key) || !is_on_disk(part.key, counts_sealed)) size_bytes += part.size_bytes;
    touch_in_memory(part.key);  // What is there already must not be evicted for the rest.
  }
  const bool fits_memory = aside_bytes_ + size_bytes <= memory_bytes_;
  const bool fits_folder =
      keeping.is_on_disk_too && folder_ && (keeping.is_sealed ? sealed_->make_room(parts) : folder_->make_room(parts));
  if (!fits_memory && !fits_folder) return;
  for (const BlobPart& part : parts) {
    const bool is_in_folder = folder_ && (folder_->touch(part.key) || (counts_sealed && sealed_->touch(part.key)));
    if (const auto held = by_key_.find(part.key); held != by_key_.end()) {
      if (fits_folder && !is_in_folder) write(part.key, held->second->second);
      touch_in_memory(part.key);
    } else if (!is_in_folder) {
      evict_for(part.size_bytes);
      Blob blob = part.make();
      if (fits_folder) write(part.key, blob);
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
  if (!is_on_disk(key, true)) return false;
  evict_for(size_bytes);
  const std::optional<Blob> blob = sealed_->has(key) ? sealed_->read(key, size_bytes) : folder_->read(key, size_bytes);
  if (blob) use(*blob);
  return blob.has_value();
}

}  // namespace millrace
