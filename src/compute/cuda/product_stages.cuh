#pragma once

#include <bit>

#include "compute/cuda/weight_decoders.cuh"

// How a product's weights and inputs reach shared memory, a unit of 128 columns at a time.
namespace millrace::cuda {

struct ProductJob {
  const std::byte* values;
  WeightTables tables;
  float* output;
  uint32_t output_stride;
  uint32_t rows;
  uint32_t first_input;
};

template <typename Decoder>
struct Products {
  const float* input;
  uint32_t input_stride_bytes;
  uint32_t outputs;
  uint32_t columns;
  uint32_t row_bytes;
  bool gathers;
  // Of the products just before it, which release it only once all before them has ended. So it need not wait.
  bool is_independent;
  // Only experts come in groups, and parameters make a launch slower.
  List<ProductJob, Decoder::kIsMxfp4 ? 32 : 1> jobs;
  List<uint32_t, Decoder::kIsMxfp4 ? 64 : 1> input_rows;

  // The input's row for a row of a job.
  __device__ uint32_t input_row(const ProductJob& job, uint32_t row) const {
    return gathers ? input_rows[job.first_input + row] : job.first_input + row;
  }
};

// Each quarter of a warp has one group of a unit, and each of its lanes a row of weights.
inline constexpr uint32_t kUnitGroups = 4;
inline constexpr uint32_t kUnitColumns = kUnitGroups * kGroupColumns;

__device__ inline uint32_t lane_row() { return lane_index() % 8; }
__device__ inline uint32_t lane_group() { return lane_index() / 8; }

// One unit of one input row. Gaps put its groups on different banks.
struct InputUnit {
  float4 groups[kUnitGroups][kGroupColumns / 4 + 1];
};

// A lane's place in a row, which moves along it. Past the row's end the bytes are zero.
template <bool kAligned, uint32_t kBytes>
class RowCursor {
 public:
  RowCursor() = default;
  __device__ RowCursor(const void* row, uint32_t offset, uint32_t row_bytes)
      : next_(static_cast<const std::byte*>(row) + offset), bytes_left_(static_cast<int32_t>(row_bytes - offset)) {}

  // From `ahead_bytes` further along, and some rows down.
  __device__ void fetch(void* shared, int32_t ahead_bytes, uint32_t down = 0, uint32_t stride_bytes = 0) const {
    const std::byte* from = next_ + size_t{down} * stride_bytes + ahead_bytes;
    if constexpr (kAligned) {
      start_copy<kBytes>(shared, from, ahead_bytes < bytes_left_ ? kBytes : 0);
    } else {
#pragma unroll 1
      for (int32_t index = 0; index < int32_t{kBytes}; ++index)
        static_cast<std::byte*>(shared)[index] = ahead_bytes + index < bytes_left_ ? from[index] : std::byte{0};
    }
  }

  __device__ void advance(int32_t bytes) {
    next_ += bytes;
    bytes_left_ -= bytes;
  }

 private:
  const std::byte* next_ = nullptr;
  int32_t bytes_left_ = 0;
};

// One unit of the `kRows` rows of weights that one warp multiplies.
template <typename Decoder, uint32_t kRows>
struct WeightStage {
  uint4 chunks[kRows][kUnitGroups * Decoder::kChunks + 1];  // The gap puts eight rows on different banks.
  uint8_t scales[Decoder::kIsMxfp4 ? kRows : 4][kUnitGroups];

  __device__ Group<Decoder::kChunks> group_of(uint32_t row, uint32_t unit, uint32_t columns) {
    Group<Decoder::kChunks> group;
#pragma unroll
    for (uint32_t index = 0; index < Decoder::kChunks; ++index)
      group.set_chunk(index, chunks[row][lane_group() * Decoder::kChunks + index]);
    group.first_column = unit * kUnitColumns + lane_group() * kGroupColumns;
    group.exists = group.first_column < columns;
    group.scale = Decoder::kIsMxfp4 ? scales[row][lane_group()] : 0;
    return group;
  }
};

// Fills a warp's stages. Aligned weights have all `kRows` rows; of others, the last is repeated.
template <typename Decoder, uint32_t kRows, bool kAligned>
class WeightFetcher {
 public:
  __device__ WeightFetcher(const std::byte* values, const std::byte* scales, uint32_t first_row, uint32_t rows,
                           uint32_t row_bytes, uint32_t unit)
      : last_row_(rows - 1 - first_row), row_bytes_(row_bytes) {
    const size_t value_row = first_row + source_of(lane_index() / kRowLanes);
    values_ = {values + value_row * row_bytes, unit * kUnitBytes + lane_index() % kRowLanes * kChunkBytes, row_bytes};
    if constexpr (Decoder::kIsMxfp4)
      scales_ = {scales + size_t{first_row + source_of(lane_index())} * row_groups(), unit * kUnitGroups, row_groups()};
  }

  __device__ void fetch(WeightStage<Decoder, kRows>& stage, uint32_t ahead_units) const {
    const uint32_t chunk = lane_index() % kRowLanes;
    const uint32_t row = lane_index() / kRowLanes;
#pragma unroll
    for (uint32_t down = 0; down < kRows; down += kWarpLanes / kRowLanes) {
      if (chunk < kRowChunks)
        values_.fetch(&stage.chunks[row + down][chunk], ahead_units * kUnitBytes, rows_down(row, down), row_bytes_);
    }
#pragma unroll
    for (uint32_t down = 0; Decoder::kIsMxfp4 && down < kRows; down += kWarpLanes) {
      if (lane_index() + down < kRows)
        scales_.fetch(stage.scales[lane_index() + down], ahead_units * kUnitGroups, rows_down(lane_index(), down),
                      row_groups());
    }
  }

  __device__ void advance(uint32_t units) {
    values_.advance(units * kUnitBytes);
    if constexpr (Decoder::kIsMxfp4) scales_.advance(units * kUnitGroups);
  }

 private:
  static constexpr uint32_t kRowChunks = kUnitGroups * Decoder::kChunks;
  static constexpr uint32_t kUnitBytes = kRowChunks * kChunkBytes;
  // A lane keeps to one column of chunks, so that its addresses are cheap. A pack's 12 leave some lanes idle.
  static constexpr uint32_t kRowLanes = std::bit_ceil(kRowChunks);

  __device__ uint32_t row_groups() const { return row_bytes_ / kChunkBytes; }
  __device__ uint32_t source_of(uint32_t row) const { return kAligned ? row : min(row, last_row_); }
  __device__ uint32_t rows_down(uint32_t row, uint32_t down) const { return source_of(row + down) - source_of(row); }

  uint32_t last_row_;
  uint32_t row_bytes_;
  RowCursor<kAligned, kChunkBytes> values_;
  RowCursor<kAligned, kUnitGroups> scales_;
};

}  // namespace millrace::cuda
