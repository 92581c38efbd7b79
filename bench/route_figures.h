#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "storage/checkpoint/config.h"

namespace millrace {

inline constexpr double kRouteFigureTolerance = 0.15;

// A statistic of the released model's routing, beside the same one of generated routes.
struct RouteFigure {
  std::string name;
  double published = 0;
  double generated = 0;
  bool is_followed = true;  // False if it contradicts another figure, so that the generator cannot fit both.

  double relative_error() const { return generated / published - 1; }
};

// For a config with the released experts and more layers than a residual block has. docs/internals/benchmarks.md names
// the sources.
std::vector<RouteFigure> measure_route_figures(const ModelConfig& config, uint64_t seed);

}  // namespace millrace
