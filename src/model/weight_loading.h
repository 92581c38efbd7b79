#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "compute/backend.h"
#include "storage/reading/range_reader.h"

// How bytes that were read get into a backend's memory.
namespace millrace {

// Uploads straight from read buffers, and holds each until its copy has passed.
class StagedUploads {
 public:
  explicit StagedUploads(Link& link) : link_(link) {}
  StagedUploads(const StagedUploads&) = delete;
  StagedUploads& operator=(const StagedUploads&) = delete;
  ~StagedUploads();

  Fence start(const Landed& source, std::byte* destination, const Fence& after);
  // Lets go of those that have passed, and waits for as many more as leaves `most`. Returns how many are left.
  size_t retire(size_t most);

 private:
  struct Upload {
    Landed source;
    Fence landed;
  };

  Link& link_;
  std::deque<Upload> uploads_;
};

// Told of each further stretch of bytes that was loaded.
using LoadedBytes = std::function<void(uint64_t size_bytes)>;

// Lays weights one after another in a single allocation, and reads them all in one stream.
class WeightArena {
 public:
  WeightArena(Backend& backend, uint64_t size_bytes);

  // Only sets memory aside.
  std::byte* take(uint64_t size_bytes);
  // The same, for load() to fill.
  const std::byte* add(NamedRange range);
  uint64_t bytes_to_load() const;
  // With a Link, uploads overlap the reads. The result owns the addresses that were given out.
  std::unique_ptr<Buffer> load(RangeReader& reader, const LoadedBytes& on_loaded);

 private:
  Backend& backend_;
  std::unique_ptr<Buffer> memory_;
  uint64_t taken_bytes_ = 0;
  std::vector<NamedRange> ranges_;
  std::vector<std::byte*> addresses_;
};

}  // namespace millrace
