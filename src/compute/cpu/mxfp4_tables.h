#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/floats.h"

namespace millrace {

// The 16 weights that each scale byte allows. A lookup therefore decodes and scales in one step, and all 256 scales,
// subnormal and NaN included, take the same path. Each weight fits BF16, so two byte lookups can give it too.
struct Mxfp4Tables {
  // Each table stands twice, since a broadcast load takes a shuffle unit on AMD's cores.
  struct alignas(64) Bytes {
    std::array<uint8_t, 32> low;
    std::array<uint8_t, 32> high;
  };

  std::array<Bytes, 256> bytes;
  std::array<std::array<float, 16>, 256> weights;

  Mxfp4Tables() {
    constexpr std::array<float, 8> kMagnitudes = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    for (size_t scale = 0; scale < 256; ++scale) {
      for (size_t code = 0; code < 16; ++code) {
        const float magnitude = scale == 255 ? std::numeric_limits<float>::quiet_NaN()
                                             : std::ldexp(kMagnitudes[code % 8], static_cast<int>(scale) - 127);
        weights[scale][code] = code < 8 ? magnitude : -magnitude;
        const uint16_t bits = truncate_to_bf16(weights[scale][code]);
        bytes[scale].low[code] = bytes[scale].low[code + 16] = static_cast<uint8_t>(bits);
        bytes[scale].high[code] = bytes[scale].high[code + 16] = static_cast<uint8_t>(bits >> 8);
      }
    }
  }
};

inline const Mxfp4Tables kMxfp4Tables;

}  // namespace millrace
