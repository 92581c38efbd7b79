#pragma once

#include <atomic>
#include <memory>

#include "base/error.h"
#include "install/setup/download_target.h"
#include "storage/checkpoint/safetensors.h"

namespace millrace {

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

// What was there before set-up is not the Hub's.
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
