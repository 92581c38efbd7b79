#pragma once

#include <bit>
#include <cstdint>

namespace millrace {

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Drops the low 16 bits, so it is exact for values that BF16 can hold.
inline uint16_t truncate_to_bf16(float value) { return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16); }

}  // namespace millrace
