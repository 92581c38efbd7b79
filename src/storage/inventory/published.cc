#include "storage/inventory/published.h"

#include <mutex>

#include "base/checksum.h"
#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "base/record.h"
#include "base/system.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/hub/names.h"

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

namespace {

constexpr RecordFormat kProvenFormat = {"MILLPROV", 1, "delete it"};

// Its lines are the commit, the digest and a time.
std::string digest_in_client_note(const std::filesystem::path& path) try {
  if (is_absent(path)) return {};
  const std::string text = read_text_file(path, kKiB);
  const size_t begin = text.find('\n') + 1;
  return text.substr(begin, text.find_first_of("\r\n", begin) - begin);
} catch (const Error&) {
  return {};
}

std::string digest_question(const RemoteFile& file, uint64_t stamp) {
  return fmt::format("digest {} stamp {}", file.digest, stamp);
}

std::filesystem::path proven_path(const RemoteFile& file) {
  return user_state_folder() / "checksums" / fmt::format("{:016x}.proven", checksum_of(bytes_of(file.digest)));
}

void remember_checksums(const RemoteFile& file, const ExtentGrid& grid, std::span<const uint64_t> checksums) try {
  RecordWriter writer(kProvenFormat);
  writer.put_text(file.digest);
  writer.put<uint32_t>(grid.extent_bytes());
  writer.put<uint32_t>(checksums.size());
  for (const uint64_t checksum : checksums) writer.put<uint64_t>(checksum);
  write_cache_file(proven_path(file), std::move(writer).seal());
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the shard is then read again.
}

}  // namespace

std::vector<uint64_t> PublishedDigest::recall_checksums(const ExtentGrid& grid, size_t shard) const try {
  if (is_absent(proven_path(file))) return {};
  RecordReader reader(proven_path(file), kProvenFormat);
  reader.check(reader.take_text() == file.digest && reader.take<uint32_t>() == grid.extent_bytes());
  std::vector<uint64_t> checksums(reader.take_count(sizeof(uint64_t)));
  reader.check(checksums.size() == grid.extents_of_shard(shard).size());
  for (uint64_t& checksum : checksums) checksum = reader.take<uint64_t>();
  return checksums;
} catch (const Error&) {
  return {};
}

std::optional<bool> PublishedDigest::recall_match(const File& copy) const {
  const std::optional<uint8_t> verdict = recall_verdict(digest_question(file, file_stamp(copy.path())));
  return verdict ? std::optional(*verdict != 0) : std::nullopt;
}

std::vector<uint64_t> PublishedDigest::prove(const File& copy, const ExtentGrid& grid, size_t shard,
                                             const ExtentVisit& visit) const {
  if (recall_match(copy) == false) return {};
  const uint64_t stamp = file_stamp(copy.path());
  Digester digester(file);
  std::vector<uint64_t> checksums;
  const HostMemory buffer = make_extent_buffer();
  const IndexRange extents = grid.extents_of_shard(shard);
  for (size_t extent = extents.first; extent < extents.end; ++extent) {
    const ShardRange range = grid.range_of(extent);
    const std::span<const std::byte> bytes = read_extent(copy, range.offset, range.size_bytes, buffer);
    digester.update(bytes);
    checksums.push_back(checksum_of(bytes));
    visit(extent, bytes);
  }
  const bool matches = digester.matches();
  remember_verdict(digest_question(file, stamp), matches ? 1 : 0);
  if (!matches) return {};
  remember_checksums(file, grid, checksums);
  return checksums;
}

std::optional<PublishedDigest> published_digest(const std::filesystem::path& root, const std::optional<Origin>& origin,
                                                const Shard& listed) {
  // Its headers are made anew, so its shards have no digest.
  if (is_deltafin_root(root)) return std::nullopt;
  const auto remedy = [](std::string_view action, const std::filesystem::path& note) {
    return fmt::format("if you put other weights there on purpose, delete {}, and otherwise {}", quote_path(note),
                       action);
  };
  if (const OriginFile* file = origin ? origin->find(listed.file_name) : nullptr) {
    return PublishedDigest{
        {file->name, file->size_bytes, file->digest},
        remedy("move the shard out of the folder and run " + command_for("setup", root), root / kOriginName)};
  }
  const std::filesystem::path target = real_path(root / listed.file_name);
  if (target.parent_path().filename() == "blobs" && is_sha256(target.filename().native())) {
    return PublishedDigest{{listed.file_name, listed.size_bytes, target.filename()},
                           fmt::format("delete {} and download it again", quote_path(target))};
  }
  // A folder of links has no notes of its own.
  const std::filesystem::path note =
      target.parent_path() / ".cache/huggingface/download" / (listed.file_name + ".metadata");
  if (std::string digest = digest_in_client_note(note); is_sha256(digest)) {
    return PublishedDigest{{listed.file_name, listed.size_bytes, std::move(digest)},
                           remedy("delete the shard and download it again", note)};
  }
  return std::nullopt;
}

void for_each_with_progress(size_t count, uint64_t total_bytes, const ByteProgress& progress, const ShardTask& task) {
  constexpr size_t kThreads = 8;
  std::atomic<uint64_t> done_bytes = 0;
  const auto run_task = [&](size_t index, const Cancellation& stopping) {
    task(index, [&](uint64_t bytes) {
      stopping.throw_if_requested();
      done_bytes += bytes;
    });
  };
  Background(kThreads, {}, Cancellation::never()).for_each(count, run_task, [&] {
    if (progress) progress(done_bytes, total_bytes);
  });
}

}  // namespace millrace
