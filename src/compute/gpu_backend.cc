#include "compute/gpu_backend.h"

#include "base/error.h"

namespace millrace {

namespace {

// Calls run(round, first row, rows).
template <typename Run>
void in_attention_rounds(std::span<const AttentionContext> contexts, const AttentionWeights& weights, Run run) {
  for (size_t first = 0; first < contexts.size();) {
    const AttentionRound round(contexts.subspan(first), weights);
    run(round, first, round.contexts.size());
    first += round.contexts.size();
  }
}

}  // namespace

void GpuBackend::attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
                        Rows output) {
  in_attention_rounds(contexts, weights, [&](const AttentionRound& round, size_t first, size_t count) {
    attend_round(weights, queries.rows(first, count), round, output.rows(first, count));
  });
}

void GpuBackend::score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) {
  in_attention_rounds(keys, {}, [&](const AttentionRound& round, size_t first, size_t count) {
    score_round(index.rows(first, count), round, scores.rows(first, count));
  });
}

void GpuBackend::gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) {
  in_attention_rounds(entries, {}, [&](const AttentionRound& round, size_t first, size_t count) {
    gather_round(scores.rows(first, count), round, entry_width, chosen.rows(first, count));
  });
}

std::vector<Route> GpuBackend::route_beside(const RouterWeights& weights, Rows logits,
                                            const std::function<void()>& meanwhile) {
  const size_t most_rows = kMostListBytes / (weights.experts_per_row * sizeof(Route));
  // `meanwhile` may route as many rows again, and only one more list leaves this one alone.
  const bool is_one_list = logits.count <= most_rows;
  std::vector<Route> routes;
  size_t first = 0;
  do {
    const size_t count = std::min(most_rows, logits.count - first);
    const Route* queued = queue_routes(weights, logits.rows(first, count));
    const Fence routed = gpu()->mark_operations();
    if (is_one_list) meanwhile();
    gpu()->wait_for(routed);
    routes.insert(routes.end(), queued, queued + count * weights.experts_per_row);
    first += count;
  } while (first < logits.count);
  if (!is_one_list) meanwhile();
  return routes;
}

void GpuBackend::run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  // Keeps a round's two products for each expert within one launch and one list.
  constexpr size_t kMaxRoundRows = 16384;
  if (experts.empty()) return;
  const size_t most_rows = std::clamp<size_t>(kRoundScratchFloats / 2 / experts.front().gate.rows, 1, kMaxRoundRows);
  for_each_round(experts, most_rows, [&](const auto& round) { run_expert_round(round, input, caps); });
}

void GpuBackend::run_expert_round(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  std::vector<uint32_t> input_rows;
  for (const ExpertWork& expert : experts)
    input_rows.insert(input_rows.end(), expert.input_rows.begin(), expert.input_rows.end());
  const size_t width = experts.front().gate.rows;
  const Rows inner = Rows::dense(scratch(input_rows.size() * 2 * width), input_rows.size(), 2 * width);
  const Rows gate = inner.columns(0, width);
  const Rows up = inner.columns(width, width);

  std::vector<ListedProduct> inward;
  std::vector<ListedProduct> outward;
  uint32_t first = 0;
  for (const ExpertWork& expert : experts) {
    inward.push_back({expert.gate, first, gate.rows(first, expert.output.count)});
    inward.push_back({expert.up, first, up.rows(first, expert.output.count)});
    outward.push_back({expert.down, first, expert.output});
    first += expert.output.count;
  }
  multiply_listed(inward, input, input_rows);
  activate_glu(gate, up, caps);
  multiply_listed(outward, gate, {});
}

std::string without_cpu_remedy(std::string_view message) {
  if (message.ends_with(kOrUseTheCpu)) message.remove_suffix(kOrUseTheCpu.size());
  return std::string(message);
}

void check_gpu_limit(size_t count, size_t most, std::string_view things) {
  if (count > most) fail("this model needs {} {}, and the GPU takes at most {}; use --device cpu", count, things, most);
}

}  // namespace millrace
