// The schema of stored work, in one database. docs/reference/formats.md describes it.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "engine/replies/database.h"

namespace millrace {

// The numbers of these two are part of the format.

// What may evict an item.
enum class Need : int8_t {
  kErased = -1,     // Only in memory, where it hides an item that the disk could not delete yet.
  kSpare = 0,       // The limits of size and age.
  kWanted = 1,      // Only age, since nobody has collected it or it is a conversation.
  kUnfinished = 2,  // Nothing.
};

enum class Track : int16_t {
  kPrefixFiles = 0,
  kContent = 1,
  kRequests = 2,
  kItems = 3,
  kEvents = 4,
  kResults = 5,
  kFailures = 6,
  kSnapshot = 7,
  kFirstChoice = 16,
};

struct StoredItem {
  std::string id;    // Its beginning says what kind of item it is.
  std::string head;  // JSON. It is empty while the item's parts are still being written.
  Need need = Need::kSpare;
  std::string owner;  // An item whose deletion takes this one along.
  int64_t created_microseconds = 0;
  int64_t used_microseconds = 0;

  int64_t created_seconds() const { return created_microseconds / 1'000'000; }
};

// An item's content comes in numbered parts, on several tracks.
struct StoredPart {
  Track track = Track::kContent;
  int64_t number = 0;
  std::string bytes;
};

class WorkTables {
 public:
  // In memory.
  WorkTables();
  // Creates it for its owner alone if it is missing. A file of a later version is an Error, and stays as it is.
  explicit WorkTables(const std::filesystem::path& file);

  void in_transaction(const std::function<void()>& work) { database_.in_transaction(work); }
  bool has_moved() const { return database_.has_moved(); }

  void put(const StoredItem& item);
  void put(std::string_view id, std::span<const StoredPart> parts);
  // With its parts.
  void erase(std::string_view id);
  // Returns whether there was anything.
  bool erase(std::string_view id, Track track);
  // Leaves no trace of what was erased in the write-ahead log. False if another process is reading that.
  bool empty_log();

  std::optional<StoredItem> find(std::string_view id);
  std::vector<StoredItem> list(std::string_view id_start, Need least);
  std::vector<std::string> owned_by(std::string_view id);
  // The first parts from this number on: at least one if there is any, and no more once they have `enough_bytes`.
  std::vector<StoredPart> read(std::string_view id, Track track, int64_t first_number, uint64_t enough_bytes);
  std::vector<int64_t> numbers(std::string_view id, Track track);

  uint64_t size_bytes();
  // Erases what was last used before that time, and then spare items until the rest fit.
  void evict(int64_t earliest_microseconds, uint64_t most_bytes,
             const std::function<void(const StoredItem&)>& before_each);
  // Writes all that is here over what `other` has.
  void copy_to(WorkTables& other);

  // Stores the value if there is one. Returns what is then stored.
  std::optional<int64_t> setting(std::string_view name, std::optional<int64_t> value = std::nullopt);

 private:
  void set_up();

  Database database_;
};

}  // namespace millrace
