#include "storage/reading/originals.h"

#include <algorithm>
#include <array>

#include "base/checksum.h"
#include "base/error.h"
#include "base/platform.h"
#include "storage/formats/extent_io.h"

namespace millrace {
namespace {

uint64_t checksum_of_words(std::span<const uint64_t> words) { return checksum_of(std::as_bytes(words)); }

}  // namespace

struct Originals::Reader {
  Reader(const WeightMap& map, const Cancellation& cancellation, const Notice& notice)
      : scheduler(map, make_drives(map), cancellation, {.notice = notice}), ranges(scheduler) {}

  ReadScheduler scheduler;
  RangeReader ranges;
};

Originals::Originals(const StoredModel& model, const Cancellation& cancellation, Notice notice)
    : model_(model), cancellation_(cancellation), notice_(std::move(notice)) {}

Originals::~Originals() = default;

uint64_t Originals::read(const std::string& name, const std::function<void(std::span<const std::byte>)>& sink) {
  if (!reader_) reader_ = std::make_unique<Reader>(*model_.map, cancellation_, notice_);
  const NamedRange matrix{model_.catalogue.trunk.at(name).range, name};
  const std::vector<Extent> extents = model_.map->extents_of(matrix.range);
  std::vector<uint64_t> checksums;
  reader_->ranges.read({&matrix, 1}, [&](size_t, uint64_t, std::span<const std::byte> bytes) {
    cancellation_.throw_if_requested();
    for (auto rest = bytes; !rest.empty();) {
      const Extent& extent = extents.at(checksums.size());
      require(extent.size_bytes <= rest.size(), "a range is read in whole extents");
      checksums.push_back(extent.checksum ? *extent.checksum : checksum_of(rest.first(extent.size_bytes)));
      rest = rest.subspan(extent.size_bytes);
    }
    sink(bytes);
  });
  return checksum_of_words(checksums);
}

uint64_t Originals::stamp_of(const std::string& name) const {
  const ShardRange& range = model_.catalogue.trunk.at(name).range;
  const Shard& shard = model_.catalogue.shards[range.shard];
  FilePlace place{model_.pack_folders.front().path.parent_path() / shard.file_name, range.offset};
  const std::vector<Extent> extents = model_.map->extents_of(range);
  if (const Home& home = extents.at(0).homes.front(); home.file && home.file->source() != nullptr) {
    place = home.file->source()->place_of(range.offset).value_or(place);
  }
  struct stat status {};
  if (::stat(place.path.c_str(), &status) != 0) return 0;
  // Some archives and images give every file the same time.
  const std::optional<uint64_t> first_bytes =
      try_checksum(File::open(place.path), place.offset, std::min<uint64_t>(range.size_bytes, kPageBytes),
                   HostMemory(2 * kPageBytes));
  const timespec changed = platform::modified_time(status);
  const uint64_t nanoseconds = static_cast<uint64_t>(changed.tv_sec) * 1'000'000'000 + changed.tv_nsec;
  return checksum_of_words(std::array{shard.size_bytes, nanoseconds, first_bytes.value_or(0)});
}

Originals::Likeness Originals::compare(const PackIndex::Entry& entry) const {
  const std::vector<Extent> extents = model_.map->extents_of(model_.catalogue.trunk.at(entry.name).range);
  std::vector<uint64_t> checksums;
  for (const Extent& extent : extents) {
    if (extent.checksum) checksums.push_back(*extent.checksum);
  }
  if (checksums.size() == extents.size()) {
    if (checksum_of_words(checksums) != entry.original_digest) return Likeness::kOther;
    // A table beside the shards may be older than they are, but a placement's drives change only with its manifest.
    const auto is_placed = [](const PackFolder& folder) { return folder.bytes_per_second > 0; };
    if (std::any_of(model_.pack_folders.begin(), model_.pack_folders.end(), is_placed)) return Likeness::kSame;
  }
  const uint64_t stamp = stamp_of(entry.name);
  return stamp != 0 && stamp == entry.original_stamp ? Likeness::kSame : Likeness::kMustBeRead;
}

}  // namespace millrace
