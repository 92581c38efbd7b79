#include "engine/drafts/qwen_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "storage/checkpoint/config.h"
#include "storage/checkpoint/config_section.h"

namespace millrace {
namespace {

// Transformers 5 moved it into a section.
double read_rope_theta(ConfigSection& root) {
  if (!root.has("rope_parameters")) return root.real_number("rope_theta", 2, 1e12);
  ConfigSection rope = root.section("rope_parameters");
  rope.expect_if_present("rope_type", "default");
  return rope.real_number("rope_theta", 2, 1e12);
}

}  // namespace

uint64_t QwenConfig::weight_bytes() const {
  return 2 * hidden_width * (vocab_size + layers * (2 * (heads + key_heads) * head_width + 3 * inner_width));
}

QwenConfig read_qwen_config(const std::filesystem::path& folder) {
  const std::string source = quote_path(folder / "config.json");
  const nlohmann::json object = parse_config_object(read_text_file(folder / "config.json", kMiB), source);
  ConfigSection root(object, source);
  root.expect("model_type", "qwen3");
  root.expect("tie_word_embeddings", true);
  root.expect_if_present("hidden_act", "silu");
  root.expect_if_present("attention_bias", false);
  root.expect_if_present("use_sliding_window", false);
  if (root.has("rope_scaling")) root.refuse("rope_scaling", "Qwen3 Base has none");
  const QwenConfig config{root.whole_number("hidden_size", 1, kMaxWidth),
                          root.whole_number("intermediate_size", 1, kMaxWidth),
                          root.whole_number("num_hidden_layers", 1, kMaxLayers),
                          root.whole_number("num_attention_heads", 1, kMaxHeads),
                          root.whole_number("num_key_value_heads", 1, kMaxHeads),
                          root.whole_number("head_dim", 2, kMaxHeadWidth),
                          root.whole_number("vocab_size", 1, kMaxVocabSize),
                          root.real_number("rms_norm_eps", 1e-12, 1),
                          read_rope_theta(root)};
  if (config.heads % config.key_heads != 0) root.reject("num_key_value_heads", "it must divide num_attention_heads");
  if (config.head_width % 2 != 0) root.reject("head_dim", "rotation needs pairs");
  return config;
}

}  // namespace millrace
