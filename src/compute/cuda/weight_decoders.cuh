#pragma once

#include "compute/cuda/device_math.cuh"
#include "compute/packed_bf16.h"

// Each decoder follows one row of weights for one lane, and turns a group of 32 columns into float32, without rounding.
namespace millrace::cuda {

inline constexpr uint32_t kGroupColumns = arithmetic::kChainTerms;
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

  __device__ void set_chunk(uint32_t index, uint4 chunk) {
    words[4 * index] = chunk.x;
    words[4 * index + 1] = chunk.y;
    words[4 * index + 2] = chunk.z;
    words[4 * index + 3] = chunk.w;
  }
};

using GroupWeights = float[kGroupColumns];

__device__ inline void widen_pair(uint32_t bf16_pair, float& lower, float& upper) {
  lower = __uint_as_float(bf16_pair << 16);
  upper = __uint_as_float(bf16_pair & 0xffff0000);
}

template <uint32_t kChunkCount>
struct Decoder {
  static constexpr uint32_t kChunks = kChunkCount;
  static constexpr bool kIsMxfp4 = false;

  __device__ void start(const WeightTables& /*tables*/, size_t /*row*/) {}
  __device__ static float finish(const WeightTables& /*tables*/, size_t /*row*/, float sum) { return sum; }
};

struct Bf16Decoder : Decoder<4> {
  __device__ void decode(const WeightTables& /*tables*/, const Group<4>& group, GroupWeights& weights) const {
#pragma unroll
    for (uint32_t index = 0; index < kGroupColumns; index += 2)
      widen_pair(group.words[index / 2], weights[index], weights[index + 1]);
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

  __device__ void decode(const WeightTables& tables, const Group<3>& group, GroupWeights& weights) {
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
      widen_pair(__byte_perm(group.words[word], high_bytes[word], 0x5140), weights[4 * index], weights[4 * index + 1]);
      widen_pair(__byte_perm(group.words[word], high_bytes[word], 0x7362), weights[4 * index + 2],
                 weights[4 * index + 3]);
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
  __device__ void decode(const WeightTables& /*tables*/, const Group<2>& group, GroupWeights& weights) const {
#pragma unroll
    for (uint32_t index = 0; index < kGroupColumns; ++index) {
      // A byte plus 128, as the low bits of 2^23.
      const uint32_t bits = __byte_perm(group.words[index / 4] ^ 0x80808080, 0x4b000000, 0x7440 + index % 4);
      weights[index] = __uint_as_float(bits) - 8388736.0F;
    }
  }

  __device__ static float finish(const WeightTables& tables, size_t row, float sum) {
    return sum * reinterpret_cast<const float*>(tables.scales)[row];
  }
};

// The group's scale is left for its chain's sum.
struct Mxfp4Decoder : Decoder<1> {
  static constexpr bool kIsMxfp4 = true;

  // A code's three low bits at the foot of BF16's exponent give its value times 2^-126, also for the subnormal 0.5.
  __device__ void decode(const WeightTables& /*tables*/, const Group<1>& group, GroupWeights& weights) const {
    constexpr uint32_t kTwoToThe126 = 0x7e807e80;
#pragma unroll
    for (uint32_t index = 0; index < kGroupColumns / 2; ++index) {
      const uint32_t word = group.words[index / 4] >> (index & 2) * 4;
      // One multiplication makes two shifted copies, one for the sign and one for the rest.
      const uint32_t copies = index % 2 == 0 ? (word & 0x000f000f) * 0x1040 : (word & 0x00f000f0) * 0x104;
      const uint32_t column = index / 4 * 8 + index % 4;
      widen_pair(multiply_pairs(copies & 0x81c081c0, kTwoToThe126), weights[column], weights[column + 4]);
    }
  }
};

}  // namespace millrace::cuda
