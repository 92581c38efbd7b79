#pragma once

#include "compute/cuda/device_math.cuh"
#include "compute/packed_bf16.h"

// Each decoder follows one row of weights for one lane, and turns a group of 32 columns into exact BF16 pairs.
namespace millrace::cuda {

inline constexpr uint32_t kGroupColumns = 32;
inline constexpr uint32_t kGroupPairs = kGroupColumns / 2;
inline constexpr uint32_t kChunkBytes = sizeof(uint4);

struct WeightTables {
  const std::byte* scales;
  const std::byte* patches;
};

template <uint32_t kChunkCount>
struct Group {
  uint32_t words[4 * kChunkCount];
  uint32_t first_column;
  bool exists;     // Past the row's end, the words are zero and so must the weights be.
  uint32_t scale;  // MXFP4's.
};

// The pair of two floats' upper halves.
__device__ inline uint32_t upper_halves(float first, float second) {
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

template <uint32_t kChunkCount>
struct Decoder {
  static constexpr uint32_t kChunks = kChunkCount;
  // If so, pair j of each eight columns is columns j and j + 4.
  static constexpr bool kIsMxfp4 = false;

  __device__ void start(const WeightTables& /*tables*/, size_t /*row*/) {}
  __device__ static float finish(const WeightTables& /*tables*/, size_t /*row*/, float sum) { return sum; }
};

struct Bf16Decoder : Decoder<4> {
  __device__ void decode(const WeightTables& /*tables*/, const Group<4>& group, uint32_t (&pairs)[kGroupPairs]) const {
    // Times one. A plain copy into the tensor cores' order of registers would be repeated at each use.
#pragma unroll
    for (uint32_t index = 0; index < kGroupPairs; ++index)
      pairs[index] = multiply_pairs(group.words[index], 0x3f803f80);
  }
};

class PackedDecoder : public Decoder<3> {
 public:
  __device__ void start(const WeightTables& tables, size_t row) {
    const auto* rows = reinterpret_cast<const uint32_t*>(tables.scales);
    const PackedRow entry{__ldg(rows + row)};
    bases_ = entry.base() * 0x01010101;
    unread_ = entry.first_patch();
    end_ = PackedRow{__ldg(rows + row + 1)}.first_patch();
    next_ = read_patch(tables);
    after_next_ = read_patch(tables);
  }

  __device__ void decode(const WeightTables& tables, const Group<3>& group, uint32_t (&pairs)[kGroupPairs]) {
    const uint32_t bases = group.exists ? bases_ : 0;
    uint32_t high_bytes[8];
#pragma unroll
    for (uint32_t index = 0; index < 4; ++index) {
      const uint32_t codes = group.words[8 + index];
      high_bytes[index] = ((codes & 0x07070707) + bases) | (codes << 4 & 0x80808080);
      high_bytes[4 + index] = ((codes >> 4 & 0x07070707) + bases) | (codes & 0x80808080);
    }
    // Other lanes have the groups in between, and their patches are passed over.
    while (next_.column() < group.first_column + kGroupColumns) {
      if (next_.column() >= group.first_column) {
        const auto place = static_cast<uint32_t>(packed_place_of(next_.column() - group.first_column));
        const uint32_t change = ((bases ^ next_.word) & 255) << place % 4 * 8;
#pragma unroll
        for (uint32_t index = 0; index < 8; ++index) high_bytes[index] ^= index == place / 4 ? change : 0;
      }
      next_ = after_next_;
      after_next_ = read_patch(tables);
    }
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index) {
      const size_t word = packed_place_of(4 * index) / 4;
      pairs[2 * index] = __byte_perm(group.words[word], high_bytes[word], 0x5140);
      pairs[2 * index + 1] = __byte_perm(group.words[word], high_bytes[word], 0x7362);
    }
  }

 private:
  __device__ PackedPatch read_patch(const WeightTables& tables) {
    return {unread_ < end_ ? __ldg(reinterpret_cast<const uint32_t*>(tables.patches) + unread_++) : 0xffffffff};
  }

  uint32_t bases_ = 0;
  uint32_t unread_ = 0;
  uint32_t end_ = 0;
  PackedPatch next_{};
  PackedPatch after_next_{};  // Read early, so that nothing waits for it.
};

struct Int8Decoder : Decoder<2> {
  __device__ void decode(const WeightTables& /*tables*/, const Group<2>& group, uint32_t (&pairs)[kGroupPairs]) const {
#pragma unroll
    for (uint32_t index = 0; index < kGroupPairs; ++index) {
      // A byte plus 128, as the low bits of 2^23.
      const auto value = [&](uint32_t byte) {
        return __uint_as_float(__byte_perm(group.words[index / 2] ^ 0x80808080, 0x4b000000, 0x7440 + byte)) -
               8388736.0F;
      };
      pairs[index] = upper_halves(value(index % 2 * 2), value(index % 2 * 2 + 1));
    }
  }

  __device__ static float finish(const WeightTables& tables, size_t row, float sum) {
    return sum * reinterpret_cast<const float*>(tables.scales)[row];
  }
};

struct Mxfp4Decoder : Decoder<1> {
  static constexpr bool kIsMxfp4 = true;
  static constexpr uint32_t kLargestSingleScale = 128;

  __device__ static uint32_t powers_of_two(uint32_t biased_exponent) { return biased_exponent * 0x00800080; }

  // A code's three low bits at the foot of BF16's exponent give its value times 2^-126, also for the subnormal 0.5.
  __device__ void decode(const WeightTables& /*tables*/, const Group<1>& group, uint32_t (&pairs)[kGroupPairs]) const {
    const uint32_t factors = powers_of_two(min(group.scale, kLargestSingleScale) + 126);
#pragma unroll
    for (uint32_t index = 0; index < kGroupPairs; ++index) {
      const uint32_t word = group.words[index / 4] >> (index & 2) * 4;
      // One multiplication makes two shifted copies, one for the sign and one for the rest.
      const uint32_t copies = index % 2 == 0 ? (word & 0x000f000f) * 0x1040 : (word & 0x00f000f0) * 0x104;
      pairs[index] = multiply_pairs(copies & 0x81c081c0, factors);
    }
  }

  // Larger scales need a second factor. They are rare, so several groups share one test.
  template <uint32_t kGroups>
  __device__ static void finish_large_scales(const Group<1>* groups, uint32_t (&pairs)[kGroups][kGroupPairs]) {
    uint32_t all_bits = 0;
#pragma unroll
    for (uint32_t index = 0; index < kGroups; ++index) all_bits |= groups[index].scale;
    if (all_bits < kLargestSingleScale) return;
#pragma unroll
    for (uint32_t index = 0; index < kGroups; ++index) {
      const uint32_t scale = max(groups[index].scale, kLargestSingleScale);
      const uint32_t rest = scale == 255 ? 0x7fc07fc0 : powers_of_two(scale - kLargestSingleScale + 127);
#pragma unroll
      for (uint32_t& pair : pairs[index]) pair = multiply_pairs(pair, rest);
    }
  }
};

}  // namespace millrace::cuda
