#include "measure/floor.h"

#include "base/units.h"
#include "model/sequence.h"

namespace millrace {

uint64_t multiplied_trunk_bytes(const Catalogue& catalogue) {
  uint64_t total = 0;
  for (const auto& [name, tensor] : catalogue.trunk) {
    if (tensor.shape.size() == 2 && name != kEmbeddingTensor) total += tensor.range.size_bytes;
  }
  return total;
}

PassWork pass_work(const ModelConfig& config, size_t passes, size_t context, size_t rows, double expert_bytes,
                   std::optional<uint64_t> trunk_bytes) {
  size_t trunk_weights = 0;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    for (const TensorSpec& tensor : layer_tensors(config, layer)) {
      if (tensor.shape.size() == 2) trunk_weights += tensor.shape[0] * tensor.shape[1];
    }
  }
  const MoeConfig& moe = config.moe;
  const size_t head_weights = config.vocab_size * config.hidden_width;
  const size_t routed_weights = config.routed_layers() * moe.experts_per_token * 3 * moe.latent_width * moe.inner_width;
  const MlaConfig& mla = config.mla;
  const auto mla_layers =
      static_cast<size_t>(std::count(config.attention.begin(), config.attention.end(), AttentionKind::kMla));
  const size_t seen_positions = context + (rows + 1) / 2;  // By the average row.
  const size_t attention_products =
      mla_layers * seen_positions * mla.heads * (2 * mla.latent_width + mla.shared_key_width);
  const size_t pass_bytes = trunk_bytes.value_or((trunk_weights + head_weights) * sizeof(uint16_t)) +
                            seen_positions * latent_bytes_per_position(config);
  return {.read_bytes = expert_bytes,
          .multiplied_bytes = expert_bytes + static_cast<double>(passes * pass_bytes),
          .operations = 2 * static_cast<double>(rows * (trunk_weights + routed_weights + attention_products) +
                                                passes * head_weights)};
}

Floor floor_of(const PassWork& work, const Ceilings& ceilings) {
  return {work.read_bytes / ceilings.read_bytes_per_second, work.multiplied_bytes / ceilings.memory_bytes_per_second,
          work.operations / ceilings.operations_per_second, ratio(work.uploaded_bytes, ceilings.link_bytes_per_second)};
}

}  // namespace millrace
