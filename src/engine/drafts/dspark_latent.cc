// The attention of K3's DSpark: MLA with rotation, in which every row sees the whole context and the whole block.
#include "engine/drafts/dspark_attention.h"

namespace millrace {
namespace {

class LatentAttention final : public DsparkAttention {
 public:
  LatentAttention(const DsparkConfig& config, Backend& backend, DraftWeights& weights)
      : config_(config), backend_(backend), frequencies_(config.yarn.frequencies(config.mla.shared_key_width)) {
    for (size_t layer = 0; layer < config.layers; ++layer)
      layers_.push_back(load_layer(weights, fmt::format("layers.{}.self_attn.", layer)));
  }

  void add_cache_to(Model& model) override {
    first_cache_ = model.add_cached_layers(config_.layers, config_.entry_width());
  }

  void cache_context(Sequence& sequence, size_t first_position, Rows context, Workspace workspace) override {
    const Rows turns = upload_turns(backend_, frequencies_, first_position, context.count, workspace);
    for (size_t layer = 0; layer < layers_.size(); ++layer)
      cache_entries(layer, sequence, first_position, context, turns, workspace);
  }

  // The block's entries lie past the sequence's end, where the next pass overwrites them.
  void attend(size_t layer, Sequence& sequence, Rows input, Rows block, Workspace workspace) override {
    const LatentLayer& weights = layers_[layer];
    sequence.reserve(sequence.length() + block.count);
    const Rows turns = upload_turns(backend_, frequencies_, sequence.length(), block.count, workspace);
    cache_entries(layer, sequence, sequence.length(), input, turns, workspace);

    const Rows query_latent = project(backend_, weights.query_down, input, workspace);
    backend_.rms_norm(query_latent, weights.query_norm, config_.norm_epsilon, query_latent);
    const Rows queries = project(backend_, weights.query_up, query_latent, workspace);
    backend_.rotate(turns, queries, config_.mla.key_width + config_.mla.shared_key_width);

    const std::vector<AttentionContext> visible(
        block.count, {sequence.latent_pages(first_cache_ + layer), sequence.length() + block.count});
    const Rows heads = workspace.take(block.count, weights.output.columns);
    backend_.attend(weights.attention, queries, visible, heads);
    backend_.add(project(backend_, weights.output, heads, workspace), block);
  }

 private:
  struct LatentLayer {
    Matrix query_down;
    const float* query_norm = nullptr;
    Matrix query_up;
    Matrix entry;
    const float* latent_norm = nullptr;
    AttentionWeights attention;
    Matrix output;
  };

  LatentLayer load_layer(DraftWeights& weights, const std::string& prefix) const {
    const MlaConfig& mla = config_.mla;
    const size_t hidden = config_.hidden_width;
    // Backend::attend() knows only the usual scale of scores. Queries are linear in this norm's weights.
    std::vector<float> query_norm =
        read_floats(weights.reader(), prefix + "q_a_layernorm.weight", {mla.query_rank}, 0, mla.query_rank);
    for (float& weight : query_norm) weight *= static_cast<float>(config_.yarn.score_factor());
    return {
        weights.matrix(prefix + "q_a_proj.weight", mla.query_rank, hidden),
        weights.keep(query_norm),
        weights.matrix(prefix + "q_b_proj.weight", mla.heads * (mla.key_width + mla.shared_key_width), mla.query_rank),
        weights.matrix(prefix + "kv_a_proj_with_mqa.weight", config_.entry_width(), hidden),
        weights.vector(prefix + "kv_a_layernorm.weight", mla.latent_width),
        {mla.heads, mla.key_width, mla.shared_key_width, mla.value_width,
         weights.matrix(prefix + "kv_b_proj.weight", mla.heads * (mla.key_width + mla.value_width), mla.latent_width)},
        weights.matrix(prefix + "o_proj.weight", hidden, mla.heads * mla.value_width)};
  }

  void cache_entries(size_t layer, Sequence& sequence, size_t first_position, Rows input, Rows turns,
                     Workspace workspace) {
    const Rows entries = project(backend_, layers_[layer].entry, input, workspace);
    const Rows latents = entries.columns(0, config_.mla.latent_width);
    backend_.rms_norm(latents, layers_[layer].latent_norm, config_.norm_epsilon, latents);
    backend_.rotate(turns, entries, entries.width);
    store_entries(backend_, entries, sequence.latent_pages(first_cache_ + layer), first_position);
  }

  const DsparkConfig& config_;
  Backend& backend_;
  std::vector<double> frequencies_;
  std::vector<LatentLayer> layers_;
  size_t first_cache_ = 0;
};

}  // namespace

std::unique_ptr<DsparkAttention> load_latent_attention(const DsparkConfig& config, Backend& backend,
                                                       DraftWeights& weights) {
  return std::make_unique<LatentAttention>(config, backend, weights);
}

DsparkAttention::Needs latent_attention_needs(const DsparkConfig& config) {
  const MlaConfig& mla = config.mla;
  const size_t context_floats = config.entry_width() + mla.shared_key_width;
  return {context_floats, context_floats + mla.query_rank +
                              mla.heads * (mla.key_width + mla.shared_key_width + mla.value_width) +
                              config.hidden_width};
}

}  // namespace millrace
