#pragma once

#include <span>
#include <vector>

#include "compute/operands.h"
#include "storage/reading/range_reader.h"

// Where the trunk's bytes lie: in the main backend's memory, in a further GPU's, in the host's beside a GPU, or on the
// drives, from which they are read in every pass.
//
// Only the values of the wide matrices can stream. The rest is a fiftieth of the trunk, and is fixed: vectors, the
// scales and patches of every matrix, and the narrow matrices, among them those that are not multiplied just once.
namespace millrace {

// Every weight begins at a multiple of this in a backend's memory.
inline constexpr size_t kWeightAlignmentBytes = 256;

struct StoredMatrix {
  std::string name;
  Matrix shape;  // With no addresses.
  ShardRange range;
  bool is_hidden = false;  // It is multiplied while a layer's experts are read, so its time need not show.

  uint64_t value_bytes() const { return shape.rows * shape.row_bytes(); }
  NamedRange values(size_t first_row, size_t rows) const;
  // The scales and the patches. It may be empty.
  NamedRange tail() const;
  // What holds a read of this many rows.
  size_t buffer_bytes(size_t rows) const;
};

StoredMatrix stored_matrix(const Catalogue& catalogue, const std::string& name);
// In the order in which a pass multiplies them. A helping host's catalogue has no trunk, and so none.
std::vector<StoredMatrix> wide_matrices(const ModelConfig& config, const Catalogue& catalogue);

// The memory that the fixed part takes, and that the values of `wide` take if they all stay.
uint64_t fixed_trunk_bytes(const Catalogue& catalogue, std::span<const StoredMatrix> wide);
uint64_t wide_trunk_bytes(std::span<const StoredMatrix> wide);
// Their scales and patches, of which each side processor has a copy.
uint64_t wide_tail_bytes(std::span<const StoredMatrix> wide);

// Rows that stream together.
struct TrunkTile {
  size_t matrix = 0;  // Index into wide_matrices().
  size_t first_row = 0;
  size_t rows = 0;
  bool is_on_host = false;  // Kept in pinned memory behind a Link. Any other is read from the drives.

  bool operator==(const TrunkTile&) const = default;
};

// `tail` has the scales and patches of the whole matrix.
Matrix tile_matrix(const Matrix& shape, const TrunkTile& tile, const std::byte* values, const std::byte* tail);

// What one further GPU holds. Its tiles never move.
struct SideGpuTiles {
  std::vector<TrunkTile> tiles;
  uint64_t size_bytes = 0;

  bool operator==(const SideGpuTiles&) const = default;
};

// By default, everything stays in the main backend's memory.
struct TrunkLayout {
  std::vector<TrunkTile> tiles;  // In the order of use. A matrix's tiles, here and on further GPUs, are its last rows.
  uint64_t host_bytes = 0;       // Of values, in those tiles.
  uint64_t disk_bytes = 0;
  uint64_t host_buffer_bytes = 0;  // What holds the tiles that are on the host.

  // The ring that tiles are read into, and the one beyond a Link that they are uploaded to.
  size_t read_buffers = 0;
  size_t read_buffer_bytes = 0;
  size_t upload_slots = 0;
  size_t upload_slot_bytes = 0;

  std::vector<SideGpuTiles> side_gpus;

  uint64_t side_gpu_bytes() const;
  uint64_t side_gpu_bytes(size_t gpu) const { return side_gpus.empty() ? 0 : side_gpus[gpu].size_bytes; }
  uint64_t streamed_bytes() const { return host_bytes + disk_bytes; }
  uint64_t read_ring_bytes() const { return read_buffers * read_buffer_bytes; }
  uint64_t upload_ring_bytes() const { return upload_slots * upload_slot_bytes; }
  bool operator==(const TrunkLayout&) const = default;
};

struct TrunkLimits {
  uint64_t tile_bytes = 0;      // A tile has a row at least.
  uint64_t resident_bytes = 0;  // For the wide matrices in the backend's memory, without the rings.
  bool has_link = false;
  uint64_t host_buffer_bytes = 0;  // Only with a Link.
  bool cpu_helps = false;          // Then GPUs take the matrices that are not hidden first.
  std::vector<uint64_t> side_gpu_bytes;
};

// Hands out a limited number of bytes at an even pace, to claims that add up to `total_bytes`.
class EvenQuota {
 public:
  EvenQuota(uint64_t limit_bytes, uint64_t total_bytes) : limit_bytes_(limit_bytes), total_bytes_(total_bytes) {}

  void advance(uint64_t claimed_bytes) { claimed_bytes_ += claimed_bytes; }
  bool take(uint64_t size_bytes);

 private:
  uint64_t limit_bytes_;
  uint64_t total_bytes_;
  uint64_t claimed_bytes_ = 0;
  uint64_t taken_bytes_ = 0;
};

// Spreads each tier evenly over the pass, so that small rings keep the drives and the link busy.
TrunkLayout lay_out_trunk(std::span<const StoredMatrix> wide, const TrunkLimits& limits);

}  // namespace millrace
