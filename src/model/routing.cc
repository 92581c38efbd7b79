#include "model/routing.h"

#include <algorithm>
#include <cmath>

namespace millrace {
namespace {

std::vector<Route> run_router(
    Backend& backend, const MoeBranch& weights, Rows input, Workspace workspace,
    const std::function<void()>& meanwhile = [] {}) {
  return backend.route_beside(weights.routing, project(backend, weights.router, input, workspace), meanwhile);
}

bool has_nan(std::span<const Route> routes) {
  return std::any_of(routes.begin(), routes.end(), [](const Route& route) { return std::isnan(route.weight); });
}

void inject(const LayerContext& context, const RouteInjection::Source& source, std::span<Route> routes) {
  if (!source) return;
  auto route = routes.begin();
  size_t offset = 0;
  for (const SequenceRows& part : context.parts) {
    for (size_t row = 0; row < part.tokens.size(); ++row) {
      const std::vector<uint32_t> experts = source(context.layer, offset + part.sequence->length() + row);
      require(experts.size() == context.config.moe.experts_per_token, "a whole route is injected");
      for (const uint32_t expert : experts) (route++)->expert = expert;
    }
    offset += context.injection.sequence_stride;
  }
}

}  // namespace

std::vector<Route> choose_experts(const LayerContext& context, const MoeBranch& weights, Rows input,
                                  Workspace workspace, const std::function<void()>& meanwhile) {
  std::vector<Route> routes = run_router(context.backend, weights, input, workspace, meanwhile);
  if (has_nan(routes)) {
    fail(
        "NaN reached the router of layer {}, so the logits would be NaN: a weight of that layer or the one before is "
        "damaged; download or copy their shards again",
        context.layer);
  }
  inject(context, context.injection.routes, routes);
  return routes;
}

std::vector<uint32_t> predict_experts(const LayerContext& context, const MoeBranch& weights, Rows early_input,
                                      Workspace workspace) {
  std::vector<Route> routes = run_router(context.backend, weights, early_input, workspace);
  if (has_nan(routes)) return {};  // The real routing will name the damage.
  const auto per_row = static_cast<ptrdiff_t>(weights.routing.experts_per_row);
  for (auto row = routes.begin(); row != routes.end(); row += per_row) {
    std::stable_sort(row, row + per_row,
                     [](const Route& left, const Route& right) { return left.score > right.score; });
  }
  inject(context, context.injection.predictions, routes);
  std::vector<uint32_t> experts(routes.size());
  std::ranges::transform(routes, experts.begin(), &Route::expert);
  return experts;
}

}  // namespace millrace
