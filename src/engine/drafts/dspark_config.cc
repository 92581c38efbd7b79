#include "engine/drafts/dspark_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "engine/drafts/drafter.h"

namespace millrace {
namespace {

constexpr size_t kMaxDraftLayers = 64;

YarnConfig read_yarn(ConfigSection rope) {
  rope.expect("rope_type", "yarn");
  const YarnConfig yarn{rope.real_number("rope_theta", 2, 1e12),
                        rope.real_number("factor", 1, 1e6),
                        rope.whole_number("original_max_position_embeddings", 1, kMaxPositions),
                        rope.real_number("beta_fast", 1e-3, 1e6),
                        rope.real_number("beta_slow", 1e-3, 1e6),
                        rope.real_number("mscale_all_dim", 0, 100)};
  if (rope.real_number("mscale", 0, 100) != yarn.scale_slope) rope.refuse("mscale", "it must equal mscale_all_dim");
  return yarn;
}

MlaConfig read_attention(ConfigSection& root) {
  root.expect_if_present("mla_use_nope", false);
  root.expect_if_present("mla_use_output_gate", false);
  const MlaConfig mla{
      root.whole_number("num_attention_heads", 1, kMaxHeads),  root.whole_number("q_lora_rank", 1, kMaxWidth),
      root.whole_number("kv_lora_rank", 1, kMaxWidth),         root.whole_number("qk_nope_head_dim", 1, kMaxHeadWidth),
      root.whole_number("qk_rope_head_dim", 2, kMaxHeadWidth), root.whole_number("v_head_dim", 1, kMaxHeadWidth)};
  if (mla.shared_key_width % 2 != 0) root.reject("qk_rope_head_dim", "rotation needs pairs");
  return mla;
}

std::vector<size_t> read_taps(ConfigSection& root, const char* key, size_t first_number, const ModelConfig& target) {
  std::vector<size_t> taps = root.whole_numbers(key, first_number, first_number + target.layers() - 1);
  if (taps.empty() || std::adjacent_find(taps.begin(), taps.end(), std::greater_equal()) != taps.end())
    root.reject(key, "it must list ascending layers");
  for (size_t& tap : taps) tap -= first_number;
  return taps;
}

DsparkConfig read_latent(ConfigSection& root, const ModelConfig& target) {
  root.expect("model_type", "k3_dspark");
  root.expect("hidden_size", target.hidden_width);
  root.expect("vocab_size", target.vocab_size);
  root.expect_if_present("draft_vocab_size", target.vocab_size);
  root.expect_if_present("target_num_hidden_layers", target.layers());
  root.expect_if_present("markov_head_type", "vanilla");
  root.expect_if_present("enable_confidence_head", true);
  root.expect_if_present("confidence_head_with_markov", true);
  return {target.hidden_width,
          target.vocab_size,
          root.whole_number("intermediate_size", 1, kMaxWidth),
          root.whole_number("num_hidden_layers", 1, kMaxDraftLayers),
          read_attention(root),
          root.real_number("rms_norm_eps", 1e-12, 1),
          read_yarn(root.section("rope_parameters")),
          read_taps(root, "target_layer_ids", 0, target),
          static_cast<TokenId>(root.whole_number("mask_token_id", 0, target.vocab_size - 1)),
          root.whole_number("markov_rank", 1, kMaxWidth)};
}

WindowConfig read_window(ConfigSection& layer, size_t layers) {
  constexpr size_t kMaxWindowPositions = 65536;
  layer.expect("use_sliding_window", true);
  layer.expect_list("layer_types", layers, "sliding_attention");
  ConfigSection rope = layer.section("rope_parameters");
  rope.expect("rope_type", "default");
  const WindowConfig window{
      layer.whole_number("num_attention_heads", 1, kMaxHeads), layer.whole_number("num_key_value_heads", 1, kMaxHeads),
      layer.whole_number("head_dim", 2, kMaxHeadWidth), layer.whole_number("sliding_window", 1, kMaxWindowPositions),
      rope.real_number("rope_theta", 2, 1e12)};
  if (window.heads % window.key_heads != 0) layer.reject("num_key_value_heads", "it must divide num_attention_heads");
  if (window.head_width % 2 != 0) layer.reject("head_dim", "rotation needs pairs");
  return window;
}

DsparkConfig read_windowed(ConfigSection& root, const ModelConfig& target) {
  root.expect("speculators_model_type", "dspark");
  root.expect("draft_vocab_size", target.vocab_size);
  root.expect("markov_head_type", "vanilla");
  root.expect("sample_from_anchor", true);
  root.expect("sliding_window_non_causal", false);
  ConfigSection layer = root.section("transformer_layer_config");
  layer.expect("model_type", "qwen3");
  layer.expect("hidden_size", target.hidden_width);
  layer.expect("vocab_size", target.vocab_size);
  const size_t layers = layer.whole_number("num_hidden_layers", 1, kMaxDraftLayers);
  return {.hidden_width = target.hidden_width,
          .vocab_size = target.vocab_size,
          .inner_width = layer.whole_number("intermediate_size", 1, kMaxWidth),
          .layers = layers,
          .norm_epsilon = layer.real_number("rms_norm_eps", 1e-12, 1),
          .tapped_layers = read_taps(root, "aux_hidden_state_layer_ids", 1, target),
          .mask_token = static_cast<TokenId>(root.whole_number("mask_token_id", 0, target.vocab_size - 1)),
          .markov_rank = root.whole_number("markov_rank", 1, kMaxWidth),
          .block_rows = root.whole_number("block_size", 1, kMaxDraftTokens),
          .window = read_window(layer, layers)};
}

}  // namespace

std::vector<double> YarnConfig::frequencies(size_t width) const {
  const auto pair_that_makes = [&](double turns) {
    return static_cast<double>(width) *
           std::log(static_cast<double>(original_positions) / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
  };
  const double low = std::max(std::floor(pair_that_makes(fast_turns)), 0.0);
  const double high = std::min(std::ceil(pair_that_makes(slow_turns)), static_cast<double>(width - 1));
  std::vector<double> result;
  for (size_t pair = 0; pair < width / 2; ++pair) {
    const double ramp = std::clamp((static_cast<double>(pair) - low) / std::max(high - low, 1e-3), 0.0, 1.0);
    result.push_back(std::pow(theta, -ratio(2 * pair, width)) * (1 - ramp + ramp / factor));
  }
  return result;
}

double YarnConfig::score_factor() const { return std::pow(1 + 0.1 * scale_slope * std::log(factor), 2); }

uint64_t DsparkConfig::weight_bytes() const {
  const uint64_t attention = window ? (2 * window->heads * window->head_width + entry_width()) * hidden_width
                                    : (mla.query_rank + entry_width() + mla.heads * mla.value_width) * hidden_width +
                                          mla.heads * (mla.key_width + mla.shared_key_width) * mla.query_rank +
                                          mla.heads * (mla.key_width + mla.value_width) * mla.latent_width;
  return 2 * (layers * (attention + 3 * inner_width * hidden_width) +
              tapped_layers.size() * hidden_width * hidden_width + vocab_size * markov_rank);
}

DsparkConfig read_dspark_config(const std::filesystem::path& folder, const ModelConfig& target) {
  const std::string source = quote_path(folder / "config.json");
  const nlohmann::json object = parse_config_object(read_text_file(folder / "config.json", kMiB), source);
  ConfigSection root(object, source);
  if (root.has("transformer_layer_config") != (target.family() == ModelFamily::kK31Pro))
    fail("{} is of a drafter for another model; delete its folder, and run millrace setup-dspark", source);
  return target.family() == ModelFamily::kK31Pro ? read_windowed(root, target) : read_latent(root, target);
}

DsparkConfig dspark_config_for(const ModelConfig& target) {
  const ModelConfig release = released_config();
  DsparkConfig config{.hidden_width = target.hidden_width,
                      .vocab_size = target.vocab_size,
                      .inner_width = 2 * target.hidden_width,
                      .layers = 5,
                      .mla = target.mla,
                      .norm_epsilon = target.norm_epsilon,
                      .yarn = {50000, 32, 32768, 32, 1, 1},
                      .markov_rank = divide_up(256 * target.hidden_width, release.hidden_width)};
  config.mla.heads = divide_up(64 * target.mla.heads, release.mla.heads);
  config.mla.shared_key_width = round_up(target.mla.shared_key_width, 2);
  std::array<size_t, 5> released_taps = {2, 23, 47, 71, 89};
  if (target.family() == ModelFamily::kK31Pro) {
    const size_t key_heads = divide_up(16 * target.mla.heads, release.mla.heads);
    config.window = {6 * key_heads, key_heads, config.mla.shared_key_width, 2048, 10000};
    config.markov_rank *= 2;
    released_taps = {75, 79, 83, 87, 91};
  }
  for (const size_t released_layer : released_taps) {
    const size_t layer = released_layer * target.layers() / release.layers();
    if (config.tapped_layers.empty() || layer > config.tapped_layers.back()) config.tapped_layers.push_back(layer);
  }
  return config;
}

}  // namespace millrace
