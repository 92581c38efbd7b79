#pragma once

#include "compute/backend.h"
#include "compute/gpu_rounds.h"

namespace millrace {

// The operations that every GPU's backend builds from smaller ones in the same way.
class GpuBackend : public Backend {
 public:
  void attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
              Rows output) final;
  void score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) final;
  void gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) final;
  std::vector<Route> route(const RouterWeights& weights, Rows logits) final {
    return route_beside(weights, logits, [] {});
  }
  std::vector<Route> route_beside(const RouterWeights& weights, Rows logits,
                                  const std::function<void()>& meanwhile) final;
  void run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) final;

 protected:
  // Valid until the next call.
  virtual float* scratch(size_t floats) = 0;
  // The weights have one shape and one format.
  virtual void multiply_listed(std::span<const ListedProduct> products, Rows input,
                               std::span<const uint32_t> input_rows) = 0;
  virtual void attend_round(const AttentionWeights& weights, Rows queries, const AttentionRound& round,
                            Rows output) = 0;
  virtual void score_round(const IndexQueries& index, const AttentionRound& round, Rows scores) = 0;
  virtual void gather_round(Rows scores, const AttentionRound& round, size_t entry_width, Rows chosen) = 0;
  // Where the host finds the routes once the operations have run. They fit a list, and outlast one more such call.
  virtual const Route* queue_routes(const RouterWeights& weights, Rows logits) = 0;

 private:
  void run_expert_round(std::span<const ExpertWork> experts, Rows input, GluCaps caps);
};

// How the remedy ends when a GPU fails.
inline constexpr std::string_view kOrUseTheCpu = ", or use --device cpu";
std::string without_cpu_remedy(std::string_view message);

// Throws an Error for a model that is beyond a GPU's kernels.
void check_gpu_limit(size_t count, size_t most, std::string_view things);

}  // namespace millrace
