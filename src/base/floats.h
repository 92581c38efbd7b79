// Views of float32 values, and the BF16 form in which weights are shipped.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

namespace millrace {

inline bool all_finite(std::span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// From little-endian bytes of any alignment.
inline void widen_bf16(std::span<const std::byte> stored, float* values) {
  for (size_t index = 0; index < stored.size() / 2; ++index) {
    values[index] = bf16_to_float(std::to_integer<uint16_t>(stored[2 * index]) |
                                  std::to_integer<uint16_t>(stored[2 * index + 1]) << 8);
  }
}

// Drops the low 16 bits, so it is exact for values that BF16 can hold.
inline uint16_t truncate_to_bf16(float value) { return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16); }

}  // namespace millrace
