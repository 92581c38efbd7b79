#pragma once

#include <bit>

#include "backend/cuda/weight_decoders.cuh"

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

// Some bytes at one offset in each of several rows. Past a row's end they are zero.
class RowPart {
 public:
  __device__ RowPart(const void* first_row, uint32_t offset, uint32_t row_bytes)
      : start_(static_cast<const std::byte*>(first_row) + (offset < row_bytes ? offset : 0)),
        bytes_left_(offset < row_bytes ? row_bytes - offset : 0) {}

  template <bool kAligned, uint32_t kBytes>
  __device__ void fetch(void* shared, uint32_t row, uint32_t stride_bytes) const {
    const std::byte* from = start_ + size_t{row} * stride_bytes;
    if constexpr (kAligned) {
      start_copy<kBytes>(shared, from, bytes_left_ > 0 ? kBytes : 0);
    } else {
#pragma unroll 1
      for (uint32_t index = 0; index < kBytes; ++index)
        static_cast<std::byte*>(shared)[index] = index < bytes_left_ ? from[index] : std::byte{0};
    }
  }

 private:
  const std::byte* start_;
  uint32_t bytes_left_;
};

// One unit of the `kRows` rows of weights that one warp multiplies.
template <typename Decoder, uint32_t kRows>
struct WeightStage {
  UnitRows<kRows, Decoder::kChunks> chunks;
  uint8_t scales[Decoder::kIsMxfp4 ? kRows : 4][kUnitGroups];

  // Rows past `last_row` repeat it. Aligned weights have all the rows.
  template <bool kAligned>
  __device__ void fill(const std::byte* values, const std::byte* row_scales, uint32_t last_row, uint32_t row_bytes,
                       uint32_t unit) {
    // A lane keeps to one column of chunks, so that its addresses are cheap. A pack's 12 leave some lanes idle.
    constexpr uint32_t kRowChunks = kUnitGroups * Decoder::kChunks;
    constexpr uint32_t kRowLanes = std::bit_ceil(kRowChunks);
    const auto source_of = [&](uint32_t row) { return kAligned ? row : min(row, last_row); };
    const uint32_t chunk = lane_index() % kRowLanes;
    const uint32_t first_row = lane_index() / kRowLanes;
    const RowPart part(values + source_of(first_row) * row_bytes, (unit * kRowChunks + chunk) * kChunkBytes, row_bytes);
    if (chunk < kRowChunks) {
#pragma unroll
      for (uint32_t down = 0; down < kRows; down += kWarpLanes / kRowLanes) {
        part.fetch<kAligned, kChunkBytes>(chunks.at(first_row + down, chunk),
                                          kAligned ? down : source_of(first_row + down) - source_of(first_row),
                                          row_bytes);
      }
    }
    if constexpr (Decoder::kIsMxfp4) {
      const uint32_t row_groups = row_bytes / kChunkBytes;
      const RowPart unit_scales(row_scales, unit * kUnitGroups, row_groups);
#pragma unroll
      for (uint32_t first = 0; first < kRows; first += kWarpLanes) {
        const uint32_t row = first + lane_index();
#ifndef NOSCALES
        if (row < kRows) unit_scales.fetch<kAligned, kUnitGroups>(scales[row], source_of(row), row_groups);
#endif
      }
    }
  }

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
