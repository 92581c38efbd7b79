#pragma once

#include "model/trunk_layout.h"
#include "model/weight_loading.h"
#include "storage/reading/tile_reader.h"

namespace millrace {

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

}  // namespace millrace
