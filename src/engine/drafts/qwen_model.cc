#include "engine/drafts/qwen_model.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/floats.h"
#include "base/units.h"
#include "model/sequence.h"
#include "storage/checkpoint/config.h"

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

namespace {

constexpr size_t kPassRows = 128;
constexpr size_t kPagesPerHead = QwenModel::kMaxTokens / kPagePositions;
constexpr const char* kEmbedding = "model.embed_tokens.weight";

uint64_t workspace_bytes(const QwenConfig& config) {
  const size_t head_floats = (2 * config.heads + 2 * config.key_heads + 3) * config.head_width;
  return draft_workspace_bytes(kPassRows, 3 * config.hidden_width + 2 * config.inner_width + head_floats) +
         config.vocab_size * sizeof(float);
}

size_t page_floats(const QwenConfig& config) { return kPagePositions * 2 * config.head_width; }
size_t page_count(const QwenConfig& config) { return config.layers * config.key_heads * kPagesPerHead; }

}  // namespace

uint64_t QwenModel::memory_bytes(const QwenConfig& config) {
  return config.weight_bytes() + workspace_bytes(config) + page_count(config) * page_floats(config) * sizeof(float);
}

QwenModel::QwenModel(const QwenConfig& config, Backend& backend, const TensorReader& read, const LoadedBytes& on_loaded)
    : config_(config),
      backend_(backend),
      weights_(backend, read, on_loaded),
      embedding_(weights_.matrix(kEmbedding, config.vocab_size, config.hidden_width)),
      final_norm_(weights_.vector("model.norm.weight", config.hidden_width)),
      group_attention_(make_group_attention()),
      workspace_(backend.allocate(workspace_bytes(config))),
      cache_(backend.allocate(page_count(config) * page_floats(config) * sizeof(float))) {
  frequencies_ = plain_frequencies(config.rope_theta, config.head_width);
  for (size_t layer = 0; layer < config.layers; ++layer)
    layers_.push_back(load_layer(fmt::format("model.layers.{}.", layer)));
  for (size_t page = 0; page < page_count(config); ++page)
    pages_.push_back(reinterpret_cast<float*>(cache_->address()) + page * page_floats(config));
}

QwenModel::QwenLayer QwenModel::load_layer(const std::string& prefix) {
  const size_t hidden = config_.hidden_width;
  const size_t width = config_.head_width;
  const std::string attention = prefix + "self_attn.";
  const std::vector<size_t> order = paired_order(width);
  return {weights_.vector(prefix + "input_layernorm.weight", hidden),
          RotatedHeads::load(weights_, attention + "q", config_.heads, width, hidden, order),
          RotatedHeads::load(weights_, attention + "k", config_.key_heads, width, hidden, order),
          weights_.matrix(attention + "v_proj.weight", config_.key_heads * width, hidden),
          weights_.matrix(attention + "o_proj.weight", hidden, config_.heads * width),
          SiluBranch::load(weights_, prefix, hidden, config_.inner_width)};
}

// Ordinary attention is latent attention whose latent is [key | value], and whose expansion is the identity.
AttentionWeights QwenModel::make_group_attention() {
  const size_t group_heads = config_.heads / config_.key_heads;
  const size_t entry_width = 2 * config_.head_width;
  std::vector<uint16_t> identities(group_heads * entry_width * entry_width);
  for (size_t row = 0; row < group_heads * entry_width; ++row)
    identities[row * entry_width + row % entry_width] = truncate_to_bf16(1);
  return {group_heads, config_.head_width, 0, config_.head_width,
          Matrix{WeightFormat::kBf16, group_heads * entry_width, entry_width,
                 weights_.keep(std::as_bytes(std::span(identities)))}};
}

std::span<float* const> QwenModel::pages_of(size_t layer, size_t key_head) const {
  return std::span(pages_).subspan((layer * config_.key_heads + key_head) * kPagesPerHead, kPagesPerHead);
}

void QwenModel::attend(size_t layer, Rows hidden, Rows turns, Workspace workspace) {
  const QwenLayer& weights = layers_[layer];
  const size_t width = config_.head_width;
  const size_t group_width = group_attention_.heads * width;
  const Rows input = workspace.take(hidden.count, hidden.width);
  backend_.rms_norm(hidden, weights.input_norm, config_.norm_epsilon, input);
  const Rows queries = weights.query.apply(backend_, input, turns, config_.norm_epsilon, workspace);
  const Rows keys = weights.key.apply(backend_, input, turns, config_.norm_epsilon, workspace);
  const Rows values = project(backend_, weights.value, input, workspace);
  const Rows entries = workspace.take(hidden.count, 2 * width);
  const Rows heads = workspace.take(hidden.count, queries.width);
  for (size_t group = 0; group < config_.key_heads; ++group) {
    backend_.copy(keys.columns(group * width, width), entries.columns(0, width));
    backend_.copy(values.columns(group * width, width), entries.columns(width, width));
    store_entries(backend_, entries, pages_of(layer, group), cached_tokens_.size());
    std::vector<AttentionContext> visible(hidden.count);
    for (size_t row = 0; row < hidden.count; ++row)
      visible[row] = {pages_of(layer, group), cached_tokens_.size() + row + 1};
    backend_.attend(group_attention_, queries.columns(group * group_width, group_width), visible,
                    heads.columns(group * group_width, group_width));
  }
  backend_.add(project(backend_, weights.output, heads, workspace), hidden);
}

void QwenModel::take_in(std::span<const TokenId> tokens, Rows hidden, Workspace workspace) {
  for (size_t row = 0; row < tokens.size(); ++row) {
    require(tokens[row] < config_.vocab_size, "Qwen's tokens have embeddings");
    const std::vector<float> embedded = read_floats(weights_.reader(), kEmbedding, {config_.vocab_size, hidden.width},
                                                    tokens[row] * hidden.width, hidden.width);
    backend_.upload(std::as_bytes(std::span(embedded)), hidden.row(row));
  }
  const Rows turns = upload_turns(backend_, frequencies_, cached_tokens_.size(), tokens.size(), workspace);
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    attend(layer, hidden, turns, workspace);
    layers_[layer].feed_forward.add_to(backend_, hidden, config_.norm_epsilon, workspace);
  }
  cached_tokens_.insert(cached_tokens_.end(), tokens.begin(), tokens.end());
}

std::vector<float> QwenModel::next_logits(std::span<const TokenId> tokens) {
  require(!tokens.empty() && tokens.size() <= kMaxTokens, "a text fits Qwen's cache");
  cached_tokens_.erase(
      std::mismatch(cached_tokens_.begin(), cached_tokens_.end(), tokens.begin(), tokens.end() - 1).first,
      cached_tokens_.end());
  Workspace workspace(workspace_->address(), workspace_->size_bytes() / sizeof(float));
  const Rows hidden = workspace.take(kPassRows, config_.hidden_width);
  size_t rows = 0;
  while (cached_tokens_.size() < tokens.size()) {
    rows = std::min(kPassRows, tokens.size() - cached_tokens_.size());
    take_in(tokens.subspan(cached_tokens_.size(), rows), hidden.rows(0, rows), workspace);
  }
  const Rows last = hidden.rows(rows - 1, 1);
  backend_.rms_norm(last, final_norm_, config_.norm_epsilon, last);
  return download_row(backend_, project(backend_, embedding_, last, workspace), 0);
}

}  // namespace millrace
