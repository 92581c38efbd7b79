#include "model/feed_forward.h"

#include <algorithm>

#include <numeric>

namespace millrace {
namespace {

// A pass's routes regrouped by expert. Each route has a slot, and an expert's slots are consecutive.
struct Dispatch {
  std::vector<uint32_t> first_slots;  // By expert number, and one more for the end.
  std::vector<uint32_t> slot_rows;    // The row that each slot computes.
  std::vector<WeightedRow> terms;     // Each route's slot and share, in the routes' order.

  Dispatch(std::span<const Route> routes, const MoeConfig& moe)
      : first_slots(moe.experts + 1), slot_rows(routes.size()) {
    for (const Route& route : routes) ++first_slots[route.expert + 1];
    std::partial_sum(first_slots.begin(), first_slots.end(), first_slots.begin());
    std::vector<uint32_t> next_slots = first_slots;
    for (const Route& route : routes) {
      const uint32_t slot = next_slots[route.expert]++;
      slot_rows[slot] = static_cast<uint32_t>(terms.size() / moe.experts_per_token);
      terms.push_back({slot, route.weight});
    }
  }

  std::span<const uint32_t> rows_of(uint32_t expert) const {
    return std::span(slot_rows).subspan(first_slots[expert], first_slots[expert + 1] - first_slots[expert]);
  }
};

GluCaps caps_of(const ModelConfig& config) { return {config.gate_cap, config.up_cap}; }

Matrix expert_matrix(const ExpertMatrixLayout& layout, const std::byte* expert) {
  return {WeightFormat::kMxfp4, layout.rows, layout.columns, expert + layout.codes_offset,
          expert + layout.scales_offset};
}

// Computes experts as they land, each into its own slots, and then adds every row's in ascending number.
void run_routed_experts(const LayerContext& context, const Dispatch& dispatch, ExpertSupply& experts, Rows input,
                        Rows output, Workspace workspace) {
  const ExpertLayout layout = expert_layout(context.config.moe);
  const Rows slots = workspace.take(dispatch.slot_rows.size(), output.width);
  while (true) {
    std::vector<ExpertWork> work;
    for (const auto& [expert, bytes] : experts.take_ready()) {
      const std::span<const uint32_t> rows = dispatch.rows_of(expert);
      work.push_back({expert_matrix(layout.gate, bytes), expert_matrix(layout.up, bytes),
                      expert_matrix(layout.down, bytes), rows, slots.rows(dispatch.first_slots[expert], rows.size())});
    }
    if (work.empty()) break;
    context.backend.run_experts(work, input, caps_of(context.config));
  }
  context.backend.sum_rows(slots, dispatch.terms, output);
}

}  // namespace

void run_glu(const LayerContext& context, const GluBranch& weights, Rows input, Rows output, Workspace workspace) {
  Backend& backend = context.backend;
  const Rows gate = project(backend, weights.gate, input, workspace);
  backend.activate_glu(gate, project(backend, weights.up, input, workspace), caps_of(context.config));
  weights.down.multiply(gate, output);
}

void start_moe(const LayerContext& context, const MoeBranch& weights, Rows input, Rows latent, Rows output,
               Workspace workspace) {
  weights.latent_down.multiply(input, latent);
  run_glu(context, weights.shared, input, output, workspace);
}

void finish_moe(const LayerContext& context, const MoeBranch& weights, std::span<const Route> routes,
                ExpertSupply& experts, Rows latent, Rows output, Workspace workspace) {
  Backend& backend = context.backend;
  const Rows mixed = workspace.take(latent.count, latent.width);
  run_routed_experts(context, Dispatch(routes, context.config.moe), experts, latent, mixed, workspace);
  backend.rms_norm(mixed, weights.latent_norm, context.config.norm_epsilon, mixed);
  backend.add(project(backend, weights.latent_up, mixed, workspace), output);
}

size_t feed_forward_floats_per_row(const ModelConfig& config) {
  const MoeConfig& moe = config.moe;
  const size_t routed = moe.latent_width + std::max(moe.experts_per_token * moe.latent_width, config.hidden_width);
  return std::max({2 * config.dense_inner_width, moe.experts,
                   moe.latent_width + std::max(2 * moe.shared_experts * moe.inner_width, routed)});
}

}  // namespace millrace
