#include "compute/executor/wide_matrices.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {
namespace {

constexpr size_t kUploadsInFlight = 4;

uint64_t most_arena_bytes(Backend& backend) {
  return round_down(backend.gpu() != nullptr ? backend.gpu()->most_buffer_bytes() : UINT64_MAX, kWeightAlignmentBytes);
}

}  // namespace

std::byte* WeightArena::take(uint64_t size_bytes) {
  if (size_bytes == 0) return nullptr;
  size_bytes = round_up(size_bytes, kWeightAlignmentBytes);
  require(size_bytes <= untaken_bytes_, "the weights fit their arena");
  if (memory_.empty() || taken_bytes_ + size_bytes > memory_.back()->size_bytes()) {
    memory_.push_back(backend_.allocate(std::max(size_bytes, std::min(untaken_bytes_, most_arena_bytes(backend_)))));
    taken_bytes_ = 0;
  }
  std::byte* address = memory_.back()->address() + taken_bytes_;
  taken_bytes_ += size_bytes;
  untaken_bytes_ -= size_bytes;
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

void WeightArena::load(RangeReader& reader, const LoadedBytes& on_loaded,
                       std::vector<std::unique_ptr<Buffer>>& owners) {
  HeldReads uploads(backend_.gpu());
  backend_.finish();  // Zeroing the memory may be an operation.
  reader.read_buffers(ranges_, [&](size_t index, uint64_t offset, const Landed& part) {
    if (Link* link = backend_.link()) {
      uploads.start_upload(*link, part, addresses_[index] + offset, nullptr);
      uploads.retire(kUploadsInFlight);
    } else {
      backend_.upload(part.bytes, addresses_[index] + offset);
    }
    on_loaded(part.bytes.size());
  });
  uploads.retire(0);
  std::ranges::move(memory_, std::back_inserter(owners));
}

WideMatrices::WideMatrices(std::vector<StoredMatrix> stored, WeightArena& fixed, Backend& backend, SideWork* side,
                           std::function<void()> meanwhile)
    : backend_(backend), side_(side), meanwhile_(std::move(meanwhile)), stored_(std::move(stored)) {
  for (const StoredMatrix& matrix : stored_) entries_.push_back({fixed.add(matrix.tail())});
}

WideMatrix WideMatrices::find(const std::string& name) {
  const auto found =
      std::find_if(stored_.begin(), stored_.end(), [&](const StoredMatrix& matrix) { return matrix.name == name; });
  require(found != stored_.end(), "a wide matrix is listed");
  return {found->shape.rows, found->shape.columns, this, static_cast<size_t>(found - stored_.begin())};
}

void WideMatrices::unload() {
  layout_.reset();
  backend_.finish();
  stream_.reset();
  values_.clear();
}

void WideMatrices::arrange(const TrunkLayout& layout, WeightStore& store, const LoadedBytes& on_loaded) {
  unload();
  std::vector<size_t> resident_rows;
  for (size_t index = 0; index < entries_.size(); ++index) {
    entries_[index] = {entries_[index].tail};
    resident_rows.push_back(stored_[index].shape.rows);
  }
  for (size_t tile = 0; tile < layout.tiles.size(); ++tile) {
    Entry& entry = entries_.at(layout.tiles[tile].matrix);
    if (entry.tile_count++ == 0) entry.first_tile = tile;
    resident_rows[layout.tiles[tile].matrix] -= layout.tiles[tile].rows;
  }
  for (const SideGpuTiles& gpu : layout.side_gpus) {
    for (const TrunkTile& tile : gpu.tiles) resident_rows.at(tile.matrix) -= tile.rows;
  }
  std::vector<TrunkTile> resident;
  for (size_t index = 0; index < entries_.size(); ++index) {
    const size_t most_rows = most_arena_bytes(backend_) / stored_[index].shape.row_bytes();
    for (size_t first = 0; first < resident_rows[index]; first += most_rows)
      resident.push_back({index, first, std::min(most_rows, resident_rows[index] - first)});
  }
  load_tiles(backend_, resident, store.ranges, on_loaded, [&](const TrunkTile& tile, const std::byte* values) {
    entries_[tile.matrix].resident.push_back(part_of(tile, values, entries_[tile.matrix].tail));
  });
  if (side_ != nullptr) load_side_processors(layout, store.ranges, on_loaded);

  if (!layout.tiles.empty())
    stream_ = std::make_unique<TileStream>(stored_, layout, store.scheduler, backend_, side_, on_loaded);
  layout_ = layout;
}

void WideMatrices::load_tiles(Backend& backend, std::span<const TrunkTile> tiles, RangeReader& reader,
                              const LoadedBytes& on_loaded, const TilePlacement& on_placed) {
  const auto range_of = [&](const TrunkTile& tile) { return stored_[tile.matrix].values(tile.first_row, tile.rows); };
  while (!tiles.empty()) {
    size_t count = 0;
    uint64_t size_bytes = 0;
    for (; count < tiles.size(); ++count) {
      const uint64_t more_bytes = round_up(range_of(tiles[count]).range.size_bytes, kWeightAlignmentBytes);
      if (count > 0 && more_bytes > most_arena_bytes(backend) - size_bytes) break;
      size_bytes += more_bytes;
    }
    WeightArena arena(backend, size_bytes);
    for (const TrunkTile& tile : tiles.first(count)) on_placed(tile, arena.add(range_of(tile)));
    arena.load(reader, on_loaded, values_);
    tiles = tiles.subspan(count);
  }
}

void WideMatrices::load_side_processors(const TrunkLayout& layout, RangeReader& reader, const LoadedBytes& on_loaded) {
  for (size_t processor = 0; processor < side_->gpus() + (side_->has_cpu() ? 1 : 0); ++processor) {
    const SideGpuTiles own = processor < layout.side_gpus.size() ? layout.side_gpus[processor] : SideGpuTiles();
    const bool has_work = processor == side_->cpu() ? !layout.tiles.empty() : !own.tiles.empty();
    WeightArena tails(side_->backend(processor), has_work ? wide_tail_bytes(stored_) : 0);
    for (size_t index = 0; index < entries_.size(); ++index)
      entries_[index].side_tails.push_back(has_work ? tails.add(stored_[index].tail()) : nullptr);
    if (!has_work) continue;
    tails.load(
        reader, [](uint64_t) {}, values_);
    load_tiles(side_->backend(processor), own.tiles, reader, on_loaded,
               [&](const TrunkTile& tile, const std::byte* values) {
                 Entry& entry = entries_[tile.matrix];
                 entry.side_parts.resize(side_->gpus());
                 entry.side_parts[processor].push_back(part_of(tile, values, entry.side_tails.back()));
               });
  }
}

WideMatrices::Part WideMatrices::part_of(const TrunkTile& tile, const std::byte* values, const std::byte* tail) const {
  return {tile_matrix(stored_[tile.matrix].shape, tile, values, tail), tile.first_row};
}

uint64_t WideMatrices::share_with(HostGroup& hosts, RangeReader& reader, const ByteProgress& progress) {
  return remote_.emplace(hosts, stored_, layout_.value(), reader, progress).held_bytes();
}

uint64_t WideMatrices::use_remote_tiles(bool is_used) {
  if (!stream_ || !layout_ || !remote_) return disk_bytes();
  uint64_t read_bytes = disk_bytes();
  std::vector<bool> remote;
  for (const TrunkTile& tile : layout_->tiles) {
    remote.push_back(is_used && remote_->holds(tile));
    read_bytes -= remote.back() ? tile.rows * stored_[tile.matrix].shape.row_bytes() : 0;
  }
  stream_->leave_out(remote);
  return read_bytes;
}

void WideMatrices::use_store(WeightStore& store) {
  if (stream_) stream_->use_scheduler(store.scheduler);
}

void WideMatrices::divide(HostWork work) {
  if (!stream_ || !layout_) return;
  for (size_t tile = 0; tile < layout_->tiles.size(); ++tile) {
    if (!stream_->is_left_out(tile)) work.add(stored_[layout_->tiles[tile].matrix], layout_->tiles[tile].rows);
  }
  stream_->upload_shares(choose_upload_shares(work, side_->recent_rates()));
}

void WideMatrices::multiply(size_t index, Rows input, Rows output) {
  require(layout_.has_value(), "the trunk is loaded");
  const Entry& entry = entries_[index];
  const size_t end_tile = entry.first_tile + entry.tile_count;
  bool needs_side = !entry.side_parts.empty();
  std::vector<TrunkTile> remote_tiles;
  for (size_t tile = entry.first_tile; tile < end_tile; ++tile) {
    if (stream_->is_left_out(tile)) remote_tiles.push_back(layout_->tiles[tile]);
    needs_side |= side_ != nullptr && !stream_->is_left_out(tile) && !stream_->is_uploaded(tile);
  }
  if (!remote_tiles.empty()) remote_->start(backend_, remote_tiles, input);

  // The CPU has tiles only in a pass whose rows all cross at once.
  const size_t most_rows = needs_side ? side_->capacity_floats() / std::max(input.width, output.width) : input.count;
  try {
    for (size_t first = 0; first < input.count; first += most_rows) {
      const Rows from = input.rows(first, std::min(most_rows, input.count - first));
      const Rows to = output.rows(first, from.count);
      if (needs_side) side_->take_input(from);
      for (size_t gpu = 0; gpu < entry.side_parts.size(); ++gpu) start_side_job(gpu, entry.side_parts[gpu], to);
      for (const auto& [weights, first_output] : entry.resident)
        backend_.multiply(weights, from, to.columns(first_output, weights.rows));
    }
    for (size_t tile = entry.first_tile; tile < end_tile; tile += stream_->most_taken())
      multiply_tiles(entry, tile, std::min(tile + stream_->most_taken(), end_tile), input, output);
    if (needs_side) side_->finish(meanwhile_);
    if (!remote_tiles.empty()) remote_->finish(backend_, output);
  } catch (...) {
    if (side_ != nullptr) side_->abandon();
    if (stream_) stream_->release();
    throw;
  }
}

void WideMatrices::start_side_job(size_t processor, std::vector<Part> parts, Rows output) {
  if (parts.empty()) return;
  SideWork::Job job;
  for (const auto& [weights, first_output] : parts) {
    job.outputs.push_back(output.columns(first_output, weights.rows));
    if (processor == side_->cpu())
      job.cpu_seconds += side_->rates().cpu_trunk_seconds(static_cast<double>(weights.scales_offset()), output.count);
  }
  job.compute = [parts = std::move(parts)](Backend& backend, Rows input, std::span<const Rows> outputs) {
    for (size_t index = 0; index < parts.size(); ++index) backend.multiply(parts[index].weights, input, outputs[index]);
  };
  side_->start(processor, std::move(job));
}

void WideMatrices::multiply_tiles(const Entry& entry, size_t first_tile, size_t end_tile, Rows input, Rows output) {
  std::vector<Part> for_main;
  std::vector<Part> for_cpu;
  for (size_t tile = first_tile; tile < end_tile; ++tile) {
    if (stream_->is_left_out(tile)) continue;
    const TrunkTile& place = layout_->tiles[tile];
    const bool is_on_cpu = side_ != nullptr && !stream_->is_uploaded(tile);
    const Part part = part_of(place, stream_->take(tile), is_on_cpu ? entry.side_tails.back() : entry.tail);
    (is_on_cpu ? for_cpu : for_main).push_back(part);
    const uint64_t size_bytes = place.rows * part.weights.row_bytes();
    counters_.trunk_bytes_read += place.is_on_host ? 0 : size_bytes;
    counters_.trunk_bytes_uploaded += stream_->is_uploaded(tile) ? size_bytes : 0;
    counters_.trunk_bytes_on_cpu += is_on_cpu ? size_bytes : 0;
  }
  if (!for_cpu.empty()) start_side_job(side_->cpu(), for_cpu, output);
  for (const auto& [weights, first_output] : for_main)
    backend_.multiply(weights, input, output.columns(first_output, weights.rows));
  if (!for_cpu.empty()) {
    stream_->release_uploaded();
    stream_->work_ahead();
    side_->finish(meanwhile_);
  }
  stream_->release();
  stream_->work_ahead();
}

}  // namespace millrace
