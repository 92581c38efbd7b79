#include "engine/replies/work_tables.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"

namespace millrace {
namespace {

constexpr int64_t kApplicationId = 0x4d494c4c;  // "MILL"
constexpr int64_t kSchemaVersion = 1;

constexpr const char* kSchema = R"(
CREATE TABLE items (id TEXT PRIMARY KEY, head TEXT NOT NULL, need INTEGER NOT NULL, owner TEXT NOT NULL,
                    created_microseconds INTEGER NOT NULL, used_microseconds INTEGER NOT NULL);
CREATE INDEX items_by_use ON items (need, used_microseconds);
CREATE INDEX items_by_owner ON items (owner);
CREATE TABLE parts (item INTEGER NOT NULL, track INTEGER NOT NULL, number INTEGER NOT NULL, bytes BLOB NOT NULL,
                    PRIMARY KEY (item, track, number));
CREATE TABLE settings (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
)";

constexpr std::string_view kPutPart = "INSERT OR REPLACE INTO parts VALUES (?, ?, ?, ?)";

// A reply has a part for each token, which its id would outweigh many times.
int64_t short_id(std::string_view id) { return static_cast<int64_t>(checksum_of(bytes_of(id))); }

template <typename Enum>
int64_t stored(Enum value) {
  return static_cast<int64_t>(value);
}

StoredItem item_in(const Database::Row& row) {
  return {row.text(0), row.text(1), static_cast<Need>(row.number(2)), row.text(3), row.number(4), row.number(5)};
}

// SQLite gives its log the permissions of the file. Closing a file that exists would drop SQLite's locks on it.
std::string created_privately(const std::filesystem::path& file) {
  const int descriptor = ::open(file.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor < 0 && errno != EEXIST) fail("{}; check the folder's space and permissions", describe_errno(errno));
  if (descriptor >= 0) ::close(descriptor);
  ::chmod(file.c_str(), S_IRUSR | S_IWUSR);
  return std::filesystem::absolute(file);
}

}  // namespace

WorkTables::WorkTables() : database_(":memory:") { set_up(); }

WorkTables::WorkTables(const std::filesystem::path& file) : database_(created_privately(file)) {
  set_up();
  // A commit then survives a kill without waiting for the drive. A power cut may take the last ones, and breaks
  // nothing.
  database_.run_script("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL");
}

void WorkTables::set_up() {
  const auto is_new = [this] { return database_.number("SELECT count(*) FROM sqlite_master") == 0; };
  database_.run_script("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY");
  if (is_new()) {
    database_.run_script("PRAGMA auto_vacuum = FULL");
    database_.in_transaction([&] {
      if (!is_new()) return;  // Another process came first.
      database_.run_script(fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}; {}", kApplicationId,
                                       kSchemaVersion, kSchema));
    });
  }
  if (database_.number("PRAGMA application_id") != kApplicationId) fail("it is not Millrace's; move the file away");
  if (const int64_t version = database_.number("PRAGMA user_version"); version != kSchemaVersion)
    fail("it has version {}, and this program knows version {}; upgrade Millrace", version, kSchemaVersion);
}

void WorkTables::put(const StoredItem& item) {
  database_.run("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?, ?)",
                {item.id, item.head, stored(item.need), item.owner, item.created_microseconds, item.used_microseconds});
}

void WorkTables::put(std::string_view id, std::span<const StoredPart> parts) {
  for (const StoredPart& part : parts)
    database_.run(kPutPart, {short_id(id), stored(part.track), part.number, Database::Bytes{part.bytes}});
}

void WorkTables::erase(std::string_view id) {
  database_.run("DELETE FROM items WHERE id = ?", {id});
  database_.run("DELETE FROM parts WHERE item = ?", {short_id(id)});
}

bool WorkTables::erase(std::string_view id, Track track) {
  database_.run("DELETE FROM parts WHERE item = ? AND track = ?", {short_id(id), stored(track)});
  return database_.number("SELECT changes()") > 0;
}

bool WorkTables::empty_log() {
  // All replies wait meanwhile, and a reader may stay for ever.
  database_.run_script("PRAGMA busy_timeout = 200");
  const bool is_empty = database_.number("PRAGMA wal_checkpoint(TRUNCATE)") == 0;
  database_.run_script(fmt::format("PRAGMA busy_timeout = {}", Database::kPatienceMilliseconds));
  return is_empty;
}

