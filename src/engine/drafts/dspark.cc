#include "engine/drafts/dspark.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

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

}  // namespace

std::vector<double> YarnConfig::frequencies(size_t width) const {
  const auto pair_that_makes = [&](double members) {
    return static_cast<double>(width) *
           std::log(static_cast<double>(original_positions) / (2 * std::numbers::pi * members)) / (2 * std::log(theta));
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
  const uint64_t attention = (mla.query_rank + entry_width() + mla.heads * mla.value_width) * hidden_width +
                             mla.heads * (mla.key_width + mla.shared_key_width) * mla.query_rank +
                             mla.heads * (mla.key_width + mla.value_width) * mla.latent_width;
  return 2 * (layers * (attention + 3 * inner_width * hidden_width) +
              tapped_layers.size() * hidden_width * hidden_width + vocab_size * markov_rank);
}

DsparkConfig read_dspark_config(const std::filesystem::path& folder, const ModelConfig& target) {
  const std::string source = quote_path(folder / "config.json");
  const nlohmann::json object = parse_config_object(read_text_file(folder / "config.json", kMiB), source);
  ConfigSection root(object, source);
  root.expect("model_type", "k3_dspark");
  root.expect("hidden_size", target.hidden_width);
  root.expect("vocab_size", target.vocab_size);
  root.expect_if_present("draft_vocab_size", target.vocab_size);
  root.expect_if_present("target_num_hidden_layers", target.layers());
  root.expect_if_present("markov_head_type", "vanilla");
  root.expect_if_present("enable_confidence_head", true);
  root.expect_if_present("confidence_head_with_markov", true);
  DsparkConfig config{target.hidden_width,
                      target.vocab_size,
                      root.whole_number("intermediate_size", 1, kMaxWidth),
                      root.whole_number("num_hidden_layers", 1, kMaxDraftLayers),
                      read_attention(root),
                      root.real_number("rms_norm_eps", 1e-12, 1),
                      read_yarn(root.section("rope_parameters")),
                      root.whole_numbers("target_layer_ids", 0, target.layers() - 1),
                      static_cast<TokenId>(root.whole_number("mask_token_id", 0, target.vocab_size - 1)),
                      root.whole_number("markov_rank", 1, kMaxWidth)};
  const std::vector<size_t>& taps = config.tapped_layers;
  if (taps.empty() || std::adjacent_find(taps.begin(), taps.end(), std::greater_equal()) != taps.end())
    root.reject("target_layer_ids", "it must list ascending layers");
  return config;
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
  for (const size_t released_layer : {2, 23, 47, 71, 89}) {
    const size_t layer = released_layer * target.layers() / release.layers();
    if (config.tapped_layers.empty() || layer > config.tapped_layers.back()) config.tapped_layers.push_back(layer);
  }
  return config;
}

namespace {

// A long prompt's context is made this many rows at a time.
constexpr size_t kContextRows = 256;
constexpr const char* kMarkovTable = "markov_head.markov_w1.weight";

uint64_t workspace_bytes(const DsparkConfig& config) {
  const MlaConfig& mla = config.mla;
  const size_t context_floats = config.hidden_width + config.entry_width() + mla.shared_key_width;
  const size_t block_floats = 3 * context_floats + 2 * config.inner_width + mla.query_rank +
                              mla.heads * (mla.key_width + mla.shared_key_width + mla.value_width) +
                              config.markov_rank + 2 * config.vocab_size;
  return std::max(draft_workspace_bytes(kContextRows, context_floats),
                  draft_workspace_bytes(kDsparkRows, block_floats));
}

}  // namespace

uint64_t Dspark::fixed_bytes(const DsparkConfig& config) {
  // A block can reach into a page that K3 does not need yet.
  return config.weight_bytes() + workspace_bytes(config) +
         kPagePositions * config.layers * config.entry_width() * sizeof(float);
}

Dspark::Dspark(DsparkConfig config, Model& model, Backend& backend, const TensorReader& read,
               const LoadedBytes& on_loaded)
    : config_(std::move(config)),
      model_(model),
      backend_(backend),
      weights_(backend, read, on_loaded),
      frequencies_(config_.yarn.frequencies(config_.mla.shared_key_width)),
      context_parts_(weights_.column_parts("context_proj.weight", config_.hidden_width, config_.hidden_width,
                                           config_.tapped_layers.size())),
      context_norm_(weights_.vector("context_norm.weight", config_.hidden_width)),
      final_norm_(weights_.vector("final_norm.weight", config_.hidden_width)),
      markov_up_(weights_.matrix("markov_head.markov_w2.weight", config_.vocab_size, config_.markov_rank)),
      confidence_bias_(read_floats(read, "confidence_head.proj.bias", {1}, 0, 1)[0]),
      workspace_(backend.allocate(workspace_bytes(config_))) {
  const size_t confidence_width = config_.hidden_width + config_.markov_rank;
  confidence_weights_ = read_floats(read, "confidence_head.proj.weight", {1, confidence_width}, 0, confidence_width);
  for (size_t layer = 0; layer < config_.layers; ++layer)
    layers_.push_back(load_layer(fmt::format("layers.{}.", layer)));
  // Last, so that a drafter that fails to load leaves the model as it was.
  first_cache_layer_ = model.add_cached_layers(config_.layers, config_.entry_width());
}

Dspark::DraftLayer Dspark::load_layer(const std::string& prefix) {
  const MlaConfig& mla = config_.mla;
  const size_t hidden = config_.hidden_width;
  const std::string attention = prefix + "self_attn.";
  // Backend::attend() knows only the usual scale of scores. Queries are linear in this norm's weights.
  std::vector<float> query_norm =
      read_floats(weights_.reader(), attention + "q_a_layernorm.weight", {mla.query_rank}, 0, mla.query_rank);
  for (float& weight : query_norm) weight *= static_cast<float>(config_.yarn.score_factor());
  return {weights_.vector(prefix + "input_layernorm.weight", hidden),
          weights_.matrix(attention + "q_a_proj.weight", mla.query_rank, hidden),
          weights_.keep(query_norm),
          weights_.matrix(attention + "q_b_proj.weight", mla.heads * (mla.key_width + mla.shared_key_width),
                          mla.query_rank),
          weights_.matrix(attention + "kv_a_proj_with_mqa.weight", config_.entry_width(), hidden),
          weights_.vector(attention + "kv_a_layernorm.weight", mla.latent_width),
          {mla.heads, mla.key_width, mla.shared_key_width, mla.value_width,
           weights_.matrix(attention + "kv_b_proj.weight", mla.heads * (mla.key_width + mla.value_width),
                           mla.latent_width)},
          weights_.matrix(attention + "o_proj.weight", hidden, mla.heads * mla.value_width),
          SiluBranch::load(weights_, prefix, hidden, config_.inner_width)};
}

void Dspark::follow(std::span<const SequenceRows> parts, const LayerReport& report) {
  const std::vector<size_t>& taps = config_.tapped_layers;
  const auto tap = static_cast<size_t>(std::find(taps.begin(), taps.end(), report.layer) - taps.begin());
  if (tap == taps.size()) return;
  const size_t rows = report.running_sum.count;
  const size_t size_bytes = round_up(rows, kContextRows) * config_.hidden_width * sizeof(float);
  if (tap == 0 && (!context_ || context_->size_bytes() != size_bytes)) {
    backend_.finish();
    context_.reset();
    context_ = backend_.allocate(size_bytes);
  }
  const Rows context = Rows::dense(context_->address(), rows, config_.hidden_width);
  for (size_t first = 0; first < rows; first += kContextRows) {
    const size_t count = std::min(kContextRows, rows - first);
    const Rows term = tap == 0 ? context.rows(first, count) : workspace().take(count, context.width);
    backend_.multiply(context_parts_[tap], report.running_sum.rows(first, count), term);
    if (tap > 0) backend_.add(term, context.rows(first, count));
  }
  if (tap + 1 < taps.size()) return;

  backend_.rms_norm(context, context_norm_, config_.norm_epsilon, context);
  size_t first_row = 0;
  for (const SequenceRows& part : parts) {
    for (size_t done = 0; done < part.tokens.size(); done += kContextRows) {
      cache_context(*part.sequence, part.sequence->length() + done,
                    context.rows(first_row + done, std::min(kContextRows, part.tokens.size() - done)));
    }
    first_row += part.tokens.size();
  }
}

void Dspark::cache_context(Sequence& sequence, size_t first_position, Rows context) {
  Workspace scratch = workspace();
  const Rows members = upload_turns(backend_, frequencies_, first_position, context.count, scratch);
  for (size_t layer = 0; layer < layers_.size(); ++layer)
    cache_entries(layer, sequence, first_position, context, members, scratch);
}

void Dspark::cache_entries(size_t layer, Sequence& sequence, size_t first_position, Rows input, Rows members,
                           Workspace workspace) {
  const Rows entries = project(backend_, layers_[layer].entry, input, workspace);
  const Rows latents = entries.columns(0, config_.mla.latent_width);
  backend_.rms_norm(latents, layers_[layer].latent_norm, config_.norm_epsilon, latents);
  backend_.rotate(members, entries, entries.width);
  store_entries(backend_, entries, sequence.latent_pages(first_cache_layer_ + layer), first_position);
}

// The block's entries lie past the sequence's end, where the next pass overwrites them.
void Dspark::attend(size_t layer, Sequence& sequence, Rows block, Rows members, Workspace workspace) {
  const DraftLayer& weights = layers_[layer];
  const Rows input = workspace.take(block.count, block.width);
  backend_.rms_norm(block, weights.input_norm, config_.norm_epsilon, input);
  cache_entries(layer, sequence, sequence.length(), input, members, workspace);

  const Rows query_latent = project(backend_, weights.query_down, input, workspace);
  backend_.rms_norm(query_latent, weights.query_norm, config_.norm_epsilon, query_latent);
  const Rows queries = project(backend_, weights.query_up, query_latent, workspace);
  backend_.rotate(members, queries, config_.mla.key_width + config_.mla.shared_key_width);

  // Every row sees the whole block.
  const std::vector<AttentionContext> visible(
      block.count, {sequence.latent_pages(first_cache_layer_ + layer), sequence.length() + block.count});
  const Rows heads = workspace.take(block.count, weights.output.columns);
  backend_.attend(weights.attention, queries, visible, heads);
  backend_.add(project(backend_, weights.output, heads, workspace), block);
}

Proposal Dspark::propose(const DraftQuery& query) {
  Sequence& sequence = *query.sequence;
  sequence.reserve(sequence.length() + kDsparkRows);
  Workspace scratch = workspace();
  const Rows block = scratch.take(kDsparkRows, config_.hidden_width);
  std::vector<TokenId> tokens(kDsparkRows, config_.mask_token);
  tokens[0] = query.history.back();
  model_.embed(tokens, block);
  const Rows members = upload_turns(backend_, frequencies_, sequence.length(), kDsparkRows, scratch);
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    attend(layer, sequence, block, members, scratch);
    layers_[layer].feed_forward.add_to(backend_, block, config_.norm_epsilon, scratch);
  }
  backend_.rms_norm(block, final_norm_, config_.norm_epsilon, block);
  return read_heads(query, block.rows(0, reach(query)), scratch);
}

