// Routes with the statistics of K3's published ones, for benchmarks on random weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "base/random.h"
#include "base/threads.h"
#include "model/pass.h"
#include "storage/checkpoint/config.h"

namespace millrace {

// Routes with the locality that was published for the released model, which random weights lack.
// docs/internals/benchmarks.md has the fit. Each result depends on the seed, the layer and the position alone. For one
// thread.
class RouteGenerator {
 public:
  // Each run of this many positions is a text of its own. Texts share only which experts are popular.
  static constexpr size_t kTextPositions = 4096;

  RouteGenerator(const ModelConfig& config, uint64_t seed);

  // experts_per_token distinct experts, ascending. A first call generates the layer's text up to the position and keeps
  // it, at 4 bytes for each expert routed to; later calls only copy.
  std::vector<uint32_t> routes(size_t layer, size_t position);
  // What the layer's router would say one layer early: as many distinct experts, the surest first.
  std::vector<uint32_t> prediction(size_t layer, size_t position);

 private:
  using Text = std::vector<uint32_t>;  // The routes of one position after another.

  const Text& text_through(size_t layer, size_t position);
  // An expert that suits `position` of the text and is not among `taken`, which must leave one.
  uint32_t draw(size_t layer, const Text& text, size_t position, const std::vector<uint32_t>& taken,
                Random& random) const;

  uint64_t seed_;
  size_t experts_;
  size_t experts_per_token_;
  size_t layers_per_block_;
  std::vector<double> lag_sums_;                      // Running sums of the weights of lags 1, 2, ...
  std::vector<double> rank_sums_;                     // The same for ranks of popularity.
  std::vector<std::vector<uint32_t>> by_popularity_;  // [layer][rank]
  std::map<std::pair<size_t, size_t>, Text> texts_;   // By layer and number.
};

// A RouteGenerator's routes and predictions for a sequence of `positions`, whose first is the generator's
// `first_position`. They are made beforehand, since a wide pass would otherwise spend seconds on them. That takes 4
// bytes for each expert routed to. With several `texts`, each share of a pass has one of its own.
RouteInjection tabulate_routes(const ModelConfig& config, uint64_t seed, size_t first_position, size_t positions,
                               ThreadPool& pool, size_t texts = 1);

}  // namespace millrace
