#include "model/model.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/floats.h"
#include "base/stopwatch.h"
#include "model/branches.h"
#include "model/routing.h"

namespace millrace {
namespace {

// Logits are made this many rows at a time, which bounds their memory.
constexpr size_t kLogitRows = 128;
// No branch has more rows than this taken from the workspace at once.
constexpr size_t kMaxBranchTakes = 16;
// A workspace is kept for a pass with up to this many rows fewer.
constexpr size_t kSpareRows = 64;

size_t block_count(const ModelConfig& config) { return divide_up(config.layers(), config.layers_per_block); }

uint64_t workspace_bytes(const ModelConfig& config, size_t rows) {
  const size_t logit_floats = std::min(rows, kLogitRows) * config.vocab_size;
  const size_t padding_floats = (block_count(config) + kMaxBranchTakes) * Workspace::kAlignmentFloats;
  return rows * Model::workspace_bytes_per_row(config) + (logit_floats + padding_floats) * sizeof(float);
}

struct LogitRow {
  size_t part;
  size_t position;
  size_t row;
};

std::vector<LogitRow> list_logit_rows(std::span<const SequenceRows> parts) {
  std::vector<LogitRow> rows;
  size_t first_row = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    const size_t count = parts[index].tokens.size();
    for (size_t row = count - parts[index].logit_rows; row < count; ++row) {
      rows.push_back({index, parts[index].sequence->length() + row, first_row + row});
    }
    first_row += count;
  }
  return rows;
}

}  // namespace

void check_tokens(const ModelConfig& config, std::span<const TokenId> tokens, size_t length) {
  if (length + tokens.size() > config.max_positions) {
    fail("{} tokens do not fit the model's context of {}; shorten the prompt", length + tokens.size(),
         config.max_positions);
  }
  for (const TokenId token : tokens) {
    if (token >= config.vocab_size)
      fail("token id {} is out of range; use ids from 0 to {}", token, config.vocab_size - 1);
  }
}

Model::Model(const ModelConfig& config, const Catalogue& catalogue, WeightStore& store, Backend& backend,
             const ByteProgress& progress, const TrunkLayout& layout)
    : config_(config),
      backend_(backend),
      store_(&store),
      trunk_(load_trunk(config, catalogue, store, backend, progress, layout)),
      embedding_(catalogue.trunk.at(std::string(kEmbeddingTensor)).range),
      experts_(make_expert_supply(config, store, backend)) {}

void Model::use_store(WeightStore& store) {
  trunk_.wide->use_store(store);
  // The new store's cache on a GPU may need the memory of both.
  workspace_.reset();
  experts_.reset();
  store_ = &store;
  experts_ = make_expert_supply(config_, store, backend_);
}

void Model::arrange_trunk(const TrunkLayout& layout) {
  if (!has_layout(layout)) trunk_.wide->arrange(layout, *store_, [](uint64_t) {});
}

size_t Model::add_cached_layers(size_t count, size_t entry_width) {
  added_entry_widths_.insert(added_entry_widths_.end(), count, entry_width);
  return config_.layers() + added_entry_widths_.size() - count;
}

uint64_t Model::workspace_bytes_per_row(const ModelConfig& config) {
  // The blocks, the running sum, and a branch's input and output.
  const size_t hidden_rows = block_count(config) + 3;
  return (hidden_rows * config.hidden_width +
          std::max(attention_floats_per_row(config), feed_forward_floats_per_row(config))) *
         sizeof(float);
}

uint64_t Model::workspace_bytes_beside_rows(const ModelConfig& config) {
  return workspace_bytes(config, kLogitRows + kSpareRows) - kLogitRows * workspace_bytes_per_row(config);
}

// A long prompt's workspace is given back, since the latent cache and the expert cache grow into that memory.
void Model::trim_workspace(size_t rows) {
  if (!workspace_ || (workspace_->size_bytes() >= workspace_bytes(config_, rows) &&
                      workspace_->size_bytes() <= workspace_bytes(config_, rows + kSpareRows))) {
    return;
  }
  backend_.finish();
  workspace_.reset();
}

Workspace Model::prepare_workspace(size_t rows) {
  const size_t size_bytes = workspace_bytes(config_, rows);
  trim_workspace(rows);
  if (!workspace_) workspace_ = backend_.allocate(size_bytes);
  return {workspace_->address(), size_bytes / sizeof(float)};
}