std::optional<StoredItem> WorkTables::find(std::string_view id) {
  std::optional<StoredItem> item;
  database_.run("SELECT * FROM items WHERE id = ?", {id}, [&](const Database::Row& row) {
    item = item_in(row);
    return false;
  });
  return item;
}

std::vector<StoredItem> WorkTables::list(std::string_view id_start, Need least) {
  std::vector<StoredItem> items;
  // Few items are unfinished, and the server asks for them often.
  database_.run(least == Need::kUnfinished
                    ? "SELECT * FROM items INDEXED BY items_by_use WHERE id BETWEEN ?1 AND ?1 || '~' AND need = ?2"
                    : "SELECT * FROM items WHERE id BETWEEN ?1 AND ?1 || '~' AND need >= ?2",
                {id_start, stored(least)}, [&](const Database::Row& row) {
                  items.push_back(item_in(row));
                  return true;
                });
  return items;
}

std::vector<std::string> WorkTables::owned_by(std::string_view id) {
  std::vector<std::string> ids;
  database_.run("SELECT id FROM items WHERE owner = ?", {id}, [&](const Database::Row& row) {
    ids.push_back(row.text(0));
    return true;
  });
  return ids;
}

std::vector<StoredPart> WorkTables::read(std::string_view id, Track track, int64_t first_number,
                                         uint64_t enough_bytes) {
  std::vector<StoredPart> parts;
  uint64_t read_bytes = 0;
  database_.run("SELECT number, bytes FROM parts WHERE item = ? AND track = ? AND number >= ? ORDER BY number",
                {short_id(id), stored(track), first_number}, [&](const Database::Row& row) {
                  parts.push_back({track, row.number(0), row.text(1)});
                  read_bytes += sizeof(StoredPart) + parts.back().bytes.size();
                  return read_bytes < enough_bytes;
                });
  return parts;
}

std::vector<int64_t> WorkTables::numbers(std::string_view id, Track track) {
  std::vector<int64_t> found;
  database_.run("SELECT number FROM parts WHERE item = ? AND track = ? ORDER BY number", {short_id(id), stored(track)},
                [&](const Database::Row& row) {
                  found.push_back(row.number(0));
                  return true;
                });
  return found;
}

uint64_t WorkTables::size_bytes() {
  const int64_t pages = database_.number("PRAGMA page_count") - database_.number("PRAGMA freelist_count");
  return static_cast<uint64_t>(pages * database_.number("PRAGMA page_size"));
}

void WorkTables::evict(int64_t earliest_microseconds, uint64_t most_bytes,
                       const std::function<void(const StoredItem&)>& before_each) {
  const auto next_victim = [&] {
    std::optional<StoredItem> item;
    const auto take = [&](const Database::Row& row) {
      item = item_in(row);
      return false;
    };
    database_.run("SELECT * FROM items WHERE need IN (0, 1) AND used_microseconds < ?", {earliest_microseconds}, take);
    if (!item && size_bytes() > most_bytes)
      database_.run("SELECT * FROM items WHERE need = 0 ORDER BY used_microseconds", {}, take);
    return item;
  };
  while (const std::optional<StoredItem> item = next_victim()) {
    before_each(*item);
    in_transaction([&] { erase(item->id); });
  }
}

void WorkTables::copy_to(WorkTables& other) {
  for (const StoredItem& item : list("", Need::kErased))
    item.need == Need::kErased ? other.erase(item.id) : other.put(item);
  database_.run("SELECT * FROM parts", {}, [&](const Database::Row& row) {
    other.database_.run(kPutPart, {row.number(0), row.number(1), row.number(2), Database::Bytes{row.text(3)}});
    return true;
  });
}

std::optional<int64_t> WorkTables::setting(std::string_view name, std::optional<int64_t> value) {
  if (value) database_.run("INSERT OR REPLACE INTO settings VALUES (?, ?)", {name, *value});
  database_.run("SELECT value FROM settings WHERE name = ?", {name}, [&](const Database::Row& row) {
    value = row.number(0);
    return false;
  });
  return value;
}

}  // namespace millrace
