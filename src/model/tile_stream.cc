#include "model/tile_stream.h"

#include "base/error.h"

namespace millrace {
namespace {

constexpr size_t kHostTilesInFlight = 8;

std::vector<NamedRange> ranges_on_disk(std::span<const StoredMatrix> wide, const TrunkLayout& layout) {
  std::vector<NamedRange> ranges;
  for (const TrunkTile& tile : layout.tiles) {
    if (!tile.is_on_host) ranges.push_back(wide[tile.matrix].values(tile.first_row, tile.rows));
  }
  return ranges;
}

}  // namespace

TileStream::TileStream(std::span<const StoredMatrix> wide, const TrunkLayout& layout, ReadScheduler& scheduler,
                       Backend& backend, const LoadedBytes& on_loaded)
    : link_(backend.link()),
      sources_(layout.tiles.size()),
      reader_(scheduler, ranges_on_disk(wide, layout), layout.read_buffers, layout.read_buffer_bytes) {
  require((link_ != nullptr) == (layout.upload_slots > 0), "a layout suits its backend");
  size_t read_index = 0;
  for (size_t index = 0; index < sources_.size(); ++index) {
    if (!layout.tiles[index].is_on_host) sources_[index].read_index = read_index++;
  }
  if (link_ == nullptr) return;
  ring_ = backend.allocate(layout.upload_ring_bytes());
  for (size_t slot = 0; slot < layout.upload_slots; ++slot)
    slots_.push_back({ring_->address() + slot * layout.upload_slot_bytes, nullptr, link_->mark_operations()});
  from_host_.emplace(*link_);
  from_drives_.emplace(*link_);
  read_host_tiles(wide, layout.tiles, scheduler, on_loaded);
}

// Each stays in the buffer that it lands in, which is pinned while the next ones are read.
void TileStream::read_host_tiles(std::span<const StoredMatrix> wide, std::span<const TrunkTile> tiles,
                                 ReadScheduler& scheduler, const LoadedBytes& on_loaded) {
  std::deque<std::pair<Source*, std::shared_ptr<Fetch>>> reading;
  const auto keep_oldest = [&] {
    const Landed& kept = reading.front().first->on_host = scheduler.finish(reading.front().second);
    reading.pop_front();
    link_->pin(*kept.buffer);
    on_loaded(kept.bytes.size());
  };
  for (size_t index = 0; index < tiles.size(); ++index) {
    const TrunkTile& tile = tiles[index];
    if (!tile.is_on_host) continue;
    if (reading.size() == kHostTilesInFlight) keep_oldest();
    const StoredMatrix& matrix = wide[tile.matrix];
    reading.emplace_back(&sources_[index], scheduler.start(matrix.values(tile.first_row, tile.rows).range, matrix.name,
                                                           BufferPool(matrix.buffer_bytes(tile.rows))));
  }
  while (!reading.empty()) keep_oldest();
}

void TileStream::use(size_t tile, const std::function<void(const std::byte* values)>& operation) {
  if (link_ == nullptr) {
    operation(reader_.take(sources_[tile].read_index, 0).bytes.data());
    reader_.read_ahead(0);
    return;
  }
  if (tile != next_tile_) {
    next_tile_ = tile;
    filled_slots_ = 0;
  }
  if (filled_slots_ == 0) upload_next();
  Slot& slot = slots_[next_slot_];
  next_tile_ = (tile + 1) % sources_.size();
  next_slot_ = (next_slot_ + 1) % slots_.size();
  --filled_slots_;
  link_->hold_operations(slot.filled);
  try {
    operation(slot.address);
  } catch (...) {
    slot.used = link_->mark_operations();  // A part of it may be queued.
    throw;
  }
  slot.used = link_->mark_operations();
  upload_ahead();
}

void TileStream::upload_next() {
  const Source& source = next_to_upload();
  Slot& slot = slots_[(next_slot_ + filled_slots_) % slots_.size()];
  if (source.on_host.buffer) {
    from_host_->retire(sources_.size() + slots_.size());
    slot.filled = from_host_->start(source.on_host, slot.address, slot.used);
  } else {
    const size_t held_buffers = from_drives_->retire(reader_.buffers() - 1);
    slot.filled = from_drives_->start(reader_.take(source.read_index, held_buffers), slot.address, slot.used);
  }
  ++filled_slots_;
}

// Never waits for the drives.
void TileStream::upload_ahead() {
  while (filled_slots_ < slots_.size() &&
         (next_to_upload().on_host.buffer || reader_.has_landed(next_to_upload().read_index))) {
    upload_next();
  }
  reader_.read_ahead(from_drives_->retire(reader_.buffers()));
}

}  // namespace millrace
