#include "compute/executor/tile_stream.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace millrace {
namespace {

constexpr size_t kHostTilesInFlight = 8;
// Enough for the uploads to run two layers ahead, with the CPU's tiles in between.
constexpr size_t kMostReadyTiles = 48;

std::vector<NamedRange> ranges_on_disk(std::span<const StoredMatrix> wide, const TrunkLayout& layout) {
  std::vector<NamedRange> ranges;
  for (const TrunkTile& tile : layout.tiles) {
    if (!tile.is_on_host) ranges.push_back(wide[tile.matrix].values(tile.first_row, tile.rows));
  }
  return ranges;
}

}  // namespace

TileStream::TileStream(std::span<const StoredMatrix> wide, const TrunkLayout& layout, ReadScheduler& scheduler,
                       Backend& backend, SideWork* side, const LoadedBytes& on_loaded)
    : link_(backend.link()),
      side_(side),
      reader_(scheduler, ranges_on_disk(wide, layout), layout.read_buffers, layout.read_buffer_bytes),
      wanted_tiles_(layout.tiles.size()),
      from_host_(backend.gpu()),
      from_drives_(backend.gpu()) {
  require((link_ != nullptr) == (layout.upload_slots > 0), "a layout suits its backend");
  size_t read_index = 0;
  for (const TrunkTile& tile : layout.tiles) {
    const StoredMatrix& matrix = wide[tile.matrix];
    sources_.push_back({{},
                        read_index,
                        tile.rows * matrix.shape.row_bytes(),
                        matrix.is_hidden,
                        link_ != nullptr,
                        matrix.values(tile.first_row, tile.rows)});
    read_index += tile.is_on_host ? 0 : 1;
  }
  if (link_ == nullptr) return;
  if (side != nullptr && side->has_cpu())
    most_taken_ = divide_up(std::min(layout.upload_slots, read_index > 0 ? layout.read_buffers : SIZE_MAX), 2);
  ring_ = backend.allocate(layout.upload_ring_bytes());
  for (size_t slot = 0; slot < layout.upload_slots; ++slot)
    free_slots_.push_back({ring_->address() + slot * layout.upload_slot_bytes, link_->mark_operations()});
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

void TileStream::upload_shares(const UploadShares& shares) {
  if (std::exchange(shares_, shares) == shares) return;
  std::array<uint64_t, 2> totals{};
  for (const Source& source : sources_) totals[source.is_hidden ? 1 : 0] += source.size_bytes;
  const auto quota_of = [](double share, uint64_t total_bytes) {
    return EvenQuota(static_cast<uint64_t>(share * static_cast<double>(total_bytes)), total_bytes);
  };
  std::array quotas = {quota_of(shares.exposed, totals[0]), quota_of(shares.hidden, totals[1])};
  for (Source& source : sources_) {
    EvenQuota& quota = quotas[source.is_hidden ? 1 : 0];
    quota.advance(source.size_bytes);
    source.is_uploaded = quota.take(source.size_bytes);
  }
  const auto is_misplaced = [&](const ReadyTile& ready) { return ready.slot.has_value() != is_uploaded(ready.tile); };
  drop_ready_from(std::ranges::find_if(ready_, is_misplaced) - ready_.begin());
}

void TileStream::leave_out(const std::vector<bool>& tiles) {
  if (std::equal(tiles.begin(), tiles.end(), sources_.begin(),
                 [](bool is_left_out, const Source& source) { return is_left_out == source.is_left_out; })) {
    return;
  }
  drop_ready_from(0);
  std::vector<NamedRange> ranges;
  wanted_tiles_ = 0;
  for (size_t tile = 0; tile < sources_.size(); ++tile) {
    Source& source = sources_[tile];
    source.is_left_out = tiles[tile];
    source.read_index = ranges.size();
    wanted_tiles_ += source.is_left_out ? 0 : 1;
    if (!source.is_left_out && !source.on_host.buffer) ranges.push_back(source.range);
  }
  reader_.use_tiles(std::move(ranges));
  if (wanted_tiles_ > 0) next_to_prepare_ = next_wanted(0);
}

size_t TileStream::next_wanted(size_t tile) const {
  while (sources_[tile % sources_.size()].is_left_out) ++tile;
  return tile % sources_.size();
}

void TileStream::drop_ready_from(size_t place) {
  for (; ready_.size() > place; ready_.pop_back()) {
    if (ready_.back().slot) free_slots_.push_front(*ready_.back().slot);
    next_to_prepare_ = ready_.back().tile;
  }
}

// Of the ring that tiles are read into, beside those that uploads and operations hold.
size_t TileStream::count_held_buffers() const {
  const auto holds_one = [&](const ReadyTile& ready) { return !ready.slot && !sources_[ready.tile].on_host.buffer; };
  return std::ranges::count_if(ready_, holds_one) + std::ranges::count_if(taken_, holds_one);
}

void TileStream::prepare_next() {
  const Source& source = sources_[next_to_prepare_];
  ReadyTile ready{next_to_prepare_, source.on_host};
  if (!source.on_host.buffer) {
    const size_t held_buffers = count_held_buffers();
    ready.on_host =
        reader_.take(source.read_index, held_buffers + from_drives_.retire(reader_.buffers() - 1 - held_buffers));
  }
  if (source.is_uploaded) {
    if (source.on_host.buffer) from_host_.retire(sources_.size() + kMostReadyTiles);
    const Slot& free = free_slots_.front();
    const Fence filled = (source.on_host.buffer ? from_host_ : from_drives_)
                             .start_upload(*link_, ready.on_host, free.address, free.last_use);
    ready = {ready.tile, {}, Slot{free.address, filled}};
    free_slots_.pop_front();
  }
  ready_.push_back(std::move(ready));
  next_to_prepare_ = next_wanted(next_to_prepare_ + 1);
  if (side_ != nullptr && source.is_uploaded) side_->count_upload(ready_.back().slot->last_use, source.size_bytes);
}

const std::byte* TileStream::take(size_t tile) {
  if (ready_.empty() || ready_.front().tile != tile) {
    drop_ready_from(0);
    next_to_prepare_ = tile;
    prepare_next();
  }
  ReadyTile next = std::move(ready_.front());
  ready_.pop_front();
  if (link_ == nullptr) return from_drives_.lend(next.on_host);
  const ReadyTile& ready = taken_.emplace_back(std::move(next));
  if (!ready.slot) return ready.on_host.bytes.data();
  link_->hold_operations(ready.slot->last_use);
  return ready.slot->address;
}

void TileStream::release_uploaded() {
  const auto has_slot = [](const ReadyTile& ready) { return ready.slot.has_value(); };
  if (std::ranges::none_of(taken_, has_slot)) return;
  const Fence used = link_->mark_operations();
  for (const ReadyTile& ready : taken_) {
    if (ready.slot) free_slots_.push_back({ready.slot->address, used});
  }
  std::erase_if(taken_, has_slot);
}

void TileStream::release() {
  release_uploaded();
  taken_.clear();
  from_drives_.end_loans();
}

void TileStream::work_ahead() {
  while (link_ != nullptr && ready_.size() < std::min(kMostReadyTiles, wanted_tiles_)) {
    const Source& source = sources_[next_to_prepare_];
    if (source.is_uploaded && free_slots_.empty()) break;
    if (!source.on_host.buffer && !reader_.has_landed(source.read_index)) break;
    prepare_next();
  }
  reader_.read_ahead(count_held_buffers() + from_drives_.retire());
}

}  // namespace millrace
