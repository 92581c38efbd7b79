// Loading the trunk's large matrices, of which each may be kept in memory or streamed in tiles.
#pragma once

#include <functional>
#include <vector>

#include "compute/backend.h"
#include "compute/executor/executor.h"
#include "compute/executor/remote_tiles.h"
#include "compute/executor/tile_stream.h"
#include "storage/reading/expert_stream.h"
#include "storage/reading/range_reader.h"

namespace millrace {

// Lays weights one after another, and reads them all in one stream. They are one allocation if the backend allows that.
class WeightArena {
 public:
  WeightArena(Backend& backend, uint64_t size_bytes) : backend_(backend), untaken_bytes_(size_bytes) {}

  // Only sets memory aside.
  std::byte* take(uint64_t size_bytes);
  // The same, for load() to fill.
  const std::byte* add(NamedRange range);
  uint64_t bytes_to_load() const;
  // With a Link, uploads overlap the reads. `owners` gets the memory of the addresses that were given out.
  void load(RangeReader& reader, const LoadedBytes& on_loaded, std::vector<std::unique_ptr<Buffer>>& owners);

 private:
  Backend& backend_;
  uint64_t untaken_bytes_;
  std::vector<std::unique_ptr<Buffer>> memory_;
  uint64_t taken_bytes_ = 0;  // Of the last.
  std::vector<NamedRange> ranges_;
  std::vector<std::byte*> addresses_;
};

// The values of the wide matrices, kept as a TrunkLayout says.
class WideMatrices {
 public:
  // Sets their scales and patches aside in `fixed`. Nothing can be multiplied before arrange(). `side` may be null, and
  // `meanwhile` is called while its work is waited for.
  WideMatrices(std::vector<StoredMatrix> stored, WeightArena& fixed, Backend& backend, SideWork* side,
               std::function<void()> meanwhile);

  WideMatrix find(const std::string& name);

  bool has_layout(const TrunkLayout& layout) const { return layout_ == layout; }
  bool is_loaded() const { return layout_.has_value(); }
  void unload();
  // Frees all that it holds, and then loads it anew. If that fails, it has no layout.
  void arrange(const TrunkLayout& layout, WeightStore& store, const LoadedBytes& on_loaded);
  void use_store(WeightStore& store);

  // Gives other hosts what they can hold of the tiles that are on the drives, and returns those bytes.
  uint64_t share_with(HostGroup& hosts, RangeReader& reader, const ByteProgress& progress);
  // Before a pass. Returns the bytes that are left for the drives.
  uint64_t use_remote_tiles(bool is_used);

  uint64_t disk_bytes() const { return layout_ ? layout_->disk_bytes : 0; }
  // Whether the host may have to wait for a product.
  bool uses_side() const { return side_ != nullptr && (stream_ || (layout_ && layout_->side_gpu_bytes() > 0)); }
  // Before a pass: decides which of the streamed tiles the CPU takes. `work` lacks only the trunk.
  void divide(HostWork work);

  void multiply(size_t index, Rows input, Rows output);
  // The trunk's part of the counters, for the tiles that were used.
  const ReadCounters& counters() const { return counters_; }

 private:
  // Some rows of a matrix.
  struct Part {
    Matrix weights;
    size_t first_output = 0;
  };

  struct Entry {
    const std::byte* tail = nullptr;  // The scales and patches of all its rows.
    std::vector<Part> resident;       // Its first rows, in one part unless no allocation could hold them.
    size_t first_tile = 0;
    size_t tile_count = 0;
    std::vector<const std::byte*> side_tails;   // Each side processor's copy of the scales and patches.
    std::vector<std::vector<Part>> side_parts;  // By further GPU. Empty if none has any.
  };

  using TilePlacement = std::function<void(const TrunkTile& tile, const std::byte* values)>;

  // In arenas that each fill one allocation exactly.
  void load_tiles(Backend& backend, std::span<const TrunkTile> tiles, RangeReader& reader, const LoadedBytes& on_loaded,
                  const TilePlacement& on_placed);
  void load_side_processors(const TrunkLayout& layout, RangeReader& reader, const LoadedBytes& on_loaded);
  Part part_of(const TrunkTile& tile, const std::byte* values, const std::byte* tail) const;
  void start_side_job(size_t processor, std::vector<Part> parts, Rows output);
  void multiply_tiles(const Entry& entry, size_t first_tile, size_t end_tile, Rows input, Rows output);

  Backend& backend_;
  SideWork* side_;
  std::function<void()> meanwhile_;
  std::vector<StoredMatrix> stored_;
  std::vector<Entry> entries_;
  std::optional<TrunkLayout> layout_;
  std::vector<std::unique_ptr<Buffer>> values_;  // On every processor.
  std::unique_ptr<TileStream> stream_;
  std::optional<RemoteTiles> remote_;
  ReadCounters counters_;
};

}  // namespace millrace
