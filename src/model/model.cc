#include "model/model.h"

#include <algorithm>

#include "base/floats.h"
#include "base/stopwatch.h"
#include "model/branches.h"
#include "model/sparse_attention.h"

namespace millrace {
namespace {

// Logits are made this many rows at a time, which bounds their memory.
constexpr size_t kLogitRows = 128;
// No branch has more rows than this taken from the workspace at once.
constexpr size_t kMaxBranchTakes = 20;
// A workspace is kept for a pass with up to this many rows fewer.
constexpr size_t kSpareRows = 64;

size_t block_count(const ModelConfig& config) { return divide_up(config.layers(), config.layers_per_block); }

uint64_t workspace_bytes(const ModelConfig& config, size_t rows) {
  const size_t passing_floats =
      std::max(std::min(rows, kLogitRows) * config.vocab_size, selection_floats(config, rows));
  const size_t padding_floats = (block_count(config) + kMaxBranchTakes) * Workspace::kAlignmentFloats;
  return rows * Model::workspace_bytes_per_row(config) + (passing_floats + padding_floats) * sizeof(float);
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

Model::Model(const ModelConfig& config, Executor& executor, const ByteProgress& progress)
    : config_(config),
      backend_(executor.backend()),
      executor_(executor),
      trunk_(load_trunk(config, executor, progress)) {
  if (config.indexer) add_cached_layers(config.count_layers(AttentionKind::kMla), config.indexer->head_width);
}

size_t Model::add_cached_layers(size_t count, size_t entry_width) {
  added_.entry_widths.insert(added_.entry_widths.end(), count, entry_width);
  return config_.layers() + added_.entry_widths.size() - count;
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
            "a sequence has the rows that it names");
    check_tokens(config_, part.tokens, part.sequence->length());
    rows += part.tokens.size();
  }
  require(rows > 0, "a pass has rows");
  const Workspace workspace = prepare_workspace(rows);
  for (const SequenceRows& part : parts) part.sequence->begin_pass(part.tokens.size(), part.provisional_rows);
  state_relay_->run([&] { executor_.run_pass(rows, [&] { run_pass(parts, rows, workspace, observer); }); });
  for (const SequenceRows& part : parts) part.sequence->end_pass(part.committed_rows());
}

void Model::run_pass(std::span<const SequenceRows> parts, size_t rows, Workspace workspace, PassObserver& observer) {
  std::vector<Rows> residuals = {workspace.take(rows, config_.hidden_width)};
  std::vector<TokenId> tokens;
  for (const SequenceRows& part : parts) tokens.insert(tokens.end(), part.tokens.begin(), part.tokens.end());
  embed(tokens, residuals.back());
  size_t first_row = 0;
  for (const SequenceRows& part : parts) {
    for (const auto& [first_token, given] : part.given)
      backend_.copy(given, residuals.back().rows(first_row + first_token, given.count));
    first_row += part.tokens.size();
  }
  for (size_t layer = 0; layer < config_.layers(); ++layer)
    run_layer({config_, backend_, injection_, parts, layer}, residuals, workspace, observer);
  report_logits(parts, residuals, workspace, observer);
  backend_.finish();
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

  const double earlier_wait_seconds = executor_.read_wait_seconds();
  const std::vector<Route> routes = run_feed_forward(context, residuals, input, output, branch_workspace);
  backend_.add(output, running_sum);
  report.routes = routes;
  report.feed_forward_seconds = now_seconds() - report.start_seconds - report.attention_seconds;
  report.read_wait_seconds = executor_.read_wait_seconds() - earlier_wait_seconds;
  observer.on_layer(report);
}

std::vector<Route> Model::run_feed_forward(const LayerContext& context, std::span<const Rows> residuals, Rows input,
                                           Rows output, Workspace workspace) {
  const Layer& weights = trunk_.layers[context.layer];
  const auto* moe = std::get_if<MoeBranch>(&weights.feed_forward);
  make_input(weights.feed_forward_input, residuals, input);
  const auto predict = [&](const std::function<void()>& meanwhile) {
    return predict_next_layer(context, residuals, output, workspace, meanwhile);
  };
  if (moe == nullptr) {
    executor_.read_ahead(context.layer + 1, predict);
    run_glu(context, std::get<GluBranch>(weights.feed_forward), input, output, workspace);
    return {};
  }

  Workspace beside_latent = workspace;
  const Rows latent = beside_latent.take(input.count, config_.moe.latent_width);
  std::vector<Route> routes = executor_.start_experts(
      context.layer, {.choose =
                          [&](const std::function<void()>& meanwhile) {
                            return choose_experts(context, *moe, input, workspace, meanwhile);
                          },
                      .predict_next_layer = predict,
                      .run_shared_part = [&] { start_moe(context, *moe, input, latent, output, beside_latent); }});
  finish_moe(context, *moe, routes, executor_, latent, output, beside_latent);
  return routes;
}

// Guesses the next layer's experts by running its mix and router early, on residuals that still lack two branches.
std::optional<std::vector<uint32_t>> Model::predict_next_layer(LayerContext context, std::span<const Rows> residuals,
                                                               Rows scratch, Workspace workspace,
                                                               const std::function<void()>& meanwhile) {
  const Layer& weights = trunk_.layers[++context.layer];
  const auto* moe = std::get_if<MoeBranch>(&weights.feed_forward);
  if (moe == nullptr) return std::nullopt;
  make_input(weights.feed_forward_input, residuals, scratch);
  return predict_experts(context, *moe, scratch, workspace, meanwhile);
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
