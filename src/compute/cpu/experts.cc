// The CPU's part of the mixture of experts: choosing them, running them, and adding their results.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "compute/cpu/cpu_backend.h"

namespace millrace {
namespace {

// Bounds the scratch rows, however many rows chose an expert.
constexpr size_t kRoundRows = 4 * kMaxBlockRows;

void route_row(const Kernels& kernels, const RouterWeights& weights, std::span<const float> logits,
               std::span<Route> routes) {
  std::vector<float> scores(logits.size(), 1.0F);
  kernels.apply_sigmoid_gate(logits.data(), scores.data(), scores.size());
  std::vector<float> ranks = scores;
  kernels.add_scaled(weights.choice_bias, 1, ranks.data(), ranks.size());

  std::vector<uint32_t> experts(scores.size());
  std::iota(experts.begin(), experts.end(), 0);
  const auto chosen_end = experts.begin() + static_cast<ptrdiff_t>(routes.size());
  float total = 0;
  if (std::any_of(ranks.begin(), ranks.end(), [](float rank) { return std::isnan(rank); })) {
    total = std::numeric_limits<float>::quiet_NaN();
  } else {
    std::partial_sort(experts.begin(), chosen_end, experts.end(), [&](uint32_t left, uint32_t right) {
      return ranks[left] != ranks[right] ? ranks[left] > ranks[right] : left < right;
    });
    std::sort(experts.begin(), chosen_end);
  }
  for (size_t index = 0; index < routes.size(); ++index) total += scores[experts[index]];
  for (size_t index = 0; index < routes.size(); ++index) {
    routes[index] = {experts[index], arithmetic::route_weight(scores[experts[index]], total, weights.scaling_factor),
                     ranks[experts[index]]};
  }
}

}  // namespace

std::vector<Route> CpuBackend::route(const RouterWeights& weights, Rows logits) {
  std::vector<Route> routes(logits.count * weights.experts_per_row);
  for_each_row(logits, [&](size_t row) {
    route_row(kernels_, weights, {logits.row(row), logits.width},
              std::span(routes).subspan(row * weights.experts_per_row, weights.experts_per_row));
  });
  return routes;
}

void CpuBackend::run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  for_each_round(experts, kRoundRows, [&](const auto& round) { run_expert_round(round, input, caps); });
}

void CpuBackend::run_expert_round(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  std::vector<uint32_t> input_rows;
  for (const ExpertWork& expert : experts)
    input_rows.insert(input_rows.end(), expert.input_rows.begin(), expert.input_rows.end());
  const size_t inner_width = experts.front().gate.rows;
  const Rows scratch = scratch_rows(input_rows.size(), input.width + 2 * inner_width);
  const Rows gathered = scratch.columns(0, input.width);
  const Rows gate = scratch.columns(input.width, inner_width);
  const Rows up = scratch.columns(input.width + inner_width, inner_width);
  for_each_row(gathered, [&](size_t row) { std::copy_n(input.row(input_rows[row]), input.width, gathered.row(row)); });

  std::vector<Product> inward;
  std::vector<Product> outward;
  size_t first = 0;
  for (const ExpertWork& expert : experts) {
    const size_t count = expert.output.count;
    inward.push_back({expert.gate, gathered.rows(first, count), gate.rows(first, count)});
    inward.push_back({expert.up, gathered.rows(first, count), up.rows(first, count)});
    outward.push_back({expert.down, gate.rows(first, count), expert.output});
    first += count;
  }
  multiplier_.run(inward);
  activate_glu(gate, up, caps);
  multiplier_.run(outward);
}

void CpuBackend::sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) {
  for_each_row(output, [&](size_t row) {
    const size_t row_terms = terms.size() / output.count;
    std::fill_n(output.row(row), output.width, 0.0F);
    for (const WeightedRow& term : terms.subspan(row * row_terms, row_terms)) {
      kernels_.add_scaled(input.row(term.row), term.weight, output.row(row), output.width);
    }
  });
}

}  // namespace millrace
