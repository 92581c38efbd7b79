// From a decoded picture to the pixels that the tower sees, byte for byte as Moonshot's processor makes them.
#pragma once

#include "engine/images/decode.h"
#include "model/vision_tower.h"

namespace millrace {

struct PreparedSize {
  size_t width = 0;  // After resizing, and before padding.
  size_t height = 0;
  PatchGrid grid;
};

// For an upright picture of this size.
PreparedSize prepared_size(const VisionConfig& config, size_t width, size_t height);

// Upright, resized, opaque and padded RGB.
std::vector<uint8_t> prepare_pixels(const VisionConfig& config, Bitmap bitmap);
// The most that it takes beside the bitmap, whose pixels need not be there.
uint64_t preparing_bytes(const VisionConfig& config, const Bitmap& bitmap);

}  // namespace millrace