void Model::forward(std::span<const SequenceRows> parts, PassObserver& observer) {
  size_t rows = 0;
  for (const SequenceRows& part : parts) {
    require(std::max(part.logit_rows, part.provisional_rows) <= part.tokens.size(),
            "a share has the rows that it names");
    check_tokens(config_, part.tokens, part.sequence->length());
    rows += part.tokens.size();
  }
  require(rows > 0, "a pass has rows");
  const Workspace workspace = prepare_workspace(rows);
  for (const SequenceRows& part : parts) part.sequence->begin_pass(part.tokens.size(), part.provisional_rows);
  try {
    experts_->begin_pass();
    run_pass(parts, rows, workspace, observer);
    experts_->end_pass();
  } catch (...) {
    experts_->abandon_pass();
    throw;
  }
  for (const SequenceRows& part : parts) part.sequence->end_pass(part.committed_rows());
}

void Model::run_pass(std::span<const SequenceRows> parts, size_t rows, Workspace workspace, PassObserver& observer) {
  std::vector<Rows> residuals = {workspace.take(rows, config_.hidden_width)};
  std::vector<TokenId> tokens;
  for (const SequenceRows& part : parts) tokens.insert(tokens.end(), part.tokens.begin(), part.tokens.end());
  embed(tokens, residuals.back());
  for (size_t layer = 0; layer < config_.layers(); ++layer)
    run_layer({config_, backend_, injection_, parts, layer}, residuals, workspace, observer);
  report_logits(parts, residuals, workspace, observer);
  backend_.finish();
}

// A row costs a whole extent to read and check, so each distinct token is read once.
void Model::embed(std::span<const TokenId> tokens, Rows output) {
  std::map<TokenId, std::vector<size_t>> rows_by_token;
  for (size_t row = 0; row < tokens.size(); ++row) rows_by_token[tokens[row]].push_back(row);
  const size_t row_bytes = output.width * sizeof(uint16_t);
  std::vector<NamedRange> ranges;
  ranges.reserve(rows_by_token.size());
  for (const auto& [token, rows] : rows_by_token) {
    ranges.push_back({{embedding_.shard, embedding_.offset + token * row_bytes, row_bytes},
                      fmt::format("the embedding of token {}", token)});
  }

  auto next = rows_by_token.begin();
  std::vector<std::byte> stored(row_bytes);
  std::vector<float> values(output.width);
  store_->ranges.read(ranges, [&](size_t index, uint64_t offset, std::span<const std::byte> bytes) {
    std::memcpy(stored.data() + offset, bytes.data(), bytes.size());
    if (offset + bytes.size() < row_bytes) return;
    widen_bf16(stored, values.data());
    // Left to a router, this would be blamed on the first layers, whose shards are others.
    if (!all_finite(values))
      fail("{} is NaN or infinite, so it is damaged; download or copy the last shards again", ranges[index].name);
    for (const size_t row : (next++)->second) backend_.upload(std::as_bytes(std::span(values)), output.row(row));
  });
}

void Model::make_input(const BranchInput& weights, std::span<const Rows> residuals, Rows input) {
  backend_.mix_residuals(residuals, weights.mix_query, config_.norm_epsilon, input);
  backend_.rms_norm(input, weights.norm, config_.norm_epsilon, input);
}

void Model::run_layer(const LayerContext& context, std::vector<Rows>& residuals, Workspace& workspace,
                      PassObserver& observer) {
  const Layer& weights = trunk_.layers[context.layer];
  const size_t rows = residuals.back().count;
  const bool starts_block = context.layer % config_.layers_per_block == 0;
  // A block's first attention output is its running sum, and the old sum stays behind as a finished block.
  const Rows running_sum = starts_block ? workspace.take(rows, config_.hidden_width) : residuals.back();
  Workspace branch_workspace = workspace;
  const Rows input = branch_workspace.take(rows, config_.hidden_width);
  const Rows output = branch_workspace.take(rows, config_.hidden_width);
  LayerReport report{context.layer, running_sum};

  report.start_seconds = now_seconds();
  make_input(weights.attention_input, residuals, input);
  std::visit(
      [&](const auto& branch) {
        run_attention(context, branch, input, starts_block ? running_sum : output, branch_workspace);
      },
      weights.attention);
  if (starts_block) {
    residuals.push_back(running_sum);
  } else {
    backend_.add(output, running_sum);
  }
  report.attention_seconds = now_seconds() - report.start_seconds;

  const double earlier_wait_seconds = store_->scheduler.wait_seconds();
  const std::vector<Route> routes = run_feed_forward(context, residuals, input, output, branch_workspace);
  backend_.add(output, running_sum);
  report.routes = routes;
  report.feed_forward_seconds = now_seconds() - report.start_seconds - report.attention_seconds;
  report.read_wait_seconds = store_->scheduler.wait_seconds() - earlier_wait_seconds;
  observer.on_layer(report);
}

