#pragma once

#include "compute/executor/expert_supply.h"
#include "model/pass.h"
#include "storage/reading/expert_stream.h"

namespace millrace {

// Kimi K3, written once against the backend. Everything that it is given must outlive it. One thread calls it.
class Model {
 public:
  // Loads the trunk.
  Model(const ModelConfig& config, const Catalogue& catalogue, WeightStore& store, Backend& backend,
        const ByteProgress& progress = {}, const TrunkLayout& layout = {});

  // Later passes read the same weights from here.
  void use_store(WeightStore& store);
  ExpertSupply& experts() { return *experts_; }
  // Between passes: loads the wide matrices anew, unless they have this layout. If that fails, no pass can follow until
  // it has succeeded.
  void arrange_trunk(const TrunkLayout& layout);
  bool has_layout(const TrunkLayout& layout) const { return trunk_.wide->has_layout(layout); }
  const ReadCounters& trunk_counters() const { return trunk_.wide->counters(); }
  // Frees the workspace, unless it suits a pass of this many rows.
  void trim_workspace(size_t rows);
  void inject_routes(RouteInjection injection) { injection_ = std::move(injection); }

  Sequence new_sequence() const { return {trunk_, backend_, added_entry_widths_}; }

  // For a drafter. Sequences made from now on have this many more latent caches; the result is the first one's layer.
  size_t add_cached_layers(size_t count, size_t entry_width);
  void embed(std::span<const TokenId> tokens, Rows output);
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
  void read_next_layer_ahead(LayerContext context, std::span<const Rows> residuals, Rows scratch, Workspace workspace);
  void make_input(const BranchInput& weights, std::span<const Rows> residuals, Rows input);
  void report_logits(std::span<const SequenceRows> parts, std::span<const Rows> residuals, Workspace workspace,
                     PassObserver& observer);

  const ModelConfig& config_;
  Backend& backend_;
  WeightStore* store_;
  RouteInjection injection_;
  Trunk trunk_;
  // A pass needs a few rows of the embedding table, so it stays on disk.
  ShardRange embedding_;
  std::vector<size_t> added_entry_widths_;

  std::unique_ptr<ExpertSupply> experts_;
  std::unique_ptr<Buffer> workspace_;
  std::vector<float> logit_row_;
};

// Throws an Error unless these tokens are in the vocabulary and fit the context after `length` others.
void check_tokens(const ModelConfig& config, std::span<const TokenId> tokens, size_t length);

}  // namespace millrace
