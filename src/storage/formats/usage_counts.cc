#include "storage/formats/usage_counts.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"
#include "base/system.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/pack_file.h"

namespace millrace {
namespace {

// The file is a row of little-endian 64-bit words: the version, the signature, the layers, the experts, the counts,
// and a checksum of all before it.
constexpr uint64_t kVersion = 1;
constexpr std::string_view kSignature = "MILLUSES";
constexpr size_t kWordBytes = 8;
constexpr size_t kVersionWord = 0;
constexpr size_t kSignatureWord = 1;
constexpr size_t kLayersWord = 2;
constexpr size_t kExpertsWord = 3;
constexpr size_t kHeaderWords = 4;

constexpr double kLockPatienceSeconds = 30;

void append_word(uint64_t word, std::string& bytes) {
  for (size_t byte = 0; byte < kWordBytes; ++byte) bytes += static_cast<char>(word >> (8 * byte));
}

uint64_t word_at(std::string_view bytes, size_t index) {
  uint64_t word = 0;
  for (size_t byte = 0; byte < kWordBytes; ++byte) {
    word |= uint64_t{static_cast<uint8_t>(bytes[index * kWordBytes + byte])} << (8 * byte);
  }
  return word;
}

std::string encode(const UsageCounts& counts) {
  std::string bytes;
  append_word(kVersion, bytes);
  bytes += kSignature;
  append_word(counts.layers(), bytes);
  append_word(counts.experts(), bytes);
  for (size_t layer = 0; layer < counts.layers(); ++layer) {
    for (size_t expert = 0; expert < counts.experts(); ++expert) append_word(counts.at(layer, expert), bytes);
  }
  append_word(checksum_of(bytes_of(bytes)), bytes);
  return bytes;
}

std::string read_start(const File& file, size_t size_bytes) {
  std::string bytes(size_bytes, '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

// Adds the file's counts to `sum`, or returns why they are worthless. Throws where the file must be kept.
std::optional<std::string_view> add_stored(const std::filesystem::path& path, UsageCounts& sum) {
  constexpr std::string_view kDamaged = "are damaged";
  if (is_absent(path)) return std::nullopt;
  const File file = File::open(path);
  const uint64_t size_bytes = file.size_bytes();

  const std::string header = read_start(file, std::min<uint64_t>(size_bytes, kHeaderWords * kWordBytes));
  if (header.find(kSignature) != kSignatureWord * kWordBytes) return kDamaged;
  if (word_at(header, kVersionWord) > kVersion) {
    fail("the usage counts in {} are of version {}, from a later Millrace; upgrade, or delete the file",
         quote_path(path), word_at(header, kVersionWord));
  }
  if (header.size() < kHeaderWords * kWordBytes) return kDamaged;
  if (word_at(header, kLayersWord) != sum.layers() || word_at(header, kExpertsWord) != sum.experts()) {
    return "are for a model of another shape";
  }

  const size_t checked_words = kHeaderWords + sum.layers() * sum.experts();
  if (size_bytes != (checked_words + 1) * kWordBytes) return kDamaged;
  const std::string bytes = read_start(file, size_bytes);
  if (checksum_of(bytes_of(bytes).first(checked_words * kWordBytes)) != word_at(bytes, checked_words)) return kDamaged;

  size_t index = kHeaderWords;
  for (size_t layer = 0; layer < sum.layers(); ++layer) {
    for (size_t expert = 0; expert < sum.experts(); ++expert) sum.add(layer, expert, word_at(bytes, index++));
  }
  return std::nullopt;
}

// Held until the result closes. The lock is a file of its own because a save replaces the counts' file.
File lock_beside(const std::filesystem::path& path) {
  File lock = File::create(path.native() + ".lock");
  const LockResult result = try_lock(lock.descriptor(), LockKind::kExclusive, kLockPatienceSeconds);
  if (result.is_refused) fail("another run keeps {} locked; resume or end that run", quote_path(lock.path()));
  if (result.error_code != 0) {
    fail("cannot lock {}: {}; set XDG_STATE_HOME to a folder on a local drive", quote_path(lock.path()),
         describe_errno(result.error_code));
  }
  return lock;
}

}  // namespace

size_t UsageCounts::index_of(size_t layer, size_t expert) const {
  require(layer < layers_ && expert < experts_, "usage is counted for an expert of the model");
  return layer * experts_ + expert;
}

void UsageCounts::add(size_t layer, size_t expert, uint64_t count) {
  uint64_t& sum = counts_[index_of(layer, expert)];
  sum += std::min(count, std::numeric_limits<uint64_t>::max() - sum);
}

UsageCounts load_usage_counts(const std::filesystem::path& path, const ModelConfig& config, const Notice& notice) {
  UsageCounts counts(config);
  std::string complaint;
  try {
    if (const auto flaw = add_stored(path, counts)) {
      complaint = fmt::format("the usage counts in {} {}; counting starts over", quote_path(path), *flaw);
    }
  } catch (const Error& error) {
    complaint = error.what();
  }
  if (notice && !complaint.empty()) notice(complaint);
  return counts;
}

void add_usage_counts(const std::filesystem::path& path, const UsageCounts& this_run, DiskAccess& disk) {
  if (path.has_parent_path()) disk.create_folder(path.parent_path());
  const File lock = lock_beside(path);
  UsageCounts sum = this_run;
  add_stored(path, sum);
  disk.replace(path, encode(sum));
}

std::filesystem::path default_usage_path(const ModelConfig& config, const Catalogue& catalogue) {
  std::string identity;
  for (const size_t size :
       {config.layers(), config.dense_layers, config.hidden_width, config.vocab_size, config.moe.experts,
        config.moe.experts_per_token, config.moe.latent_width, config.moe.inner_width}) {
    append_word(size, identity);
  }
  std::vector<Shard> shards = catalogue.shards;
  std::erase_if(shards, [](const Shard& shard) { return shard.file_name.ends_with(kPackSuffix); });
  std::sort(shards.begin(), shards.end(), [](const Shard& a, const Shard& b) { return a.file_name < b.file_name; });
  for (const Shard& shard : shards) {
    append_word(shard.file_name.size(), identity);
    identity += shard.file_name;
    append_word(shard.size_bytes, identity);
  }
  return user_state_folder() / "usage" / fmt::format("{:016x}.counts", checksum_of(bytes_of(identity)));
}

}  // namespace millrace
