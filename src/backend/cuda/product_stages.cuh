#pragma once

#include "backend/cuda/weight_decoders.cuh"

// How a product's weights and inputs reach shared memory, a unit of 128 columns at a time.
namespace millrace::cuda {

// Each of four neighbouring lanes has one group of a unit.
inline constexpr uint32_t kUnitGroups = 4;
inline constexpr uint32_t kUnitColumns = kUnitGroups * kGroupColumns;
// A float32 is the exact sum of this many BF16 numbers.
inline constexpr uint32_t kTerms = 3;
// Of one term of one row.
inline constexpr uint32_t kTermChunks = kUnitColumns * 2 / kChunkBytes;

__device__ inline uint32_t lane_row() { return lane_index() / kUnitGroups; }
__device__ inline uint32_t lane_group() { return lane_index() % kUnitGroups; }

// Where a chunk lies among groups of `kChunks`, so that the eight lanes of two rows read from different banks.
template <uint32_t kChunks>
__device__ inline uint32_t swizzle(uint32_t chunk) {
  return kChunks % 2 == 0 ? chunk ^ (chunk / 8 % kChunks) : chunk;
}

template <bool kAligned, int kBytes>
__device__ inline void fetch(void* shared, const std::byte* row, uint32_t offset, uint32_t row_bytes) {
  const uint32_t valid_bytes = offset < row_bytes ? min(row_bytes - offset, uint32_t{kBytes}) : 0;
  if constexpr (kAligned) {
    start_copy<kBytes>(shared, row + (valid_bytes > 0 ? offset : 0), valid_bytes);
  } else {
#pragma unroll 1
    for (uint32_t index = 0; index < kBytes; ++index)
      static_cast<std::byte*>(shared)[index] = index < valid_bytes ? row[offset + index] : std::byte{0};
  }
}

// One unit of the `kRows` rows of weights that one warp multiplies.
template <typename Decoder, uint32_t kRows>
struct WeightStage {
  static constexpr uint32_t kRowChunks = kUnitGroups * Decoder::kChunks;

  uint4 chunks[kRows * kRowChunks];
  uint32_t scales[Decoder::kIsMxfp4 ? kRows : 4];

  // Rows past `last_row` repeat it.
  template <bool kAligned>
  __device__ void fill(const std::byte* values, const std::byte* row_scales, uint32_t last_row, uint32_t row_bytes,
                       uint32_t unit) {
#pragma unroll
    for (uint32_t first = 0; first < kRows * kRowChunks; first += kWarpLanes) {
      const uint32_t chunk = first + lane_index();
      fetch<kAligned, kChunkBytes>(&chunks[swizzle<Decoder::kChunks>(chunk)],
                                   values + size_t{min(chunk / kRowChunks, last_row)} * row_bytes,
                                   (unit * kRowChunks + chunk % kRowChunks) * kChunkBytes, row_bytes);
    }
    if constexpr (Decoder::kIsMxfp4) {
      const uint32_t row_groups = row_bytes / kChunkBytes;
      for (uint32_t row = lane_index(); row < kRows; row += kWarpLanes) {
        fetch<kAligned, kUnitGroups>(&scales[row], row_scales + size_t{min(row, last_row)} * row_groups,
                                     unit * kUnitGroups, row_groups);
      }
    }
  }

  __device__ Group<Decoder::kChunks> group_of(uint32_t row, uint32_t unit, uint32_t columns) const {
    Group<Decoder::kChunks> group;
#pragma unroll
    for (uint32_t index = 0; index < Decoder::kChunks; ++index) {
      const uint4 chunk = chunks[swizzle<Decoder::kChunks>(row * kRowChunks + lane_group() * Decoder::kChunks + index)];
      group.words[4 * index] = chunk.x;
      group.words[4 * index + 1] = chunk.y;
      group.words[4 * index + 2] = chunk.z;
      group.words[4 * index + 3] = chunk.w;
    }
    group.first_column = unit * kUnitColumns + lane_group() * kGroupColumns;
    group.exists = group.first_column < columns;
    group.scale = Decoder::kIsMxfp4 ? reinterpret_cast<const uint8_t*>(&scales[row])[lane_group()] : 0;
    return group;
  }
};

// One unit of `kRows` input rows as BF16 terms, the largest first, in the order of the weights' pairs.
template <uint32_t kRows>
struct Terms {
  uint4 chunks[kTerms * kRows * kTermChunks];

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
      uint4& chunk = chunks[swizzle<4>((term * kRows + row) * kTermChunks + lane_index() / 2)];
      reinterpret_cast<uint2*>(&chunk)[lane_index() % 2] = {upper_halves(rest.x, rest.y), upper_halves(rest.z, rest.w)};
      rest = {remainder(rest.x), remainder(rest.y), remainder(rest.z), remainder(rest.w)};
    }
  }

  // Eight columns of the lane's group.
  __device__ uint4 chunk_of(uint32_t term, uint32_t row, uint32_t index) const {
    return chunks[swizzle<4>((term * kRows + row) * kTermChunks + lane_group() * 4 + index)];
  }
};

}  // namespace millrace::cuda
