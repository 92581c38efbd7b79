// Loading the trunk's large matrices, of which each may be kept in memory or streamed in tiles.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "compute/backend.h"
#include "compute/executor/executor.h"
#include "compute/executor/trunk_layout.h"
#include "storage/reading/expert_stream.h"
#include "storage/reading/range_reader.h"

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

// Brings a layout's tiles to a backend ahead of their use, round and round: from the drives into a ring of buffers,
// and with a Link from those, or from pinned memory, into a ring of the backend's.
class TileStream {
 public:
  // Reads the tiles that stay on the host.
  TileStream(std::span<const StoredMatrix> wide, const TrunkLayout& layout, ReadScheduler& scheduler, Backend& backend,
             const LoadedBytes& on_loaded);

  void use_scheduler(ReadScheduler& scheduler) { reader_.use_scheduler(scheduler); }

  // `operation` gets the tile's values, and queues all that needs them. Tiles are quickest in the layout's order.
  void use(size_t tile, const std::function<void(const std::byte* values)>& operation);

 private:
  struct Source {
    Landed on_host;         // Without a buffer if it is on the drives.
    size_t read_index = 0;  // Among those that are.
  };

  struct Slot {
    std::byte* address = nullptr;
    Fence filled;
    Fence used;
  };

  void read_host_tiles(std::span<const StoredMatrix> wide, std::span<const TrunkTile> tiles, ReadScheduler& scheduler,
                       const LoadedBytes& on_loaded);
  const Source& next_to_upload() const { return sources_[(next_tile_ + filled_slots_) % sources_.size()]; }
  void upload_next();
  void upload_ahead();

  Link* link_;
  std::vector<Source> sources_;
  TileReader reader_;

  // The rest is for a Link.
  std::unique_ptr<Buffer> ring_;
  std::vector<Slot> slots_;
  // This tile and those after it are in this slot and those after it, or on their way.
  size_t next_tile_ = 0;
  size_t next_slot_ = 0;
  size_t filled_slots_ = 0;
  // Last, so that they end before the memory that they use is freed.
  std::optional<StagedUploads> from_host_;
  std::optional<StagedUploads> from_drives_;
};

// The values of the wide matrices, kept as a TrunkLayout says.
class WideMatrices {
 public:
  // Sets their scales and patches aside in `fixed`. Nothing can be multiplied before arrange().
  WideMatrices(std::vector<StoredMatrix> stored, WeightArena& fixed, Backend& backend);

  WideMatrix find(const std::string& name);

  bool has_layout(const TrunkLayout& layout) const { return layout_ == layout; }
  // Frees all that it holds, and then loads it anew. If that fails, it has no layout.
  void arrange(const TrunkLayout& layout, WeightStore& store, const LoadedBytes& on_loaded);
  void use_store(WeightStore& store);

  void multiply(size_t index, Rows input, Rows output);
  // The trunk's part of the counters, for the tiles that were used.
  const ReadCounters& counters() const { return counters_; }

 private:
  struct Entry {
    Matrix resident;  // Its first rows, with the scales and patches of all.
    size_t first_tile = 0;
    size_t tile_count = 0;
  };

  void multiply_tile(const Entry& entry, size_t tile, Rows input, Rows output);

  Backend& backend_;
  std::vector<StoredMatrix> stored_;
  std::vector<Entry> entries_;
  std::optional<TrunkLayout> layout_;
  std::unique_ptr<Buffer> resident_values_;
  std::unique_ptr<TileStream> stream_;
  ReadCounters counters_;
};

}  // namespace millrace
