#include "storage/inventory/learned_checksums.h"

#include "base/checksum.h"
#include "base/disk_access.h"
#include "base/file.h"
#include "base/record.h"
#include "base/system.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/inventory/difference.h"

namespace millrace {
namespace {

constexpr RecordFormat kLearnedFormat = {"MILLSEEN", 1, "delete it"};
constexpr uint64_t kMostBytesReadAtOnce = 256 * kMiB;
constexpr uint64_t kEdgeBytes = 64;
constexpr auto kSavingInterval = std::chrono::seconds(60);

// Never 0, which stands for unknown.
uint32_t edge_hash(std::span<const std::byte> bytes) { return static_cast<uint32_t>(checksum_of(bytes)) | 1U; }

bool needs_learning(const Inventory& inventory, size_t shard) {
  const std::optional<File>& file = inventory.sources[shard].file;
  return file && !unchecked_segments(inventory.manifest.grid, inventory.manifest.checksums, shard, *file).empty();
}

std::filesystem::path learned_path(const std::filesystem::path& root) try {
  const std::string name = real_path(root).native();
  return user_state_folder() / "checksums" / fmt::format("{:016x}.learned", checksum_of(bytes_of(name)));
} catch (const Error&) {
  return {};
}

}  // namespace

bool LearnedChecksums::is_needed(const Inventory& inventory) {
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    if (needs_learning(inventory, shard)) return true;
  }
  return false;
}

LearnedChecksums::LearnedChecksums(const Inventory& inventory, const Notice& notice, const ByteProgress& progress)
    : inventory_(inventory),
      grid_(inventory.manifest.grid),
      path_(learned_path(inventory.root)),
      shards_(inventory.sources.size()),
      checksums_(grid_.size()),
      edges_(grid_.segments().size()) {
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    const Inventory::Source& source = inventory.sources[shard];
    if (!source.file || !needs_learning(inventory, shard)) continue;
    ShardState& state = shards_[shard];
    state.file = &*source.file;
    for (const std::filesystem::path& path : source.paths) state.stamp += writing_stamp(path);
    if (state.file->source() == nullptr) state.digest = published_digest(inventory, shard);
    state.is_download = inventory.is_unfinished_download(shard);
    if (!state.digest) continue;
    state.contradicts_digest = state.digest->recall_match(*state.file) == false;
    // If another copy of this shard has matched the digest, its checksums are used for this one from the first read.
    size_t extent = grid_.extents_of_shard(shard).first;
    for (const uint64_t checksum : state.digest->recall_checksums(grid_, shard)) checksums_[extent++] = checksum;
  }
  const std::vector<size_t> rewritten = load();
  if (rewritten.empty()) return;
  uint64_t total_bytes = 0;
  for (const size_t shard : rewritten) total_bytes += shards_[shard].file->size_bytes();
  BulkWorkers workers(total_bytes, progress);
  size_t replaced = 0;
  for (const size_t shard : rewritten) {
    shards_[shard].was_rewritten = true;
    if (!has_other_edges(shard, workers)) continue;
    forget(shard);
    if (replaced++ == 0 && notice) {
      notice(fmt::format("{} was rewritten with other weights, which are used from now on",
                         quote_path(inventory.shard_path(shard))));
    }
  }
  is_unsaved_ = true;
}

LearnedChecksums::~LearnedChecksums() {
  {
    const std::lock_guard lock(mutex_);
    stopping_.request();
  }
  stopped_.notify_all();
  if (background_.joinable()) background_.join();
  save();
}

std::string LearnedChecksums::see(size_t extent, std::span<const std::byte> bytes) {
  const ShardSegment& segment = grid_.segment_of(extent);
  if (shards_[segment.range.shard].contradicts_digest) return "it differs from the Hub's";
  if (shards_[segment.range.shard].is_download && has_hole(bytes)) return "it gave zeros, as a power cut leaves them";
  const uint64_t checksum = checksum_of(bytes);
  if (uint64_t known = kUnknownChecksum; !checksums_[extent].compare_exchange_strong(known, checksum)) {
    return known == checksum ? "" : "its bytes fail the checksum of an earlier read";
  }
  const size_t edge_bytes = std::min<size_t>(kEdgeBytes, bytes.size());
  Edges& edges = edges_[segment_number(segment)];
  if (extent == segment.extents.first) edges.head = edge_hash(bytes.first(edge_bytes));
  if (extent + 1 == segment.extents.end) edges.tail = edge_hash(bytes.last(edge_bytes));
  is_unsaved_ = true;
  return {};
}

std::string LearnedChecksums::contradiction(size_t shard) const {
  const std::optional<PublishedDigest>& digest = shards_[shard].digest;
  return fmt::format("{} fails the checksum that the Hub published for it; {}",
                     quote_path(inventory_.shard_path(shard)), digest ? digest->remedy : "");
}

