#include "compute/executor/trunk_layout.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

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

// Hands out a limited number of bytes at an even pace, to claims that add up to `total_bytes`.
class EvenQuota {
 public:
  EvenQuota(uint64_t limit_bytes, uint64_t total_bytes) : limit_bytes_(limit_bytes), total_bytes_(total_bytes) {}

  void advance(uint64_t claimed_bytes) { claimed_bytes_ += claimed_bytes; }
  bool take(uint64_t size_bytes) {
    const double due_bytes = static_cast<double>(limit_bytes_) * ratio(claimed_bytes_, total_bytes_);
    if (limit_bytes_<total_bytes_&& static_cast<double>(taken_bytes_ + size_bytes)> due_bytes) return false;
    taken_bytes_ += size_bytes;
    return true;
  }

 private:
  uint64_t limit_bytes_;
  uint64_t total_bytes_;
  uint64_t claimed_bytes_ = 0;
  uint64_t taken_bytes_ = 0;
};

uint64_t resident_bytes(const Matrix& shape, size_t rows) {
  return round_up(rows * shape.row_bytes(), kWeightAlignmentBytes);
}

std::vector<TrunkTile> tiles_that_stream(std::span<const StoredMatrix> wide, const TrunkLimits& limits) {
  std::vector<TrunkTile> tiles;
  EvenQuota quota(limits.resident_bytes, wide_trunk_bytes(wide));
  for (size_t index = 0; index < wide.size(); ++index) {
    const Matrix& shape = wide[index].shape;
    const size_t tile_rows = rows_per_tile(shape, limits.tile_bytes);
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

}  // namespace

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
      add("block_sparse_moe.", {"routed_expert_down", "shared_experts.gate", "shared_experts.up", "shared_experts.down",
                                "routed_expert_up"});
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
  for (const StoredMatrix& matrix : wide) {
    total += round_up(matrix.tail().range.size_bytes, kWeightAlignmentBytes);
    total -= round_up(matrix.range.size_bytes, kWeightAlignmentBytes);
  }
  return total;
}

uint64_t wide_trunk_bytes(std::span<const StoredMatrix> wide) {
  uint64_t total = 0;
  for (const StoredMatrix& matrix : wide) total += resident_bytes(matrix.shape, matrix.shape.rows);
  return total;
}

TrunkLayout lay_out_trunk(std::span<const StoredMatrix> wide, const TrunkLimits& limits) {
  TrunkLayout layout{tiles_that_stream(wide, limits)};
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
