#include "model/wide_matrices.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {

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
