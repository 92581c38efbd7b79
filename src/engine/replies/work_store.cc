#include "engine/replies/work_store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <map>
#include <utility>

#include "base/checksum.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "base/units.h"

namespace millrace {
namespace {

constexpr const char* kDatabaseName = "work.sqlite";
constexpr const char* kClaimsName = "work.lock";

constexpr int64_t kDayMicroseconds = 86'400'000'000;
constexpr int64_t kDefaultLimitBytes = 1'000'000'000;
constexpr int64_t kDefaultLimitMicroseconds = 30 * kDayMicroseconds;
constexpr uint64_t kMemoryLimitBytes = 32 * kMiB;
constexpr uint64_t kReadBytes = 64 * kKiB;
constexpr double kSecondsBetweenAttempts = 2;
// A long chain of responses is not written again for every request.
constexpr int64_t kFreshUseMicroseconds = 1'000'000;

int64_t place_of(std::string_view text) { return static_cast<int64_t>(checksum_of(bytes_of(text)) >> 2); }

// One byte for each id. A file system without locks refuses nobody.
bool lock_byte(const File& file, std::string_view id, short kind) {
  struct flock range {};
  range.l_type = kind;
  range.l_whence = SEEK_SET;
  range.l_start = place_of(id);
  range.l_len = 1;
  return ::fcntl(file.descriptor(), F_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

}  // namespace

int64_t unix_microseconds() {
  using namespace std::chrono;
  return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
}

std::string random_id(std::string_view start) {
  return fmt::format("{}{:016x}{:016x}", start, random_bits(), random_bits());
}

std::string ordered_id(std::string_view start) {
  return fmt::format("{}{:016x}{:016x}", start, unix_microseconds(), random_bits());
}

WorkStore::WorkStore(WorkStoreOptions options) : options_(std::move(options)) {
  if (!has_folder()) memory_.emplace();
  tidy();
}

WorkStore::~WorkStore() {
  next_attempt_seconds_ = 0;
  try {
    write_what_waits();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the failure that left work waiting has had its notice.
  }
}

void WorkStore::open_disk() {
  disk_.reset();
  make_private_folder(*options_.folder);
  const std::filesystem::path claims = *options_.folder / kClaimsName;
  if (!claims_file_ || is_absent(claims)) {
    claims_file_ = File::create(claims);
    ::fchmod(claims_file_->descriptor(), S_IRUSR | S_IWUSR);
    for (const std::string& id : claimed_) lock_byte(*claims_file_, id, F_WRLCK);
  }
  WorkTables tables(*options_.folder / kDatabaseName);
  if (options_.limit_bytes)
    tables.setting("limit_bytes", static_cast<int64_t>(std::min<uint64_t>(*options_.limit_bytes, INT64_MAX)));
  if (options_.limit_days)
    tables.setting("limit_microseconds", static_cast<int64_t>(*options_.limit_days * kDayMicroseconds));
  disk_.emplace(std::move(tables));
}

bool WorkStore::on_disk(const std::function<void(WorkTables&)>& work) {
  const bool is_open = disk_ && !disk_->has_moved();
  if (!has_folder() || (!is_open && now_seconds() < next_attempt_seconds_)) return false;
  try {
    if (!is_open) open_disk();
    work(*disk_);
    return true;
  } catch (const Error& error) {
    next_attempt_seconds_ = now_seconds() + kSecondsBetweenAttempts;
    if (options_.notice && !std::exchange(has_noted_failure_, true)) {
      options_.notice(fmt::format("work is not stored in {}, and would not survive a restart: {}",
                                  quote_path(*options_.folder / kDatabaseName), error.what()));
    }
    return false;
  }
}

void WorkStore::write_what_waits() {
  if (now_seconds() < next_attempt_seconds_) return;
  if (memory_ && on_disk([&](WorkTables& disk) { disk.in_transaction([&] { memory_->copy_to(disk); }); })) {
    memory_.reset();
    if (options_.notice && std::exchange(has_noted_failure_, false)) options_.notice("work is stored on disk again");
  }
  if (memory_ || !is_log_stale_ || now_seconds() < next_emptying_seconds_) return;
  on_disk([this](WorkTables& disk) { is_log_stale_ = !disk.empty_log(); });
  if (is_log_stale_) next_emptying_seconds_ = now_seconds() + kSecondsBetweenAttempts;
}

// Returns whether it reached the disk.
bool WorkStore::write(const std::function<void(WorkTables&)>& change) {
  if (!memory_ && on_disk([&](WorkTables& disk) { disk.in_transaction([&] { change(disk); }); })) return true;
  if (!memory_) memory_.emplace();
  change(*memory_);
  write_what_waits();
  return !memory_;
}

void WorkStore::put(StoredItem item, std::span<const StoredPart> parts) {
  const std::lock_guard lock(mutex_);
  item.used_microseconds = unix_microseconds();
  if (item.created_microseconds == 0) item.created_microseconds = item.used_microseconds;
  tidy();  // First, so that an item is never evicted for its own size as it is written.
  write([&](WorkTables& tables) {
    tables.put(item);
    tables.put(item.id, parts);
  });
}

bool WorkStore::update(std::string_view id, const std::function<void(StoredItem&)>& change) {
  const std::lock_guard lock(mutex_);
  std::optional<StoredItem> item = find(id);
  if (!item) return false;
  change(*item);
  item->used_microseconds = unix_microseconds();
  write([&](WorkTables& tables) { tables.put(*item); });
  return true;
}

bool WorkStore::add(std::string_view id, std::span<const StoredPart> parts) {
  const std::lock_guard lock(mutex_);
  if (!find(id)) return false;
  write([&](WorkTables& tables) { tables.put(id, parts); });
  return true;
}

void WorkStore::mark_used(const StoredItem& item) {
  if (unix_microseconds() - item.used_microseconds > kFreshUseMicroseconds) update(item.id, [](StoredItem&) {});
}

void WorkStore::erase_prefixes(std::string_view id, int64_t last_use_microseconds) {
  read(id, Track::kPrefixFiles, 0, [&](const StoredPart& part) {
    const std::filesystem::path file = part.bytes;
    std::error_code ignored;
    if (is_blob_name(file.filename().string()) &&
        std::cmp_less_equal(written_nanoseconds(file) / 1000, last_use_microseconds))
      std::filesystem::remove(file, ignored);
  });
}

std::vector<std::string> WorkStore::owned_by(std::string_view id) {
  std::vector<std::string> ids = memory_ ? memory_->owned_by(id) : std::vector<std::string>();
  on_disk([&](WorkTables& disk) { std::ranges::move(disk.owned_by(id), std::back_inserter(ids)); });
  return ids;
}

void WorkStore::erase_owned_by(std::string_view id) {
  const std::lock_guard lock(mutex_);
  for (const std::string& owned : owned_by(id)) erase(owned);
}

bool WorkStore::erase(std::string_view id) {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> ids = {std::string(id)};
  for (size_t next = 0; next < ids.size(); ++next) {
    std::ranges::move(owned_by(ids[next]), std::back_inserter(ids));
    erase_prefixes(ids[next]);
  }
  next_attempt_seconds_ = next_emptying_seconds_ = 0;
  is_log_stale_ = has_folder();
  write([&](WorkTables& tables) {
    for (const std::string& each : ids) {
      tables.erase(each);
      if (has_folder() && memory_ && &tables == &*memory_) tables.put({.id = each, .need = Need::kErased});
    }
  });
  write_what_waits();
  return !is_log_stale_;
}

void WorkStore::erase(std::string_view id, Track track) {
  const std::lock_guard lock(mutex_);
  on_disk([&](WorkTables& disk) { is_log_stale_ |= disk.erase(id, track); });
  if (memory_) memory_->erase(id, track);
}

std::optional<StoredItem> WorkStore::find(std::string_view id) {
  const std::lock_guard lock(mutex_);
  std::optional<StoredItem> item = memory_ ? memory_->find(id) : std::nullopt;
  if (!item) on_disk([&](WorkTables& disk) { item = disk.find(id); });
  return item && item->need != Need::kErased ? item : std::nullopt;
}

std::vector<StoredItem> WorkStore::list(std::string_view id_start, Need least) {
  const std::lock_guard lock(mutex_);
  std::vector<StoredItem> items;
  on_disk([&](WorkTables& disk) { items = disk.list(id_start, least); });
  if (memory_) {
    std::erase_if(items, [&](const StoredItem& item) { return memory_->find(item.id).has_value(); });
    for (StoredItem& item : memory_->list(id_start, least)) items.push_back(std::move(item));
  }
  std::ranges::sort(items, std::greater(), &StoredItem::created_microseconds);
  return items;
}

void WorkStore::read(std::string_view id, Track track, int64_t first_number,
                     const std::function<void(StoredPart)>& take) {
  while (true) {
    std::map<int64_t, StoredPart> parts;
    int64_t last_number = INT64_MAX;  // Up to which both have given all that they have.
    const auto gather = [&](WorkTables& tables) {
      std::vector<StoredPart> found = tables.read(id, track, first_number, kReadBytes);
      if (!found.empty()) last_number = std::min(last_number, found.back().number);
      for (StoredPart& part : found) parts[part.number] = std::move(part);
    };
    {
      const std::lock_guard lock(mutex_);
      on_disk(gather);
      if (memory_) gather(*memory_);
    }
    if (parts.empty()) return;
    for (auto part = parts.begin(); part != parts.end() && part->first <= last_number; ++part)
      take(std::move(part->second));
    first_number = last_number + 1;
  }
}

std::string WorkStore::read_part(std::string_view id, Track track, int64_t number) {
  const std::lock_guard lock(mutex_);
  std::string bytes;
  const auto look = [&](WorkTables& tables) {
    for (StoredPart& part : tables.read(id, track, number, 0)) {
      if (part.number == number) bytes = std::move(part.bytes);
    }
  };
  on_disk(look);
  if (memory_) look(*memory_);
  return bytes;
}

std::set<int64_t> WorkStore::numbers(std::string_view id, Track track) {
  const std::lock_guard lock(mutex_);
  std::set<int64_t> all;
  const auto gather = [&](WorkTables& tables) {
    for (const int64_t number : tables.numbers(id, track)) all.insert(number);
  };
  on_disk(gather);
  if (memory_) gather(*memory_);
  return all;
}

WorkStore::Claim WorkStore::claim(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (claimed_.contains(id) || (claims_file_ && !lock_byte(*claims_file_, id, F_WRLCK))) return nullptr;
  claimed_.insert(id);
  return {this, [id](WorkStore* store) {
            const std::lock_guard releasing(store->mutex_);
            store->claimed_.erase(id);
            if (store->claims_file_) lock_byte(*store->claims_file_, id, F_UNLCK);
          }};
}

bool WorkStore::is_claimed(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return claim(id) == nullptr;
}

Keeping WorkStore::keeping_with(std::string id, Need least) {
  return {true, [this, id = std::move(id), least](const std::filesystem::path& file) {
            const std::optional<StoredItem> item = find(id);
            const std::string path = std::filesystem::absolute(file);
            return item && item->need >= least && add(id, {Track::kPrefixFiles, place_of(path), path});
          }};
}

uint64_t WorkStore::limit_bytes() {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = std::min(kMemoryLimitBytes, options_.limit_bytes.value_or(kMemoryLimitBytes));
  if (!memory_) on_disk([&](WorkTables& disk) { bytes = disk.setting("limit_bytes").value_or(kDefaultLimitBytes); });
  return bytes;
}

bool WorkStore::tidy() {
  const std::lock_guard lock(mutex_);
  write_what_waits();
  const uint64_t most_bytes = limit_bytes();
  bool fits = true;
  const auto apply_limits = [&](WorkTables& tables) {
    const int64_t most_microseconds = options_.limit_days
                                          ? static_cast<int64_t>(*options_.limit_days * kDayMicroseconds)
                                          : tables.setting("limit_microseconds").value_or(kDefaultLimitMicroseconds);
    tables.evict(unix_microseconds() - most_microseconds, most_bytes, [this](const StoredItem& item) {
      erase_prefixes(item.id, item.used_microseconds + kFreshUseMicroseconds);
      is_log_stale_ = has_folder();
    });
    fits = tables.size_bytes() <= most_bytes;
  };
  if (memory_) apply_limits(*memory_);
  if (!memory_) on_disk(apply_limits);
  write_what_waits();
  return fits;
}

}  // namespace millrace
