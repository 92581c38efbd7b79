// The part of the trunk that is in no GPU's memory, or that the host has no room for, on its way to a processor.
#pragma once

#include <deque>
#include <functional>

#include "compute/executor/held_reads.h"
#include "compute/executor/side_work.h"
#include "compute/executor/trunk_layout.h"

namespace millrace {

// Told of each further stretch of bytes that was loaded.
using LoadedBytes = std::function<void(uint64_t size_bytes)>;

// Makes a layout's tiles ready ahead of their use, round and round. Those on the drives are read into a ring of
// buffers. With a Link, a tile is then uploaded into a ring of the GPU's, unless it is left for the CPU.
class TileStream {
 public:
  // Reads the tiles that stay on the host. `side` may be null.
  TileStream(std::span<const StoredMatrix> wide, const TrunkLayout& layout, ReadScheduler& scheduler, Backend& backend,
             SideWork* side, const LoadedBytes& on_loaded);

  void use_scheduler(ReadScheduler& scheduler) { reader_.use_scheduler(scheduler); }
  // Between passes. At first all tiles are uploaded.
  void upload_shares(const UploadShares& shares);
  // Between passes: these tiles are not wanted until the next call. They are among those on the drives.
  void leave_out(const std::vector<bool>& tiles);
  bool is_left_out(size_t tile) const { return sources_[tile].is_left_out; }
  bool is_uploaded(size_t tile) const { return sources_[tile].is_uploaded; }

  // How many tiles may be taken before release().
  size_t most_taken() const { return most_taken_; }
  // The tile's values: on the GPU if it is uploaded, and later operations then wait for it. Tiles are quickest in the
  // layout's order.
  const std::byte* take(size_t tile);
  // Once all that needs the uploaded ones is queued, and then once the others have been multiplied too.
  void release_uploaded();
  void release();
  // Starts what reads and uploads it can. It never waits for the drives.
  void work_ahead();

 private:
  struct Source {
    Landed on_host;         // Without a buffer if it is on the drives.
    size_t read_index = 0;  // Among those that are.
    uint64_t size_bytes = 0;
    bool is_hidden = false;
    bool is_uploaded = false;
    NamedRange range;
    bool is_left_out = false;
  };

  struct Slot {
    std::byte* address = nullptr;
    Fence last_use;  // An upload, or the operations that read it.
  };

  // A tile has one of the two.
  struct ReadyTile {
    size_t tile = 0;
    Landed on_host;
    std::optional<Slot> slot;
  };

  void read_host_tiles(std::span<const StoredMatrix> wide, std::span<const TrunkTile> tiles, ReadScheduler& scheduler,
                       const LoadedBytes& on_loaded);
  size_t next_wanted(size_t tile) const;
  void prepare_next();
  void drop_ready_from(size_t place);
  size_t count_held_buffers() const;

  Link* link_;
  SideWork* side_;
  std::vector<Source> sources_;
  TileReader reader_;
  size_t most_taken_ = 1;
  UploadShares shares_;
  std::vector<ReadyTile> taken_;
  std::deque<ReadyTile> ready_;
  size_t next_to_prepare_ = 0;
  size_t wanted_tiles_;

  // These two are for a Link.
  std::unique_ptr<Buffer> ring_;
  std::deque<Slot> free_slots_;

  // Last, so that they end before the memory that they use is freed.
  HeldReads from_host_;
  HeldReads from_drives_;
};

}  // namespace millrace
