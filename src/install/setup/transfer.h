// Bringing one file from the Hub to wherever it is kept, in one pass that also checks it.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/formats/extents.h"
#include "storage/hub/names.h"

namespace millrace {

// Gathers a shard's bytes, as they come in order, into whole extents.
class ExtentGatherer {
 public:
  // The extent's bytes lie in `buffer` at their place within a page.
  using Take = std::function<void(size_t extent, const ShardRange& range, const HostMemory& buffer)>;

  ExtentGatherer(const ExtentGrid& grid, uint32_t shard) : grid_(grid), shard_(shard) {}

  void add(uint64_t offset, std::span<const std::byte> bytes, const Take& take);

 private:
  const ExtentGrid& grid_;
  uint32_t shard_;
  HostMemory buffer_;
};

// What one pass over a file's beginning, or all of it, finds.
class Scan {
 public:
  // `grid` is null unless the file is a shard with weights. `hub_header`, if not empty, takes the place of the file's
  // first bytes in the digest.
  Scan(const RemoteFile& file, bool is_whole, const ExtentGrid* grid, uint32_t shard, std::string_view hub_header);

  void add(std::span<const std::byte> bytes);
  // Only a whole file has a digest, so a file's beginning always passes.
  bool passes_digest() { return !digester_ || digester_->matches(); }

  bool is_whole() const { return digester_.has_value(); }
  uint64_t offset() const { return offset_; }
  // Of the shard's extents, from its first.
  const std::vector<uint64_t>& extent_checksums() const { return extent_checksums_; }
  uint64_t header_checksum() const;

 private:
  void keep_header(std::span<const std::byte> bytes);

  std::optional<Digester> digester_;
  uint64_t undigested_bytes_;
  std::optional<ExtentGatherer> gatherer_;
  uint64_t offset_ = 0;
  std::vector<uint64_t> extent_checksums_;
  std::vector<std::byte> header_;
};

// Where one file of a repository is kept. Making one changes nothing on disk, and one thread uses it.
class DownloadTarget {
 public:
  struct Stretch {
    uint64_t end = 0;
    bool is_held = false;
  };

  virtual ~DownloadTarget() = default;

  // How far the bytes from `offset` are all held, or all missing.
  virtual Stretch stretch_at(uint64_t offset) const = 0;
  // Gives the sink held bytes, in order. It stops at any that it finds damaged, which then count as missing.
  virtual void replay(uint64_t offset, uint64_t end, const ByteSink& sink) = 0;
  // No digest will cover what it holds, so zeros that a power cut may have left count as damage.
  virtual void distrust_holes() {}

  // Space that it has taken already for missing bytes.
  virtual uint64_t reserved_bytes() const { return 0; }

  // Missing bytes, in ascending order. What is written outlasts a kill.
  virtual void write(uint64_t offset, std::span<const std::byte> bytes) = 0;
  // The file failed its digest, so from now on nothing counts as held.
  virtual void start_over() = 0;
  // A file of the user's failed its digest. The file stays as it is, but whatever was copied from it is dropped.
  virtual void forget_copy() {}
  // Makes what was written durable, and puts it to use.
  virtual void finish(const Scan& scan) = 0;
  // Whether it has all of a file, but was stopped before finish().
  virtual bool is_unfinished() const = 0;
};

// Gives the sink these bytes of a file, in order.
void replay_file(const File& file, uint64_t offset, uint64_t end, const ByteSink& sink);

// Bytes of a file that are at hand outside its target, and so need no download.
struct LocalBytes {
  uint64_t offset = 0;
  uint64_t end = 0;
  // Gives the sink a part of them. False, with nothing given, if they turn out to be unusable.
  std::function<bool(uint64_t offset, uint64_t end, const ByteSink& sink)> replay;
  bool is_freed_afterwards = false;
};

LocalBytes local_bytes_in_memory(std::string first_bytes);
LocalBytes local_bytes_in_file(std::shared_ptr<const File> file, uint64_t offset, uint64_t end);

// Files that were there before setup hold other weights than the Hub's.
class OtherWeights : public Error {
 public:
  using Error::Error;
};

// Both grow while transfers run.
struct TransferCounts {
  std::atomic<uint64_t> fetched_bytes = 0;
  std::atomic<uint64_t> reread_bytes = 0;
};

struct TransferSizes {
  uint64_t fetch_bytes = 0;
  uint64_t write_bytes = 0;  // Those too, and what spares give.
  uint64_t freed_bytes = 0;  // Of the spares.
};

// Brings one file, or its beginning, into a target. It goes through the bytes once and in order, from wherever each is
// to be had, so that the digest and the extents' checksums need no second reading.
struct Transfer {
  RemoteFile file;
  uint64_t end = 0;
  std::unique_ptr<DownloadTarget> target;
  std::vector<LocalBytes> local_bytes;
  bool may_overwrite = false;                // What fails its digest.
  bool was_placed = false;                   // Its weights were placed from shards that set-up never saw.
  std::vector<uint64_t> recorded_checksums;  // For a shard that is gone, those of the folder's table.
  const ExtentGrid* grid = nullptr;          // For a shard with weights.
  uint32_t shard = 0;
  std::string_view remade_header;  // A Deltafin shard's, which the digest cannot go by.

  bool is_whole() const { return end == file.size_bytes; }
  TransferSizes sizes() const;
  // A whole file that fails its digest is fetched anew, twice at most.
  Scan run(Repository& repository, TransferCounts& counts, const Notice& notice, const Cancellation& cancellation);
  // For a file that the target has all of. It writes nothing.
  bool passes_digest(Repository& repository, TransferCounts& counts, const Cancellation& cancellation);

 private:
  struct Step {
    uint64_t end = 0;
    bool is_held = false;
    const LocalBytes* local = nullptr;
  };

  Step step_at(uint64_t offset) const;
  // Nothing if held bytes turn out to be damaged and it may not write.
  std::optional<Scan> scan(bool may_write, Repository& repository, TransferCounts& counts,
                           const Cancellation& cancellation);
};

// A shard's length field and JSON.
std::string fetch_header(Repository& repository, const RemoteFile& shard, const Cancellation& cancellation);
// A file of the shard's size that holds only this header.
File header_alone(const RemoteFile& shard, std::string header);

}  // namespace millrace
