#include "engine/drafts/dspark.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace millrace {
namespace {

// A long prompt's context is made this many rows at a time.
constexpr size_t kContextRows = 256;
constexpr const char* kMarkovTable = "markov_head.markov_w1.weight";

uint64_t workspace_bytes(const DsparkConfig& config) {
  const DsparkAttention::Needs needs =
      config.window ? windowed_attention_needs(config) : latent_attention_needs(config);
  const size_t block_floats = 4 * config.hidden_width + needs.floats_per_block_row + 2 * config.inner_width +
                              config.markov_rank + 2 * config.vocab_size;
  return std::max<uint64_t>(
      draft_workspace_bytes(kContextRows, std::max(config.hidden_width, needs.floats_per_context_row)),
      draft_workspace_bytes(config.block_rows, block_floats) + needs.floats_beside_block * sizeof(float));
}

}  // namespace

uint64_t Dspark::fixed_bytes(const DsparkConfig& config) {
  // A block can reach into a page that K3 does not need yet.
  return config.weight_bytes() + workspace_bytes(config) +
         (config.window ? 0 : kPagePositions * config.layers * config.entry_width() * sizeof(float));
}

Dspark::Dspark(DsparkConfig config, Model& model, Backend& backend, const TensorReader& read,
               const LoadedBytes& on_loaded)
    : config_(std::move(config)),
      model_(model),
      backend_(backend),
      weights_(backend, read, on_loaded),

      context_parts_(weights_.column_parts(config_.window ? "fc.weight" : "context_proj.weight", config_.hidden_width,
                                           config_.hidden_width, config_.tapped_layers.size())),
      context_norm_(
          weights_.vector(config_.window ? "hidden_norm.weight" : "context_norm.weight", config_.hidden_width)),
      attention_((config_.window ? load_windowed_attention : load_latent_attention)(config_, backend, weights_)),
      final_norm_(weights_.vector(config_.window ? "norm.weight" : "final_norm.weight", config_.hidden_width)),
      markov_up_(weights_.matrix("markov_head.markov_w2.weight", config_.vocab_size, config_.markov_rank)),
      confidence_bias_(read_floats(read, "confidence_head.proj.bias", {1}, 0, 1)[0]),
      workspace_(backend.allocate(workspace_bytes(config_))) {
  const size_t confidence_width = config_.hidden_width + config_.markov_rank;
  confidence_weights_ = read_floats(read, "confidence_head.proj.weight", {1, confidence_width}, 0, confidence_width);
  for (size_t layer = 0; layer < config_.layers; ++layer) {
    const std::string prefix = fmt::format("layers.{}.", layer);
    layers_.push_back({weights_.vector(prefix + "input_layernorm.weight", config_.hidden_width),
                       SiluBranch::load(weights_, prefix, config_.hidden_width, config_.inner_width)});
  }
  // Last, so that a drafter that fails to load leaves the model as it was.
  attention_->add_cache_to(model);
}

size_t Dspark::reach(const DraftQuery& query) const {
  const bool has_cache = !config_.window || query.sequence->recent_entries() != nullptr;
  return has_cache ? std::min(query.most_tokens, config_.block_rows) : 0;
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
      attention_->cache_context(*part.sequence, part.sequence->length() + done,
                                context.rows(first_row + done, std::min(kContextRows, part.tokens.size() - done)),
                                workspace());
    }
    first_row += part.tokens.size();
  }
}

Proposal Dspark::propose(const DraftQuery& query) {
  Workspace scratch = workspace();
  // Only causal attention lets the last rows be left out.
  const Rows block = scratch.take(config_.window ? reach(query) : config_.block_rows, config_.hidden_width);
  const Rows input = scratch.take(block.count, block.width);
  std::vector<TokenId> tokens(block.count, config_.mask_token);
  tokens[0] = query.history.back();
  model_.embed(tokens, block);
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    backend_.rms_norm(block, layers_[layer].input_norm, config_.norm_epsilon, input);
    attention_->attend(layer, *query.sequence, input, block, scratch);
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
