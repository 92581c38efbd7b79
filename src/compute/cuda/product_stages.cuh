#pragma once

#include <bit>

#include "compute/cuda/weight_decoders.cuh"

// How a product's weights and inputs reach shared memory, a unit of 128 columns at a time.
namespace millrace::cuda {

// Each of four neighbouring lanes has one group of a unit.
inline constexpr uint32_t kUnitGroups = 4;
inline constexpr uint32_t kUnitColumns = kUnitGroups * kGroupColumns;
// A float32 is the exact sum of this many BF16 numbers.
inline constexpr uint32_t kTerms = 3;

__device__ inline uint32_t lane_row() { return lane_index() / kUnitGroups; }
__device__ inline uint32_t lane_group() { return lane_index() % kUnitGroups; }

// Some rows of one unit, each of four groups of `kChunks`. Gaps put the eight lanes of two rows on different banks.
template <uint32_t kRows, uint32_t kChunks>
struct UnitRows {
  static constexpr uint32_t kRowChunks = kUnitGroups * kChunks;

  uint4 rows[kRows][kRowChunks + (kChunks % 2 == 0 ? kChunks / 2 : 0)];

  __device__ uint4* at(uint32_t row, uint32_t chunk) { return &rows[row][chunk + (kChunks == 4 ? chunk / 8 : 0)]; }
  __device__ const uint4* lanes_group(uint32_t row) { return at(row, lane_group() * kChunks); }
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
  UnitRows<kRows, Decoder::kChunks> chunks;
  uint8_t scales[Decoder::kIsMxfp4 ? kRows : 4][kUnitGroups];

  __device__ Group<Decoder::kChunks> group_of(uint32_t row, uint32_t unit, uint32_t columns) {
    Group<Decoder::kChunks> group;
#pragma unroll
    for (uint32_t index = 0; index < Decoder::kChunks; ++index) {
      const uint4 chunk = chunks.lanes_group(row)[index];
      group.words[4 * index] = chunk.x;
      group.words[4 * index + 1] = chunk.y;
      group.words[4 * index + 2] = chunk.z;
      group.words[4 * index + 3] = chunk.w;
    }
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
        values_.fetch(stage.chunks.at(row + down, chunk), ahead_units * kUnitBytes, rows_down(row, down), row_bytes_);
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

// One unit of `kRows` input rows as BF16 terms, the largest first, in the order of the weights' pairs.
template <uint32_t kRows>
struct Terms {
  UnitRows<kTerms * kRows, 4> chunks;

  // By one warp. Cutting, unlike rounding, cannot overflow.
  template <bool kIsMxfp4>
  __device__ void split(uint32_t row, const float4 (&unit)[kWarpLanes]) {
    float4 rest = unit[lane_index()];
    if constexpr (kIsMxfp4) {
      const float2* pairs = reinterpret_cast<const float2*>(unit) + lane_index() / 2 * 4 + lane_index() % 2;
      rest = {pairs[0].x, pairs[2].x, pairs[0].y, pairs[2].y};
    }
    const auto remainder = [](float value) { return value - __uint_as_float(__float_as_uint(value) & 0xffff0000); };
#pragma unroll
    for (uint32_t term = 0; term < kTerms; ++term) {
      reinterpret_cast<uint2*>(chunks.at(term * kRows + row, lane_index() / 2))[lane_index() % 2] = {
          upper_halves(rest.x, rest.y), upper_halves(rest.z, rest.w)};
      rest = {remainder(rest.x), remainder(rest.y), remainder(rest.z), remainder(rest.w)};
    }
  }

  // Eight columns of the lane's group.
  __device__ uint4 chunk_of(uint32_t term, uint32_t row, uint32_t index) {
    return chunks.lanes_group(term * kRows + row)[index];
  }
};

}  // namespace millrace::cuda