std::string LearnedChecksums::explain(size_t shard, const std::string& failure) const {
  const ShardState& state = shards_[shard];
  if (state.contradicts_digest) return contradiction(shard);
  if (state.is_download) return fmt::format("{}; run {}", cause_of(failure), command_for("setup", inventory_.root));
  if (state.file == nullptr || state.digest || path_.empty()) return {};
  return fmt::format("{}; check the drive and download the shard again, or if you changed it on purpose, delete {}",
                     cause_of(failure), quote_path(path_));
}

bool LearnedChecksums::prove(size_t shard, const std::function<void(uint64_t bytes)>& step) {
  ShardState& state = shards_[shard];
  if (!state.digest) return true;
  bool agrees = true;
  const auto visit = [&](size_t extent, std::span<const std::byte> bytes) {
    agrees &= see(extent, bytes).empty();
    step(bytes.size());
  };
  state.contradicts_digest = state.digest->prove(*state.file, grid_, shard, visit).empty() || !agrees;
  return !state.contradicts_digest;
}

void LearnedChecksums::compare_digests(const ByteProgress& progress) {
  std::vector<size_t> shards;
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (!shards_[shard].digest) continue;
    shards.push_back(shard);
    total_bytes += shards_[shard].file->size_bytes();
  }
  if (shards.empty()) return;
  for_each_with_progress(shards.size(), total_bytes, progress, [&](size_t index, const auto& step) {
    if (!prove(shards[index], step)) throw Error(contradiction(shards[index]));
  });
}

void LearnedChecksums::read_all() {
  std::vector<size_t> extents;
  grid_.for_each([&](size_t extent, const ShardRange& range) {
    if (shards_[range.shard].file != nullptr && !knows(extent) && inventory_.is_in_source(extent))
      extents.push_back(extent);
  });
  if (extents.empty()) return;
  BulkWorkers(0, {}, 4).for_each({0, extents.size()}, [&](size_t index, const HostMemory& buffer) {
    const ShardRange range = grid_.range_of(extents[index]);
    see(extents[index], read_extent(*shards_[range.shard].file, range.offset, range.size_bytes, buffer));
    return range.size_bytes;
  });
}

void LearnedChecksums::start() {
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (shards_[shard].contradicts_digest) throw Error(contradiction(shard));
    total_bytes += shards_[shard].file != nullptr ? shards_[shard].file->size_bytes() : 0;
  }
  if (total_bytes > kMostBytesReadAtOnce) {
    background_ = std::thread([this] { work_in_background(); });
    return;
  }
  compare_digests({});
  read_all();
  save();
}

void LearnedChecksums::work_in_background() try {
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    try {
      prove(shard, [&](uint64_t) { stopping_.throw_if_requested(); });
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the run's own reads report a failing drive.
    }
    save();
  }
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, kSavingInterval, [&] { return stopping_.requested(); })) save();
} catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): the next run goes on with this shard.
}

void LearnedChecksums::add_to(Checksums& checksums) const {
  for (size_t extent = 0; extent < checksums_.size(); ++extent) {
    if (checksums.extents[extent] == kUnknownChecksum) checksums.extents[extent] = checksums_[extent];
  }
}

IndexRange LearnedChecksums::segments_of(size_t shard) const {
  const IndexRange extents = grid_.extents_of_shard(shard);
  return {segment_number(grid_.segment_of(extents.first)), segment_number(grid_.segment_of(extents.end - 1)) + 1};
}

bool LearnedChecksums::has_other_edges(size_t shard, BulkWorkers& workers) const {
  const File& file = *shards_[shard].file;
  std::atomic<bool> is_other = false;
  workers.for_each(segments_of(shard), [&](size_t number, const HostMemory& buffer) {
    const ShardSegment& segment = grid_.segments()[number];
    const auto differs = [&](uint32_t known, size_t extent, bool is_tail) {
      if (known == 0 || is_other || !holds_range(file, segment.range)) return false;
      const ShardRange range = grid_.range_of(segment, extent);
      const uint64_t size_bytes = std::min(kEdgeBytes, range.size_bytes);
      const auto bytes =
          read_extent(file, range.offset + (is_tail ? range.size_bytes - size_bytes : 0), size_bytes, buffer);
      // Zeros come from a copy that was interrupted, so they are no sign of other weights.
      return edge_hash(bytes) != known &&
             std::ranges::any_of(bytes, [](std::byte byte) { return byte != std::byte{0}; });
    };
    if (differs(edges_[number].head, segment.extents.first, false) ||
        differs(edges_[number].tail, segment.extents.end - 1, true)) {
      is_other = true;
    }
    return segment.range.size_bytes;
  });
  return is_other;
}

void LearnedChecksums::forget_rewritten() {
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (shards_[shard].was_rewritten) forget(shard);
  }
}

