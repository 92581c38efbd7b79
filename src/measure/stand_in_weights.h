#pragma once

#include <span>

#include "base/thread_pool.h"
#include "storage/checkpoint/catalogue.h"

// The random bytes of a stand-in, scaled as `synth` scales them.
namespace millrace {

// Writes a trunk tensor to `room`, which would hold it as shipped, and returns the bytes that it takes in `form`. The
// shipped and the packed form have the same values.
uint64_t generate_trunk_tensor(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, MatrixForm form,
                               std::span<std::byte> room, ThreadPool& pool);

// Each `number` gives another expert.
void generate_expert(const ModelConfig& config, uint64_t seed, size_t number, std::span<std::byte> expert);

}  // namespace millrace
