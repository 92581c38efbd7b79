#include "measure/floor.h"

#include "checkpoint/layout.h"

namespace millrace {

PassWork pass_work(const ModelConfig& config, size_t passes, size_t rows, double expert_bytes) {
  size_t trunk_weights = 0;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    for (const TensorSpec& tensor : layer_tensors(config, layer)) {
      if (tensor.shape.size() == 2) trunk_weights += tensor.shape[0] * tensor.shape[1];
    }
  }
  const MoeConfig& moe = config.moe;
  const size_t head_weights = config.vocab_size * config.hidden_width;
  const size_t routed_weights =
      (config.layers() - config.dense_layers) * moe.experts_per_token * 3 * moe.latent_width * moe.inner_width;
  return {.read_bytes = expert_bytes,
          .multiplied_bytes =
              expert_bytes + static_cast<double>(passes * (trunk_weights + head_weights) * sizeof(uint16_t)),
          .operations = 2 * static_cast<double>(rows * (trunk_weights + routed_weights) + passes * head_weights)};
}

Floor floor_of(const PassWork& work, const Ceilings& ceilings) {
  return {work.read_bytes / ceilings.read_bytes_per_second, work.multiplied_bytes / ceilings.memory_bytes_per_second,
          work.operations / ceilings.operations_per_second};
}

}  // namespace millrace
