#include "model/sparse_attention.h"

#include <algorithm>

#include "model/branches.h"

namespace millrace {
namespace {

// Rows are scored and attended for in rounds, which are smaller in the longest contexts.
constexpr size_t kMostSelectionRows = 32;
constexpr size_t kSelectionRowsOfLongestContext = 4;

size_t chosen_floats(const ModelConfig& config) {
  return std::min(config.indexer->chosen_positions, config.max_positions) *
         (config.mla.latent_width + config.mla.shared_key_width);
}

size_t score_floats(const ModelConfig& config, size_t rows) {
  return std::min(rows, kSelectionRowsOfLongestContext) * config.max_positions;
}

Rows make_index_keys(const LayerContext& context, const Indexer& indexer, Rows input, Workspace& workspace) {
  Backend& backend = context.backend;
  const Rows keys = project(backend, indexer.centring, project(backend, indexer.key, input, workspace), workspace);
  backend.rms_norm(keys, indexer.key_norm, context.config.norm_epsilon, keys);
  backend.add({const_cast<float*>(indexer.key_bias), keys.count, keys.width, 0}, keys);
  return keys;
}

// Each row's chosen entries are a short context of its own.
void attend_to_chosen(Backend& backend, const AttentionWeights& weights, Rows queries,
                      std::span<const AttentionContext> entries, Rows chosen, Rows heads) {
  const size_t most = chosen.width / weights.entry_width();
  const size_t row_pages = divide_up(most, kPagePositions);
  std::vector<float*> pages(chosen.count * row_pages);
  std::vector<AttentionContext> contexts;
  for (size_t row = 0; row < chosen.count; ++row) {
    const std::span own = std::span(pages).subspan(row * row_pages, row_pages);
    for (size_t page = 0; page < row_pages; ++page)
      own[page] = chosen.row(row) + page * kPagePositions * weights.entry_width();
    contexts.push_back({own, std::min(most, entries[row].positions)});
  }
  backend.attend(weights, queries, contexts, heads);
}

}  // namespace

size_t indexer_floats_per_row(const ModelConfig& config) {
  if (!config.indexer) return 0;
  return config.indexer->heads * (config.indexer->head_width + 1) + 2 * config.indexer->head_width;
}

size_t selection_floats(const ModelConfig& config, size_t rows) {
  return config.indexer ? std::min(rows, kMostSelectionRows) * chosen_floats(config) + score_floats(config, rows) : 0;
}

// The scores lack the factor 1 / sqrt(heads x width), which changes no choice.
void attend_sparsely(const LayerContext& context, const MlaBranch& weights, Rows input, Rows query_latent, Rows queries,
                     std::span<const AttentionContext> entries, Rows heads, Workspace workspace) {
  Backend& backend = context.backend;
  const Indexer& indexer = *weights.indexer;
  const std::vector<AttentionContext> keys =
      cache_entries(context, indexer.key_cache, make_index_keys(context, indexer, input, workspace));
  const size_t longest = std::ranges::max(entries, {}, &AttentionContext::positions).positions;
  if (longest <= context.config.indexer->chosen_positions)
    return backend.attend(weights.attention, queries, entries, heads);

  const IndexQueries index{project(backend, indexer.query_up, query_latent, workspace),
                           project(backend, indexer.head_weights, input, workspace)};
  const size_t round_rows =
      std::min({input.count, kMostSelectionRows, score_floats(context.config, input.count) / longest});
  const Rows scores = workspace.take(round_rows, longest);
  const Rows chosen = workspace.take(round_rows, chosen_floats(context.config));
  for (size_t first = 0; first < input.count; first += round_rows) {
    const size_t count = std::min(round_rows, input.count - first);
    backend.score_positions(index.rows(first, count), std::span(keys).subspan(first, count), scores.rows(0, count));
    backend.gather_best(scores.rows(0, count), entries.subspan(first, count), weights.attention.entry_width(),
                        chosen.rows(0, count));
    attend_to_chosen(backend, weights.attention, queries.rows(first, count), entries.subspan(first, count),
                     chosen.rows(0, count), heads.rows(first, count));
  }
}

}  // namespace millrace
