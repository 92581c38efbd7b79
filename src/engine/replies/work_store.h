// What a user's requests leave behind: replies under way, responses, files, batches and conversations.
#pragma once

#include <mutex>
#include <set>

#include "base/file.h"
#include "base/progress.h"
#include "engine/prefixes/blob_store.h"
#include "engine/replies/work_tables.h"

namespace millrace {

// How the ids of each kind begin.
inline constexpr std::string_view kReplyKind = "reply_";
inline constexpr std::string_view kResponseKind = "resp_";
inline constexpr std::string_view kFileKind = "file-";
inline constexpr std::string_view kBatchKind = "batch_";
inline constexpr std::string_view kConversationKind = "conv_";

// `start` and 32 hexadecimal digits.
std::string random_id(std::string_view start);
// The same, but later ones sort after earlier ones.
std::string ordered_id(std::string_view start);
int64_t unix_microseconds();

struct WorkStoreOptions {
  std::optional<std::filesystem::path> folder;  // Without one, all stays in memory.
  // The folder remembers these two, so that a command without them evicts nothing that another keeps.
  std::optional<uint64_t> limit_bytes;
  std::optional<double> limit_days;
  Notice notice;
};

// Any thread may use it, and several processes may share its folder. What the disk does not take waits in memory, with
// a notice, and is written once the disk takes it. So no fault of the disk is an Error.
class WorkStore {
 public:
  // While it lives, no other thread or process gets one for the same id. A kill releases it.
  using Claim = std::shared_ptr<void>;

  explicit WorkStore(WorkStoreOptions options);
  WorkStore(const WorkStore&) = delete;
  WorkStore& operator=(const WorkStore&) = delete;
  ~WorkStore();

  bool has_folder() const { return options_.folder.has_value(); }

  // Creates or replaces the item, together with these parts. Its earlier parts stay.
  void put(StoredItem item, std::span<const StoredPart> parts = {});
  // These two do nothing and return false if the item is gone. A change counts as a use.
  bool update(std::string_view id, const std::function<void(StoredItem&)>& change);
  bool add(std::string_view id, std::span<const StoredPart> parts);
  bool add(std::string_view id, const StoredPart& part) { return add(id, {&part, 1}); }
  void mark_used(const StoredItem& item);

  // Overwrites the item and all that it owns, and deletes their saved prefixes. False if the disk has not done so yet.
  bool erase(std::string_view id);
  void erase(std::string_view id, Track track);
  void erase_owned_by(std::string_view id);
  // It spares those that were used after that time, since they are then of use to others.
  void erase_prefixes(std::string_view id, int64_t last_use_microseconds = INT64_MAX);

  std::optional<StoredItem> find(std::string_view id);
  // The newest first.
  std::vector<StoredItem> list(std::string_view id_start, Need least = Need::kSpare);
  // In order, from that number on. Only a few parts are in memory at once, and `take` may use the store.
  void read(std::string_view id, Track track, int64_t first_number, const std::function<void(StoredPart)>& take);
  // Empty if it is missing.
  std::string read_part(std::string_view id, Track track, int64_t number = 0);
  std::set<int64_t> numbers(std::string_view id, Track track);

  // Null if somebody else has it.
  Claim claim(const std::string& id);
  bool is_claimed(const std::string& id);

  // For saved prefixes that are deleted with this item. None is written once its need is below `least`.
  Keeping keeping_with(std::string id, Need least = Need::kSpare);

  uint64_t limit_bytes();
  // Applies the limits, and writes what waits in memory. Returns whether all that is left is within the limits.
  bool tidy();

 private:
  bool on_disk(const std::function<void(WorkTables&)>& work);
  bool write(const std::function<void(WorkTables&)>& change);
  void open_disk();
  std::vector<std::string> owned_by(std::string_view id);
  void write_what_waits();

  WorkStoreOptions options_;
  std::recursive_mutex mutex_;
  std::optional<WorkTables> disk_;
  std::optional<WorkTables> memory_;  // Newer than the disk, while there is any.
  double next_attempt_seconds_ = 0;
  bool has_noted_failure_ = false;
  bool is_log_stale_ = false;  // It still holds what was erased.
  double next_emptying_seconds_ = 0;
  std::optional<File> claims_file_;
  std::set<std::string> claimed_;
};

}  // namespace millrace
