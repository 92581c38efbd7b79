#include "model/branches.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/sparse_attention.h"

namespace millrace {
namespace {

// Moonshot's code fixes this for MLA's two norms, whatever rms_norm_eps says.
constexpr float kMlaNormEpsilon = 1e-6F;

void recur(const LayerContext& context, const KdaBranch& weights, Rows input, Rows heads, Workspace workspace) {
  Backend& backend = context.backend;
  const size_t width = weights.recurrence.width();
  const Rows operands = workspace.take(input.count, weights.recurrence.input_width());
  // A GPU overlaps products of one input, so the narrow ones come first and hide behind the wide ones.
  const Rows decay_latent = project(backend, weights.decay_down, input, workspace);
  backend.multiply(weights.update_rate, input, operands.columns(4 * width, weights.recurrence.heads));
  weights.query.multiply(input, operands.columns(0, width));
  weights.key.multiply(input, operands.columns(width, width));
  weights.value.multiply(input, operands.columns(2 * width, width));
  backend.multiply(weights.decay_up, decay_latent, operands.columns(3 * width, width));

  std::vector<KdaSequence> sequences;
  size_t first_row = 0;
  for (const SequenceRows& part : context.parts) {
    // Returns the rows after the last capture.
    const auto run_to_captures = [&](float* state) {
      size_t done = 0;
      for (StateCapture& capture : part.captures) {
        const size_t count = capture.length - part.sequence->length() - done;
        const KdaSequence stretch{first_row + done, count, count, state};
        backend.run_kda(weights.recurrence, operands, {&stretch, 1}, heads);
        part.sequence->append_kda_state(context.layer, state, capture.kda_states);
        done += count;
      }
      return KdaSequence{first_row + done, part.tokens.size() - done, part.committed_rows() - done, state};
    };
    if (part.sequence->state_place() == StatePlace::kBackend) {
      sequences.push_back(run_to_captures(part.sequence->kda_state(context.layer)));
    } else {
      part.sequence->advance_kda_state(context.layer, [&](float* state) {
        const KdaSequence rest = run_to_captures(state);
        const KdaSequence alone{0, rest.row_count, rest.committed_rows, state};
        backend.run_kda(weights.recurrence, operands.rows(rest.first_row, rest.row_count), {&alone, 1},
                        heads.rows(rest.first_row, rest.row_count));
      });
    }
    if (part.provisional_rows > 0) {
      backend.copy(operands.rows(first_row + part.committed_rows(), part.provisional_rows),
                   part.sequence->provisional_inputs(context.layer));
    }
    first_row += part.tokens.size();
  }
  if (!sequences.empty()) backend.run_kda(weights.recurrence, operands, sequences, heads);
}

void attend(const LayerContext& context, const MlaBranch& weights, Rows input, Rows heads, Workspace workspace) {
  Backend& backend = context.backend;
  const Rows query_latent = project(backend, weights.query_down, input, workspace);
  backend.rms_norm(query_latent, weights.query_norm, kMlaNormEpsilon, query_latent);
  const Rows queries = project(backend, weights.query_up, query_latent, workspace);

  const Rows entries = project(backend, weights.entry, input, workspace);
  const Rows latents = entries.columns(0, weights.attention.latent_width());
  backend.rms_norm(latents, weights.latent_norm, kMlaNormEpsilon, latents);
  const std::vector<AttentionContext> visible = cache_entries(context, context.layer, entries);
  if (weights.indexer)
    return attend_sparsely(context, weights, input, query_latent, queries, visible, heads, workspace);
  backend.attend(weights.attention, queries, visible, heads);
}

}  // namespace

std::vector<AttentionContext> cache_entries(const LayerContext& context, size_t cache_layer, Rows entries) {
  std::vector<AttentionContext> visible;
  for (const SequenceRows& part : context.parts) {
    const std::span<float* const> pages = part.sequence->latent_pages(cache_layer);
    const size_t length = part.sequence->length();
    store_entries(context.backend, entries.rows(visible.size(), part.tokens.size()), pages, length);
    for (size_t row = 0; row < part.tokens.size(); ++row) visible.push_back({pages, length + row + 1});
  }
  return visible;
}

void run_attention(const LayerContext& context, const KdaBranch& weights, Rows input, Rows output,
                   Workspace workspace) {
  Backend& backend = context.backend;
  const Rows heads = workspace.take(input.count, weights.output.columns);
  recur(context, weights, input, heads, workspace);
  const Rows each_head = Rows::dense(heads.data, heads.count * weights.recurrence.heads, weights.recurrence.head_width);
  backend.rms_norm(each_head, weights.head_norm, context.config.norm_epsilon, each_head);
  backend.apply_sigmoid_gate(project(backend, weights.output_gate, input, workspace), heads);
  weights.output.multiply(heads, output);
}

void run_attention(const LayerContext& context, const MlaBranch& weights, Rows input, Rows output,
                   Workspace workspace) {
  Backend& backend = context.backend;
  const Rows heads = workspace.take(input.count, weights.output.columns);
  attend(context, weights, input, heads, workspace);
  backend.apply_sigmoid_gate(project(backend, weights.output_gate, input, workspace), heads);
  weights.output.multiply(heads, output);
}

size_t attention_floats_per_row(const ModelConfig& config) {
  const KdaConfig& kda = config.kda;
  const MlaConfig& mla = config.mla;
  const size_t mla_heads = mla.heads * mla.value_width;
  const size_t mla_operands = mla.query_rank + mla.heads * (mla.key_width + mla.shared_key_width) + mla.latent_width +
                              mla.shared_key_width + indexer_floats_per_row(config);
  return std::max(5 * kda.width() + kda.heads + kda.head_width, mla_heads + std::max(mla_heads, mla_operands));
}

void run_glu(const LayerContext& context, const GluBranch& weights, Rows input, Rows output, Workspace workspace) {
  Backend& backend = context.backend;
  const Rows gate = project(backend, weights.gate, input, workspace);
  backend.activate_glu(gate, project(backend, weights.up, input, workspace), glu_caps(context.config));
  weights.down.multiply(gate, output);
}

void start_moe(const LayerContext& context, const MoeBranch& weights, Rows input, Rows latent, Rows output,
               Workspace workspace) {
  weights.latent_down.multiply(input, latent);
  run_glu(context, weights.shared, input, output, workspace);
}

void finish_moe(const LayerContext& context, const MoeBranch& weights, std::span<const Route> routes,
                Executor& executor, Rows latent, Rows output, Workspace workspace) {
  Backend& backend = context.backend;
  const Rows mixed = workspace.take(latent.count, latent.width);
  Workspace for_experts = workspace;
  executor.run_experts(routes, latent, mixed, for_experts.take(routes.size(), mixed.width));
  backend.rms_norm(mixed, weights.latent_norm, context.config.norm_epsilon, mixed);
  backend.add(project(backend, weights.latent_up, mixed, workspace), output);
}

size_t feed_forward_floats_per_row(const ModelConfig& config) {
  const MoeConfig& moe = config.moe;
  const size_t routed = moe.latent_width + std::max(moe.experts_per_token * moe.latent_width, config.hidden_width);
  return std::max({2 * config.dense_inner_width, moe.experts,
                   moe.latent_width + std::max(2 * moe.shared_experts * moe.inner_width, routed)});
}

namespace {

std::vector<Route> run_router(Backend& backend, const MoeBranch& weights, Rows input, Workspace workspace,
                              const std::function<void()>& meanwhile) {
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
                                      Workspace workspace, const std::function<void()>& meanwhile) {
  std::vector<Route> routes = run_router(context.backend, weights, early_input, workspace, meanwhile);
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
