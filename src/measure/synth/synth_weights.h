#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/units.h"
#include "storage/checkpoint/layout.h"

namespace millrace {

// Each piece of a tensor has its own random stream, so pieces can be made in any order.
inline constexpr uint64_t kSynthPieceBytes = kMiB;

// Fills `bytes` with the piece of a random tensor that starts at `offset`, a multiple of kSynthPieceBytes.
void generate_weights(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, uint64_t offset,
                      std::span<std::byte> bytes);

}  // namespace millrace
