#include "storage/reading/kept_experts.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/checksum.h"
#include "base/error.h"
#include "base/host_memory.h"
#include "base/record.h"
#include "base/units.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr RecordFormat kExpertFormat = {"MILLEXPT", 1, "delete it"};
constexpr uint64_t kRecordBytes = 52;
constexpr std::string_view kIncomingName = "incoming";
constexpr uint64_t kMostSpareBytes = 20'000'000'000;
constexpr uint64_t kSpareDivisor = 20;
// No writer that still lives takes this long over one expert.
constexpr auto kAbandonedAge = std::chrono::hours(1);

std::string file_name_of(ExpertId id) { return fmt::format("L{}-E{}.expert", id.layer, id.expert); }

}  // namespace

KeptExperts::KeptExperts(const fs::path& model_root, const Catalogue& catalogue, const Origin& origin,
                         std::optional<uint64_t> limit_bytes, DiskAccess& disk)
    : disk_(disk), root_(model_root), limit_bytes_(limit_bytes), layer_identities_(catalogue.experts.size()) {
  const fs::path folder = root_ / kKeptExpertsName;
  const std::vector<std::string> names = is_absent(folder) ? std::vector<std::string>() : list_folder(folder);
  for (uint32_t layer = 0; layer < catalogue.experts.size(); ++layer) {
    const std::vector<ShardRange>& experts = catalogue.experts[layer];
    if (experts.empty()) continue;
    file_bytes_ = kPageBytes + experts.front().size_bytes;
    if (const OriginFile* shard = origin.find(catalogue.shards[experts.front().shard].file_name)) {
      layer_identities_[layer] = checksum_of(bytes_of(shard->digest));
    }
    for (ExpertId id{layer}; id.expert < experts.size(); ++id.expert) {
      if (!std::binary_search(names.begin(), names.end(), file_name_of(id))) continue;
      std::error_code ignored;
      last_uses_[id] = fs::last_write_time(path_of(id), ignored);
    }
  }
}

fs::path KeptExperts::path_of(ExpertId id) const { return root_ / kKeptExpertsName / file_name_of(id); }

bool KeptExperts::has(ExpertId id) const {
  const std::lock_guard lock(mutex_);
  return last_uses_.contains(id);
}

std::vector<ExpertId> KeptExperts::list() const {
  const std::lock_guard lock(mutex_);
  std::vector<ExpertId> ids;
  ids.reserve(last_uses_.size());
  for (const auto& [id, last_use] : last_uses_) ids.push_back(id);
  return ids;
}

uint64_t KeptExperts::allowed_bytes() const {
  if (limit_bytes_) return *limit_bytes_;
  std::error_code error;
  const fs::path folder = root_ / kKeptExpertsName;
  const fs::space_info space = fs::space(is_absent(folder) ? root_ : folder, error);
  const uint64_t spare_bytes = std::min<uint64_t>(kMostSpareBytes, space.capacity / kSpareDivisor);
  // Others' files may have eaten into the spare room, which is no reason to throw downloads away.
  return last_uses_.size() * file_bytes_ + (error || space.available < spare_bytes ? 0 : space.available - spare_bytes);
}

size_t KeptExperts::room_in_experts() const {
  const std::lock_guard lock(mutex_);
  const size_t most = file_bytes_ > 0 ? allowed_bytes() / file_bytes_ : 0;
  return most - std::min(most, last_uses_.size());
}

bool KeptExperts::read(ExpertId id, std::span<std::byte> destination) const try {
  RecordReader record(File::open(path_of(id)), kRecordBytes, kExpertFormat);
  const auto identity = record.take<uint64_t>();
  record.check(identity == layer_identities_[id.layer] || identity == 0 || layer_identities_[id.layer] == 0);
  record.check(record.take<uint32_t>() == id.layer);
  record.check(record.take<uint32_t>() == id.expert);
  record.check(record.take<uint64_t>() == destination.size());
  File::open_uncached(path_of(id)).read_unaligned(kPageBytes, destination);
  return record.take<uint64_t>() == checksum_of(destination);
} catch (const Error&) {
  return false;
}

void KeptExperts::mark_used(ExpertId id) {
  const auto now = fs::file_time_type::clock::now();
  std::error_code ignored;
  fs::last_write_time(path_of(id), now, ignored);
  const std::lock_guard lock(mutex_);
  last_uses_[id] = now;
}

// For one more, whose place the caller takes before it lets go of the lock.
void KeptExperts::make_room() {
  const size_t most = allowed_bytes() / file_bytes_;
  if (last_uses_.size() < most) return;
  std::vector<std::pair<fs::file_time_type, ExpertId>> ages;
  ages.reserve(last_uses_.size());
  for (const auto& [id, last_use] : last_uses_) ages.emplace_back(last_use, id);
  const auto evicted_end = ages.end() - static_cast<ptrdiff_t>(std::max<size_t>(most, 1) - 1);
  std::nth_element(ages.begin(), evicted_end, ages.end());
  std::for_each(ages.begin(), evicted_end, [&](const auto& age) {
    ::unlink(path_of(age.second).c_str());
    last_uses_.erase(age.second);
  });
}

void KeptExperts::keep(ExpertId id, std::span<const std::byte> bytes) {
  RecordWriter record(kExpertFormat);
  record.put<uint64_t>(layer_identities_[id.layer]);
  record.put<uint32_t>(id.layer);
  record.put<uint32_t>(id.expert);
  record.put<uint64_t>(bytes.size());
  record.put<uint64_t>(checksum_of(bytes));
  std::string first_page = std::move(record).seal();
  first_page.resize(kPageBytes);

  const fs::path incoming = root_ / kKeptExpertsName / kIncomingName;
  {
    const std::lock_guard lock(mutex_);
    if (allowed_bytes() < file_bytes_) return;
  }
  if (is_absent(incoming)) disk_.create_folder(incoming);
  for (const std::string& name : list_folder(incoming)) {
    std::error_code error;
    const auto written = fs::last_write_time(incoming / name, error);
    if (!error && written < fs::file_time_type::clock::now() - kAbandonedAge) fs::remove(incoming / name, error);
  }
  PendingFile pending(disk_, path_of(id), unique_partial_path(incoming / file_name_of(id)));
  pending.write(0, bytes_of(first_page));
  pending.write(kPageBytes, bytes);

  const std::lock_guard lock(mutex_);
  last_uses_.erase(id);
  make_room();
  pending.publish_unsynced();
  last_uses_[id] = fs::file_time_type::clock::now();
}

void KeptExperts::remove_folder_if_empty() {
  if (!list().empty()) return;
  std::error_code ignored;
  fs::remove_all(root_ / kKeptExpertsName / kIncomingName, ignored);
  ::rmdir((root_ / kKeptExpertsName).c_str());
}

void KeptExperts::remove(ExpertId id) {
  const std::lock_guard lock(mutex_);
  disk_.remove(path_of(id));
  last_uses_.erase(id);
}

}  // namespace millrace
