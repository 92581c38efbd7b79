#include "support/checkpoints.h"

#include "measure/synth/synth.h"
#include "storage/checkpoint/safetensors.h"
#include "support/files.h"

namespace millrace {
namespace {

SafetensorsFile open_expected(const std::string& name) {
  return SafetensorsFile(golden_path(name + ".expected.safetensors"));
}

}  // namespace

Table golden_table(const std::string& name, const std::string& tensor) {
  const SafetensorsFile file = open_expected(name);
  const Floats values = file.read<float>(tensor);
  const size_t width = file.tensor(tensor).shape.back();
  Table table;
  for (size_t first = 0; first < values.size(); first += width) table.push_back(slice(values, first, width));
  return table;
}

std::vector<uint32_t> golden_integers(const std::string& name, const std::string& tensor) {
  return open_expected(name).read<uint32_t>(tensor);
}

ModelConfig narrow_config(size_t layers, size_t experts) {
  ModelConfig config = resized_config(released_config(), layers, experts, kMinTokenizerVocabSize);
  config.hidden_width = 48;
  config.dense_inner_width = 40;
  config.kda.heads = 2;
  config.kda.head_width = 16;
  config.mla = {
      .heads = 2, .query_rank = 24, .latent_width = 16, .key_width = 16, .shared_key_width = 8, .value_width = 16};
  config.moe.latent_width = kColumnsPerScale;
  config.moe.inner_width = kColumnsPerScale;
  return config;
}

ModelConfig random_config(Random& random) {
  const auto up_to = [&](size_t most) -> size_t { return 1 + random.below(most); };
  ModelConfig config = released_config();
  config.hidden_width = 4 + up_to(70);
  config.vocab_size = 20 + up_to(200);
  config.stop_tokens = {0};
  config.attention.resize(1 + up_to(4));
  for (AttentionKind& kind : config.attention) kind = up_to(2) == 1 ? AttentionKind::kKda : AttentionKind::kMla;
  config.attention.back() = config.attention[0] == AttentionKind::kKda ? AttentionKind::kMla : AttentionKind::kKda;
  config.dense_layers = random.below(3);
  config.dense_inner_width = up_to(150);
  config.layers_per_block = up_to(4);
  config.kda = {up_to(4), up_to(40), up_to(5), config.kda.gate_lower_bound};
  config.mla = {up_to(30), up_to(40), up_to(40), up_to(12), up_to(9), up_to(12)};
  const size_t experts = up_to(40);
  config.moe = {
      experts, up_to(std::min<size_t>(experts, 6)), up_to(2), up_to(2) * kColumnsPerScale, up_to(2) * kColumnsPerScale,
      2.5F};
  return config;
}

Tokens random_tokens(Random& random, const ModelConfig& config, size_t count) {
  Tokens tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random.below(config.vocab_size));
  return tokens;
}

}  // namespace millrace
