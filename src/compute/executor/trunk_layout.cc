#include "compute/executor/trunk_layout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>

namespace millrace {
namespace {

constexpr size_t kReadBuffers = 8;
// The link has to stay busy while a layer's experts are read.
constexpr size_t kUploadSlots = 12;
// Kernels work on panels of weight rows, and a tile should not end in a part of one.
constexpr size_t kTileRowMultiple = 128;

WeightFormat format_of(MatrixForm form) {
  if (form == MatrixForm::kShipped) return WeightFormat::kBf16;
  return form == MatrixForm::kPacked ? WeightFormat::kPackedBf16 : WeightFormat::kInt8;
}

// Tiles of one matrix are about equal.
size_t rows_per_tile(const Matrix& shape, uint64_t tile_bytes) {
  const size_t fitting = std::max<size_t>(tile_bytes / shape.row_bytes(), 1);
  const size_t multiple = std::min<size_t>(kTileRowMultiple, std::bit_floor(divide_up(fitting, 4)));
  const size_t tiles = divide_up(shape.rows, round_down(fitting, multiple));
  return round_up(divide_up(shape.rows, tiles), multiple);
}

uint64_t resident_bytes(const Matrix& shape, size_t rows) {
  return round_up(rows * shape.row_bytes(), kWeightAlignmentBytes);
}

// A GPU's room for the trunk. Beside a CPU that helps, the matrices that reads cannot hide have first call on it.
class GpuRoom {
 public:
  // `claims` has the bytes of those that are not hidden, and of those that are.
  GpuRoom(uint64_t room_bytes, std::array<uint64_t, 2> claims, bool cpu_helps)
      : ranks_claims_(cpu_helps),
        first_(room_bytes, claims[0] + (cpu_helps ? 0 : claims[1])),
        second_(room_bytes - std::min(room_bytes, claims[0]), claims[1]) {}

  EvenQuota& quota_for(const StoredMatrix& matrix) { return ranks_claims_ && matrix.is_hidden ? second_ : first_; }

 private:
  bool ranks_claims_;
  EvenQuota first_;
  EvenQuota second_;
};

// Those that the main backend has no room for.
std::vector<TrunkTile> cut_tiles(std::span<const StoredMatrix> wide, const TrunkLimits& limits) {
  std::array<uint64_t, 2> claims{};
  for (const StoredMatrix& matrix : wide)
    claims[matrix.is_hidden ? 1 : 0] += resident_bytes(matrix.shape, matrix.shape.rows);
  GpuRoom room(limits.resident_bytes, claims, limits.cpu_helps);
  std::vector<TrunkTile> tiles;
  for (size_t index = 0; index < wide.size(); ++index) {
    const Matrix& shape = wide[index].shape;
    const size_t tile_rows = rows_per_tile(shape, limits.tile_bytes);
    EvenQuota& quota = room.quota_for(wide[index]);
    quota.advance(resident_bytes(shape, shape.rows));
    bool stays = true;
    for (size_t first = 0; first < shape.rows; first += tile_rows) {
      const size_t rows = std::min(tile_rows, shape.rows - first);
      stays = stays && quota.take(resident_bytes(shape, first + rows) - resident_bytes(shape, first));
      if (!stays) tiles.push_back({index, first, rows});
    }
  }
  return tiles;
}

// Takes them out of `tiles`.
SideGpuTiles fill_side_gpu(std::span<const StoredMatrix> wide, uint64_t room_bytes, bool cpu_helps,
                           std::vector<TrunkTile>& tiles) {
  const auto bytes_of = [&](const TrunkTile& tile) { return resident_bytes(wide[tile.matrix].shape, tile.rows); };
  std::array<uint64_t, 2> claims{};
  for (const TrunkTile& tile : tiles) claims[wide[tile.matrix].is_hidden ? 1 : 0] += bytes_of(tile);
  GpuRoom room(room_bytes, claims, cpu_helps);
  SideGpuTiles taken;
  for (const TrunkTile& tile : std::exchange(tiles, {})) {
    EvenQuota& quota = room.quota_for(wide[tile.matrix]);
    quota.advance(bytes_of(tile));
    const bool fits = quota.take(bytes_of(tile));
    (fits ? taken.tiles : tiles).push_back(tile);
    taken.size_bytes += fits ? bytes_of(tile) : 0;
  }
  return taken;
}

}  // namespace

Matrix tile_matrix(const Matrix& shape, const TrunkTile& tile, const std::byte* values, const std::byte* tail) {
  return {shape.format,
          tile.rows,
          shape.columns,
          values,
          tail + tile.first_row * shape.row_scale_bytes(),
          tail + (shape.patches_offset() - shape.scales_offset())};
}

uint64_t TrunkLayout::side_gpu_bytes() const {
  uint64_t total = 0;
  for (const SideGpuTiles& gpu : side_gpus) total += gpu.size_bytes;
  return total;
}

bool EvenQuota::take(uint64_t size_bytes) {
  const double due_bytes = static_cast<double>(limit_bytes_) * ratio(claimed_bytes_, total_bytes_);
  const bool is_due = static_cast<double>(taken_bytes_ + size_bytes) <= due_bytes;
  if (!is_due && limit_bytes_ < total_bytes_) return false;
  taken_bytes_ += size_bytes;
  return true;
}

NamedRange StoredMatrix::values(size_t first_row, size_t rows) const {
  return {{range.shard, range.offset + first_row * shape.row_bytes(), rows * shape.row_bytes()}, name};
}

NamedRange StoredMatrix::tail() const {
  return {{range.shard, range.offset + shape.scales_offset(), range.size_bytes - shape.scales_offset()}, name};
}

// The extents that cover some rows may reach beyond both of their ends, but not beyond the tensor.
size_t StoredMatrix::buffer_bytes(size_t rows) const {
  return ReadScheduler::buffer_bytes_for(std::min(rows * shape.row_bytes() + 2 * kMaxExtentBytes, range.size_bytes));
}

StoredMatrix stored_matrix(const Catalogue& catalogue, const std::string& name) {
  const TrunkTensor& tensor = catalogue.trunk.at(name);
  return {name, {format_of(tensor.form), tensor.shape.at(0), tensor.shape.at(1)}, tensor.range};
}

std::vector<StoredMatrix> wide_matrices(const ModelConfig& config, const Catalogue& catalogue) {
  std::vector<StoredMatrix> wide;
  if (catalogue.trunk.empty()) return wide;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    const auto add = [&](const std::string& branch, std::initializer_list<const char*> names) {
      for (const char* name : names)
        wide.push_back(stored_matrix(catalogue, layer_tensor_name(layer, branch + name + "_proj.weight")));
    };
    if (config.attention[layer] == AttentionKind::kKda) {
      add("self_attn.", {"q", "k", "v", "g", "o"});
    } else {
      add("self_attn.", {"q_a", "q_b", "g", "o"});
    }
    if (layer < config.dense_layers) {
      add("mlp.", {"gate", "up", "down"});
    } else {
      add("block_sparse_moe.",
          {"routed_expert_down", "shared_experts.gate", "shared_experts.up", "shared_experts.down"});
      for (StoredMatrix& matrix : std::span(wide).last(4)) matrix.is_hidden = true;
      add("block_sparse_moe.", {"routed_expert_up"});
    }
  }
  wide.push_back(stored_matrix(catalogue, std::string(kHeadTensor)));
  return wide;
}

