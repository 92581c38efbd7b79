#include "route_figures.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "cache_study.h"

namespace millrace {
namespace {

constexpr size_t kPositions = 2048;

double ratio(size_t part, size_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

bool needs(const LayerTurn& turn, uint32_t expert) {
  return std::any_of(turn.needed.begin(), turn.needed.end(),
                     [&](const ExpertDemand& demand) { return demand.expert == expert; });
}

size_t routed_layers(const RouteTrace& trace) { return trace.config.routed_layers(); }

double shared_with_earlier(const RouteTrace& trace, size_t lag) {
  const size_t turns_back = lag * routed_layers(trace);
  size_t shared = 0;
  for (size_t index = turns_back; index < trace.turns.size(); ++index) {
    for (const ExpertDemand& demand : trace.turns[index].needed) {
      if (needs(trace.turns[index - turns_back], demand.expert)) ++shared;
    }
  }
  return ratio(shared, (trace.turns.size() - turns_back) * trace.config.moe.experts_per_token);
}

double distinct_in_window(const RouteTrace& trace, size_t tokens) {
  const size_t window_turns = tokens * routed_layers(trace);
  const size_t windows = trace.turns.size() / window_turns;
  std::vector<size_t> last_window(trace.config.layers() * trace.config.moe.experts, windows);
  size_t distinct = 0;
  for (size_t index = 0; index < windows * window_turns; ++index) {
    const LayerTurn& turn = trace.turns[index];
    const size_t window = index / window_turns;
    for (const ExpertDemand& demand : turn.needed) {
      size_t& last = last_window[turn.layer * trace.config.moe.experts + demand.expert];
      if (std::exchange(last, window) != window) ++distinct;
    }
  }
  return ratio(distinct, windows * routed_layers(trace));
}

double share_of_hottest(const RouteTrace& trace, size_t percent) {
  const UsageCounts usage = usage_of(trace);
  std::vector<size_t> counts;
  for (size_t layer = trace.config.dense_layers; layer < usage.layers(); ++layer) {
    for (size_t expert = 0; expert < usage.experts(); ++expert) counts.push_back(usage.at(layer, expert));
  }
  std::sort(counts.begin(), counts.end(), std::greater());
  const auto hottest = std::span(counts).first(counts.size() * percent / 100);
  return ratio(std::accumulate(hottest.begin(), hottest.end(), size_t{0}),
               std::accumulate(counts.begin(), counts.end(), size_t{0}));
}

// How often the prediction at each rank is right, in the layers that start a residual block or in the others.
std::vector<double> precisions(const RouteTrace& trace, uint64_t seed, bool at_block_start) {
  RouteGenerator generator(trace.config, seed);
  std::vector<double> right(trace.config.moe.experts_per_token);
  double predictions = 0;
  for (size_t index = 0; index < trace.turns.size(); ++index) {
    const LayerTurn& turn = trace.turns[index];
    if ((turn.layer % trace.config.layers_per_block == 0) != at_block_start) continue;
    const std::vector<uint32_t> guesses = generator.prediction(turn.layer, index / routed_layers(trace));
    for (size_t rank = 0; rank < right.size(); ++rank) right[rank] += needs(turn, guesses[rank]) ? 1 : 0;
    ++predictions;
  }
  for (double& count : right) count /= predictions;
  return right;
}

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

std::vector<RouteFigure> measure_route_figures(const ModelConfig& config, uint64_t seed) {
  using Published = std::initializer_list<std::pair<size_t, double>>;
  const RouteTrace trace = decode_trace(config, seed, kPositions);
  std::vector<RouteFigure> figures;
  for (const auto& [lag, share] : Published{{1, 0.34}, {2, 0.23}, {4, 0.13}, {8, 0.09}}) {
    figures.push_back({fmt::format("shared with the token {} back", lag), share, shared_with_earlier(trace, lag)});
  }
  for (const auto& [tokens, count] : Published{{2, 26.5}, {4, 44}, {8, 76}, {12, 109}, {270, 588}, {1533, 770}}) {
    figures.push_back({fmt::format("distinct in {} tokens", tokens), count, distinct_in_window(trace, tokens)});
  }
  for (const auto& [tokens, count] : Published{{64, 241}, {128, 301}, {256, 378}}) {
    figures.push_back({fmt::format("distinct in {} tokens of predictable text", tokens), count,
                       distinct_in_window(trace, tokens), false});
  }
  for (const auto& [percent, share] : Published{{32, 0.665}, {61, 0.889}}) {
    figures.push_back({fmt::format("reads on the hottest {}%", percent), share, share_of_hottest(trace, percent)});
  }
  for (const auto& [slots, rate] : Published{{48, 0.54}, {97, 0.65}, {200, 0.77}}) {
    figures.push_back({fmt::format("LRU hits with {} slots a layer", slots), rate,
                       replay_layer_lru(trace, slots * routed_layers(trace)).all});
  }

  // The recalls were published as ranges, 59-67% and 10-30%.
  const std::vector<double> by_rank = precisions(trace, seed, false);
  figures.push_back({"recall of a prediction", 0.63, mean_of(by_rank)});
  figures.push_back({"recall at the start of a block", 0.20, mean_of(precisions(trace, seed, true))});
  for (const auto& [rank, precision] : Published{{1, 0.92}, {4, 0.80}, {16, 0.28}}) {
    figures.push_back({fmt::format("precision at rank {}", rank), precision, by_rank.at(rank - 1)});
  }
  return figures;
}

}  // namespace millrace