std::vector<Route> Model::run_feed_forward(const LayerContext& context, std::span<const Rows> residuals, Rows input,
                                           Rows output, Workspace workspace) {
  const Layer& weights = trunk_.layers[context.layer];
  const auto* moe = std::get_if<MoeBranch>(&weights.feed_forward);
  make_input(weights.feed_forward_input, residuals, input);
  if (moe == nullptr) {
    read_next_layer_ahead(context, residuals, output, workspace);
    run_glu(context, std::get<GluBranch>(weights.feed_forward), input, output, workspace);
    return {};
  }

  Workspace beside_latent = workspace;
  const Rows latent = beside_latent.take(input.count, config_.moe.latent_width);
  const auto start = [&] { start_moe(context, *moe, input, latent, output, beside_latent); };
  // A GPU with nothing to predict has the shared expert to do during the read-back. Otherwise that waits until the
  // drives have their demands and their predictions.
  const bool starts_early = backend_.link() != nullptr && !experts_->wants_predictions();
  experts_->work_ahead();
  std::vector<Route> routes = choose_experts(context, *moe, input, workspace, [&] {
    if (starts_early) start();
  });
  experts_->request(context.layer, experts_of(routes));
  if (!starts_early) {
    read_next_layer_ahead(context, residuals, output, workspace);
    start();
  }
  finish_moe(context, *moe, routes, *experts_, latent, output, beside_latent);
  return routes;
}

// The next layer's own mix and router, on residuals that still lack two branches.
void Model::read_next_layer_ahead(LayerContext context, std::span<const Rows> residuals, Rows scratch,
                                  Workspace workspace) {
  if (++context.layer == config_.layers() || !experts_->wants_predictions()) return;
  const Layer& weights = trunk_.layers[context.layer];
  if (const auto* moe = std::get_if<MoeBranch>(&weights.feed_forward)) {
    make_input(weights.feed_forward_input, residuals, scratch);
    experts_->read_ahead(context.layer, predict_experts(context, *moe, scratch, workspace));
  }
}

void Model::report_logits(std::span<const SequenceRows> parts, std::span<const Rows> residuals, Workspace workspace,
                          PassObserver& observer) {
  const std::vector<LogitRow> wanted = list_logit_rows(parts);
  const Rows inputs = workspace.take(wanted.size(), config_.hidden_width);
  for (size_t first = 0; first < wanted.size(); first += parts[wanted[first].part].logit_rows) {
    const size_t count = parts[wanted[first].part].logit_rows;
    std::vector<Rows> sources;
    for (const Rows& residual : residuals) sources.push_back(residual.rows(wanted[first].row, count));
    make_input(trunk_.head_input, sources, inputs.rows(first, count));
  }

  const Rows logits = workspace.take(std::min(wanted.size(), kLogitRows), config_.vocab_size);
  logit_row_.resize(config_.vocab_size);
  for (size_t index = 0; index < wanted.size(); ++index) {
    if (index % kLogitRows == 0) {
      const size_t count = std::min(kLogitRows, wanted.size() - index);
      trunk_.head.multiply(inputs.rows(index, count), logits.rows(0, count));
    }
    backend_.download(logits.row(index % kLogitRows), std::as_writable_bytes(std::span(logit_row_)));
    if (!all_finite(logit_row_)) {
      fail(
          "a logit at position {} is NaN or infinite, so a weight of the last layer or the head is damaged; download "
          "or copy the last shards again",
          wanted[index].position);
    }
    observer.on_logits(wanted[index].part, wanted[index].position, logit_row_);
  }
}

}  // namespace millrace