Proposal Dspark::read_heads(const DraftQuery& query, Rows block, Workspace workspace) {
  const size_t rank = config_.markov_rank;
  const Rows logits = project(backend_, model_.head(), block, workspace);
  const Rows markov_input = workspace.take(1, rank);
  const Rows markov_logits = workspace.take(1, logits.width);
  Proposal proposal;
  for (size_t row = 0; row < block.count; ++row) {
    const TokenId previous = row == 0 ? query.history.back() : proposal.back().token;
    const std::vector<float> markov =
        read_floats(weights_.reader(), kMarkovTable, {config_.vocab_size, rank}, previous * rank, rank);
    backend_.upload(std::as_bytes(std::span(markov)), markov_input.data);
    backend_.multiply(markov_up_, markov_input, markov_logits);
    backend_.add(markov_logits, logits.rows(row, 1));
    const std::vector<float> row_logits = download_row(backend_, logits, row);
    check_draft_logits(row_logits);

    std::vector<float> features = download_row(backend_, block, row);
    features.insert(features.end(), markov.begin(), markov.end());
    const double odds =
        std::inner_product(features.begin(), features.end(), confidence_weights_.begin(), double{confidence_bias_});
    proposal.push_back({query.draw(row_logits, query.history.size() + row), 1 / (1 + std::exp(-odds))});
  }
  return proposal;
}

}  // namespace millrace
