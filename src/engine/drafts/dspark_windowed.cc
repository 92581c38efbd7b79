// The attention of K3.1's DSpark: Qwen3's, causal and within a sliding window.
#include "engine/drafts/dspark_attention.h"

namespace millrace {
namespace {

// Query heads are held by their place in their group. A row's queries are then several rows of plain attention.
class WindowedAttention final : public DsparkAttention {
 public:
  WindowedAttention(const DsparkConfig& config, Backend& backend, DraftWeights& weights)
      : config_(config),
        window_(*config.window),
        key_width_(window_.key_heads * window_.head_width),
        backend_(backend),
        frequencies_(plain_frequencies(window_.theta, window_.head_width)) {
    for (size_t layer = 0; layer < config.layers; ++layer)
      layers_.push_back(load_layer(weights, fmt::format("layers.{}.self_attn.", layer)));
  }

  void add_cache_to(Model& model) override { model.add_recent_entries(recent_shape_of(config_)); }

  void cache_context(Sequence& sequence, size_t first_position, Rows context, Workspace workspace) override {
    if (sequence.recent_entries() == nullptr) return;
    const Rows turns = upload_turns(backend_, frequencies_, first_position, context.count, workspace);
    const Rows entries = workspace.take(context.count, recent_shape_of(config_).width);
    for (size_t layer = 0; layer < layers_.size(); ++layer)
      make_entries(layers_[layer], context, turns, entries.columns(layer * 2 * key_width_, 2 * key_width_), workspace);
    sequence.recent_entries()->store(first_position, entries);
  }

  void attend(size_t layer, Sequence& sequence, Rows input, Rows block, Workspace workspace) override {
    const WindowedLayer& weights = layers_[layer];
    const RecentEntries& recent = *sequence.recent_entries();
    const size_t earlier = recent.count_before(sequence.length());
    const Rows turns = upload_turns(backend_, frequencies_, sequence.length(), block.count, workspace);
    const Rows entries = workspace.take(earlier + block.count, 2 * key_width_);
    recent.copy_before(sequence.length(), layer * entries.width, entries.rows(0, earlier));
    make_entries(weights, input, turns, entries.rows(earlier, block.count), workspace);

    const Rows queries = weights.query.apply(backend_, input, turns, config_.norm_epsilon, workspace);
    const Rows heads = workspace.take(block.count, queries.width);
    const auto by_group = [&](Rows rows, size_t row) {
      return Rows::dense(rows.row(row), rows.width / key_width_, key_width_);
    };
    for (size_t row = 0; row < block.count; ++row) {
      const size_t count = std::min(earlier + row + 1, window_.positions);
      const Rows seen = entries.rows(earlier + row + 1 - count, count);
      backend_.attend_plainly({by_group(queries, row), seen.columns(0, key_width_),
                               seen.columns(key_width_, key_width_), window_.head_width},
                              by_group(heads, row));
    }
    backend_.add(project(backend_, weights.output, heads, workspace), block);
  }

 private:
  struct WindowedLayer {
    RotatedHeads query;
    RotatedHeads key;
    Matrix value;
    Matrix output;
  };

  // `within_head` is the order of a head's own values.
  std::vector<size_t> grouped_order(std::span<const size_t> within_head) const {
    const size_t group_heads = window_.heads / window_.key_heads;
    std::vector<size_t> order;
    for (size_t place = 0; place < window_.heads; ++place) {
      const size_t head = place % window_.key_heads * group_heads + place / window_.key_heads;
      for (const size_t index : within_head) order.push_back(head * window_.head_width + index);
    }
    return order;
  }

  WindowedLayer load_layer(DraftWeights& weights, const std::string& prefix) const {
    const size_t hidden = config_.hidden_width;
    const std::vector<size_t> paired = paired_order(window_.head_width);
    std::vector<size_t> as_stored = paired;
    std::ranges::sort(as_stored);
    return {RotatedHeads::load(weights, prefix + "q", window_.heads, window_.head_width, hidden, grouped_order(paired)),
            RotatedHeads::load(weights, prefix + "k", window_.key_heads, window_.head_width, hidden, paired),
            weights.matrix(prefix + "v_proj.weight", key_width_, hidden),
            weights.matrix_by_columns(prefix + "o_proj.weight", hidden, grouped_order(as_stored))};
  }

  void make_entries(const WindowedLayer& weights, Rows input, Rows turns, Rows entries, Workspace workspace) {
    backend_.copy(weights.key.apply(backend_, input, turns, config_.norm_epsilon, workspace),
                  entries.columns(0, key_width_));
    backend_.multiply(weights.value, input, entries.columns(key_width_, key_width_));
  }

  const DsparkConfig& config_;
  WindowConfig window_;
  size_t key_width_;  // Of all key heads.
  Backend& backend_;
  std::vector<double> frequencies_;
  std::vector<WindowedLayer> layers_;
};

}  // namespace

std::unique_ptr<DsparkAttention> load_windowed_attention(const DsparkConfig& config, Backend& backend,
                                                         DraftWeights& weights) {
  return std::make_unique<WindowedAttention>(config, backend, weights);
}

DsparkAttention::Needs windowed_attention_needs(const DsparkConfig& config) {
  const WindowConfig& window = *config.window;
  return {window.head_width + (config.layers + 1) * config.entry_width(),
          (2 * window.heads + 1) * window.head_width + 2 * config.entry_width() + config.hidden_width,
          window.positions * config.entry_width()};
}

RecentShape recent_shape_of(const DsparkConfig& config) {
  if (!config.window) return {};
  return {config.window->positions - 1, config.layers * config.entry_width()};
}

}  // namespace millrace
