#include "compute/executor/wide_matrices.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {
namespace {

constexpr size_t kUploadsInFlight = 4;

}  // namespace

StagedUploads::~StagedUploads() {
  try {
    retire(0);
  } catch (const std::exception&) {
    // A link that has failed copies nothing more, and its failure has been reported or soon will be.
  }
}

Fence StagedUploads::start(const Landed& source, std::byte* destination, const Fence& after) {
  link_.pin(*source.buffer);
  return uploads_.emplace_back(Upload{source, link_.start_upload(source.bytes, destination, after)}).landed;
}

size_t StagedUploads::retire(size_t most) {
  for (; uploads_.size() > most; uploads_.pop_front()) link_.wait_for(uploads_.front().landed);
  while (!uploads_.empty() && link_.has_passed(uploads_.front().landed)) uploads_.pop_front();
  return uploads_.size();
}

WeightArena::WeightArena(Backend& backend, uint64_t size_bytes)
    : backend_(backend), memory_(size_bytes > 0 ? backend.allocate(size_bytes) : nullptr) {}

std::byte* WeightArena::take(uint64_t size_bytes) {
  if (size_bytes == 0) return nullptr;
  require(memory_ && taken_bytes_ + size_bytes <= memory_->size_bytes(), "the weights fit their arena");
  std::byte* address = memory_->address() + taken_bytes_;
  taken_bytes_ += round_up(size_bytes, kWeightAlignmentBytes);
  return address;
}

const std::byte* WeightArena::add(NamedRange range) {
  addresses_.push_back(take(range.range.size_bytes));
  ranges_.push_back(std::move(range));
  return addresses_.back();
}

uint64_t WeightArena::bytes_to_load() const {
  uint64_t total = 0;
  for (const NamedRange& weight : ranges_) total += weight.range.size_bytes;
  return total;
}

std::unique_ptr<Buffer> WeightArena::load(RangeReader& reader, const LoadedBytes& on_loaded) {
  std::optional<StagedUploads> uploads;
  if (Link* link = backend_.link()) uploads.emplace(*link);
  backend_.finish();  // Zeroing the memory may be an operation.
  reader.read_buffers(ranges_, [&](size_t index, uint64_t offset, const Landed& part) {
    if (uploads) {
      uploads->start(part, addresses_[index] + offset, nullptr);
      uploads->retire(kUploadsInFlight);
    } else {
      backend_.upload(part.bytes, addresses_[index] + offset);
    }
    on_loaded(part.bytes.size());
  });
  if (uploads) uploads->retire(0);
  return std::move(memory_);
}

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

WideMatrices::WideMatrices(std::vector<StoredMatrix> stored, WeightArena& fixed, Backend& backend)
    : backend_(backend), stored_(std::move(stored)) {
  for (const StoredMatrix& matrix : stored_) {
    Matrix& resident = entries_.emplace_back(Entry{matrix.shape}).resident;
    resident.scales = fixed.add(matrix.tail());
    resident.patches = resident.scales + (resident.patches_offset() - resident.scales_offset());
  }
}

WideMatrix WideMatrices::find(const std::string& name) {
  const auto found =
      std::find_if(stored_.begin(), stored_.end(), [&](const StoredMatrix& matrix) { return matrix.name == name; });
  require(found != stored_.end(), "a wide matrix is listed");
  return {found->shape.rows, found->shape.columns, this, static_cast<size_t>(found - stored_.begin())};
}

void WideMatrices::arrange(const TrunkLayout& layout, WeightStore& store, const LoadedBytes& on_loaded) {
  layout_.reset();
  backend_.finish();
  stream_.reset();
  resident_values_.reset();

  for (size_t index = 0; index < entries_.size(); ++index) {
    entries_[index].resident.rows = stored_[index].shape.rows;
    entries_[index].tile_count = 0;
  }
  for (size_t tile = 0; tile < layout.tiles.size(); ++tile) {
    Entry& entry = entries_.at(layout.tiles[tile].matrix);
    if (entry.tile_count++ == 0) entry.first_tile = tile;
    entry.resident.rows -= layout.tiles[tile].rows;
  }
  uint64_t resident_bytes = 0;
  for (const Entry& entry : entries_)
    resident_bytes += round_up(entry.resident.rows * entry.resident.row_bytes(), kWeightAlignmentBytes);
  WeightArena arena(backend_, resident_bytes);
  for (size_t index = 0; index < entries_.size(); ++index)
    entries_[index].resident.values = arena.add(stored_[index].values(0, entries_[index].resident.rows));
  resident_values_ = arena.load(store.ranges, on_loaded);

  if (!layout.tiles.empty())
    stream_ = std::make_unique<TileStream>(stored_, layout, store.scheduler, backend_, on_loaded);
  layout_ = layout;
}

void WideMatrices::use_store(WeightStore& store) {
  if (stream_) stream_->use_scheduler(store.scheduler);
}

void WideMatrices::multiply(size_t index, Rows input, Rows output) {
  require(layout_.has_value(), "the trunk is loaded");
  const Entry& entry = entries_[index];
  if (entry.resident.rows > 0) backend_.multiply(entry.resident, input, output.columns(0, entry.resident.rows));
  for (size_t tile = 0; tile < entry.tile_count; ++tile) multiply_tile(entry, entry.first_tile + tile, input, output);
}

void WideMatrices::multiply_tile(const Entry& entry, size_t tile, Rows input, Rows output) {
  const TrunkTile& place = layout_->tiles[tile];
  Matrix part = entry.resident;
  part.rows = place.rows;
  part.scales += place.first_row * part.row_scale_bytes();
  stream_->use(tile, [&](const std::byte* values) {
    part.values = values;
    backend_.multiply(part, input, output.columns(place.first_row, place.rows));
  });
  if (!place.is_on_host) counters_.trunk_bytes_read += part.rows * part.row_bytes();
  if (backend_.link() != nullptr) counters_.trunk_bytes_uploaded += part.rows * part.row_bytes();
}

}  // namespace millrace
