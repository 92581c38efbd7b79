#pragma once

#include "model/pass.h"

namespace millrace {

// Kimi K3 and K3.1, written once for every processor. Everything that it is given must outlive it. One thread calls it.
class Model {
 public:
  // Loads the trunk.
  Model(const ModelConfig& config, Executor& executor, const ByteProgress& progress = {});

  void free_workspace() { workspace_.reset(); }
  // Frees the workspace, unless it suits a pass of this many rows.
  void trim_workspace(size_t rows);
  void inject_routes(RouteInjection injection) { injection_ = std::move(injection); }

  Sequence new_sequence(StatePlace place = StatePlace::kBackend) const {
    return {trunk_, backend_, *state_relay_, added_, place};
  }
  // Once no sequence's state is on the host.
  void free_state_relay() { state_relay_->free_slots(); }

  // For a drafter. Sequences made from now on have this many more latent caches; the result is the first one's layer.
  size_t add_cached_layers(size_t count, size_t entry_width);
  // The same, for entries of which only the last matter.
  void add_recent_entries(RecentShape shape) { added_.recent = shape; }
  void embed(std::span<const TokenId> tokens, Rows output) { executor_.embed(tokens, output); }
  const WideMatrix& head() const { return trunk_.head; }

  // One pass over rows of any number of sequences: layer by layer, reading each needed expert once. A prompt, a decode
  // step, a check of drafts and a batch are all this call, and a position's logits are the same bits in each.
  // Bad tokens are refused before anything changes; after any other failure the sequences are not intact().
  void forward(std::span<const SequenceRows> parts, PassObserver& observer);

  // What a pass needs for each of its rows, and the most that it holds beside that.
  static uint64_t workspace_bytes_per_row(const ModelConfig& config);
  static uint64_t workspace_bytes_beside_rows(const ModelConfig& config);

 private:
  Workspace prepare_workspace(size_t rows);
  void run_pass(std::span<const SequenceRows> parts, size_t rows, Workspace workspace, PassObserver& observer);
  // `residuals` is the finished blocks, then the running sum.
  void run_layer(const LayerContext& context, std::vector<Rows>& residuals, Workspace& workspace,
                 PassObserver& observer);
  std::vector<Route> run_feed_forward(const LayerContext& context, std::span<const Rows> residuals, Rows input,
                                      Rows output, Workspace workspace);
  std::optional<std::vector<uint32_t>> predict_next_layer(LayerContext context, std::span<const Rows> residuals,
                                                          Rows scratch, Workspace workspace,
                                                          const std::function<void()>& meanwhile);
  void make_input(const BranchInput& weights, std::span<const Rows> residuals, Rows input);
  void report_logits(std::span<const SequenceRows> parts, std::span<const Rows> residuals, Workspace workspace,
                     PassObserver& observer);

  const ModelConfig& config_;
  Backend& backend_;
  Executor& executor_;
  RouteInjection injection_;
  Trunk trunk_;
  AddedState added_;

  std::unique_ptr<StateRelay> state_relay_ = std::make_unique<StateRelay>(backend_);
  std::unique_ptr<Buffer> workspace_;
  std::vector<float> logit_row_;
};

// Throws an Error unless these tokens are in the vocabulary and fit the context after `length` others.
void check_tokens(const ModelConfig& config, std::span<const TokenId> tokens, size_t length);

}  // namespace millrace