uint64_t fixed_trunk_bytes(const Catalogue& catalogue, std::span<const StoredMatrix> wide) {
  uint64_t total = 0;
  for (const auto& [name, tensor] : catalogue.trunk) {
    if (name == kEmbeddingTensor) continue;
    // Vectors are widened to float32. A mix's query is one, though its shape has two sides.
    const bool is_vector = tensor.shape.size() != 2 || name.ends_with("_res_proj.weight");
    const uint64_t count = std::accumulate(tensor.shape.begin(), tensor.shape.end(), uint64_t{1}, std::multiplies());
    total += round_up(is_vector ? count * sizeof(float) : tensor.range.size_bytes, kWeightAlignmentBytes);
  }
  for (const StoredMatrix& matrix : wide) total -= round_up(matrix.range.size_bytes, kWeightAlignmentBytes);
  return total + wide_tail_bytes(wide);
}

uint64_t wide_trunk_bytes(std::span<const StoredMatrix> wide) {
  uint64_t total = 0;
  for (const StoredMatrix& matrix : wide) total += resident_bytes(matrix.shape, matrix.shape.rows);
  return total;
}

uint64_t wide_tail_bytes(std::span<const StoredMatrix> wide) {
  uint64_t total = 0;
  for (const StoredMatrix& matrix : wide) total += round_up(matrix.tail().range.size_bytes, kWeightAlignmentBytes);
  return total;
}

TrunkLayout lay_out_trunk(std::span<const StoredMatrix> wide, const TrunkLimits& limits) {
  TrunkLayout layout{cut_tiles(wide, limits)};
  for (const uint64_t room_bytes : limits.side_gpu_bytes)
    layout.side_gpus.push_back(fill_side_gpu(wide, room_bytes, limits.cpu_helps, layout.tiles));
  uint64_t all_buffer_bytes = 0;
  for (const TrunkTile& tile : layout.tiles) all_buffer_bytes += wide[tile.matrix].buffer_bytes(tile.rows);
  EvenQuota host(limits.has_link ? limits.host_buffer_bytes : 0, all_buffer_bytes);
  for (TrunkTile& tile : layout.tiles) {
    const size_t size_bytes = tile.rows * wide[tile.matrix].shape.row_bytes();
    const size_t buffer_bytes = wide[tile.matrix].buffer_bytes(tile.rows);
    host.advance(buffer_bytes);
    tile.is_on_host = host.take(buffer_bytes);
    if (tile.is_on_host) {
      layout.host_bytes += size_bytes;
      layout.host_buffer_bytes += buffer_bytes;
    } else {
      layout.disk_bytes += size_bytes;
      layout.read_buffers = std::min(layout.read_buffers + 1, kReadBuffers);
      layout.read_buffer_bytes = std::max(layout.read_buffer_bytes, buffer_bytes);
    }
    if (limits.has_link) {
      layout.upload_slots = std::min(layout.upload_slots + 1, kUploadSlots);
      layout.upload_slot_bytes =
          std::max<size_t>(layout.upload_slot_bytes, round_up(size_bytes, kWeightAlignmentBytes));
    }
  }
  return layout;
}

}  // namespace millrace
