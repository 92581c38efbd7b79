#include "storage/inventory/verdicts.h"

#include <mutex>

#include "base/checksum.h"
#include "base/disk_access.h"
#include "base/record.h"
#include "base/system.h"

namespace millrace {
namespace {

constexpr RecordFormat kVerdictsFormat = {"MILLVERD", 1, "delete it"};
constexpr size_t kMostVerdicts = 4096;

using Verdicts = std::vector<std::pair<uint64_t, uint8_t>>;  // The oldest first.

std::filesystem::path verdicts_path() { return user_state_folder() / "checksums" / "verdicts"; }

Verdicts read_verdicts() try {
  RecordReader reader(verdicts_path(), kVerdictsFormat);
  Verdicts verdicts(reader.take_count(sizeof(uint64_t) + 1));
  for (auto& verdict : verdicts) verdict = {reader.take<uint64_t>(), reader.take<uint8_t>()};
  return verdicts;
} catch (const Error&) {
  return {};
}

}  // namespace

std::optional<uint8_t> recall_verdict(std::string_view question) {
  const uint64_t wanted = checksum_of(bytes_of(question));
  for (const auto& [key, verdict] : read_verdicts()) {
    if (key == wanted) return verdict;
  }
  return std::nullopt;
}

void remember_verdict(std::string_view question, uint8_t verdict) try {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Verdicts verdicts = read_verdicts();
  const uint64_t key = checksum_of(bytes_of(question));
  std::erase_if(verdicts, [&](const auto& entry) { return entry.first == key; });
  if (verdicts.size() >= kMostVerdicts) verdicts.erase(verdicts.begin());
  verdicts.emplace_back(key, verdict);
  RecordWriter writer(kVerdictsFormat);
  writer.put<uint32_t>(verdicts.size());
  for (const auto& entry : verdicts) {
    writer.put<uint64_t>(entry.first);
    writer.put<uint8_t>(entry.second);
  }
  write_cache_file(verdicts_path(), std::move(writer).seal());
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the file is then read again.
}

}  // namespace millrace