void LearnedChecksums::forget(size_t shard) {
  shards_[shard].was_rewritten = false;
  is_unsaved_ = true;
  const IndexRange extents = grid_.extents_of_shard(shard);
  const IndexRange segments = segments_of(shard);
  for (size_t extent = extents.first; extent < extents.end; ++extent) checksums_[extent] = kUnknownChecksum;
  for (size_t number = segments.first; number < segments.end; ++number) edges_[number].head = edges_[number].tail = 0;
}

// Returns the shards that were written to since.
std::vector<size_t> LearnedChecksums::load() try {
  std::vector<size_t> rewritten;
  if (path_.empty() || is_absent(path_)) return rewritten;
  RecordReader reader(path_, kLearnedFormat);
  reader.check(reader.take<uint32_t>() == grid_.extent_bytes());
  for (size_t left = reader.take_count(sizeof(uint64_t)); left > 0; --left) {
    const size_t shard = reader.take<uint32_t>();
    const auto header = reader.take<uint64_t>();
    const auto stamp = reader.take<uint64_t>();
    const bool was_rewritten = reader.take<uint8_t>() != 0;
    const size_t extents = reader.take_count(sizeof(uint64_t));
    const size_t segments = reader.take_count(sizeof(uint64_t));
    const bool fits = shard < shards_.size() && shards_[shard].file != nullptr && !shards_[shard].digest &&
                      header == inventory_.manifest.checksums.headers[shard] &&
                      extents == grid_.extents_of_shard(shard).size() && segments == segments_of(shard).size();
    for (size_t index = 0; index < extents; ++index) {
      const auto checksum = reader.take<uint64_t>();
      if (fits) checksums_[grid_.extents_of_shard(shard).first + index] = checksum;
    }
    const size_t first_segment = fits ? segments_of(shard).first : 0;
    for (size_t index = 0; index < segments; ++index) {
      const std::array<uint32_t, 2> hashes = {reader.take<uint32_t>(), reader.take<uint32_t>()};
      if (!fits) continue;
      edges_[first_segment + index].head = hashes[0];
      edges_[first_segment + index].tail = hashes[1];
    }
    if (fits) shards_[shard].was_rewritten = was_rewritten;
    if (fits && stamp != shards_[shard].stamp) rewritten.push_back(shard);
  }
  return rewritten;
} catch (const Error&) {
  return {};
}

void LearnedChecksums::save() try {
  if (path_.empty() || !is_unsaved_.exchange(false)) return;
  std::vector<size_t> kept;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (shards_[shard].file != nullptr && !shards_[shard].digest) kept.push_back(shard);
  }
  if (kept.empty()) return;
  RecordWriter writer(kLearnedFormat);
  writer.reserve(sizeof(uint64_t) * (checksums_.size() + edges_.size() + 8 * kept.size()));
  writer.put<uint32_t>(grid_.extent_bytes());
  writer.put<uint32_t>(kept.size());
  for (const size_t shard : kept) {
    const IndexRange extents = grid_.extents_of_shard(shard);
    const IndexRange segments = segments_of(shard);
    writer.put<uint32_t>(shard);
    writer.put<uint64_t>(inventory_.manifest.checksums.headers[shard]);
    writer.put<uint64_t>(shards_[shard].stamp);
    writer.put<uint8_t>(shards_[shard].was_rewritten ? 1 : 0);
    writer.put<uint32_t>(extents.size());
    writer.put<uint32_t>(segments.size());
    for (size_t extent = extents.first; extent < extents.end; ++extent) writer.put<uint64_t>(checksums_[extent]);
    for (size_t number = segments.first; number < segments.end; ++number) {
      writer.put<uint32_t>(edges_[number].head);
      writer.put<uint32_t>(edges_[number].tail);
    }
  }
  write_cache_file(path_, std::move(writer).seal());
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): reads are then checked within each run alone.
}

void gather_checksums(Inventory& inventory, const Notice& notice, const ByteProgress& progress, bool takes_rewritten) {
  if (!LearnedChecksums::is_needed(inventory)) return;
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    const std::optional<File>& file = inventory.sources[shard].file;
    if (!file || !inventory.is_unfinished_download(shard)) continue;
    const auto unchecked = unchecked_segments(inventory.manifest.grid, inventory.manifest.checksums, shard, *file);
    // A header has been parsed, which is check enough.
    if (std::ranges::all_of(unchecked, [](const ShardSegment* segment) { return segment->range.offset == 0; }))
      continue;
    fail("the download of {} was stopped before it was checked; run {}", quote_path(inventory.shard_path(shard)),
         command_for("setup", inventory.root));
  }
  LearnedChecksums learned(inventory, notice, progress);
  learned.compare_digests(progress);
  if (takes_rewritten) learned.forget_rewritten();
  learned.add_to(inventory.manifest.checksums);
}

}  // namespace millrace
