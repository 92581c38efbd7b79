#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "measure/route_generator.h"
#include "route_figures.h"
#include "shapes.h"

namespace millrace {
namespace {

TEST(RouteGenerator, IsWithin15PercentOfEachFigureThatItFollows) {
  size_t followed = 0;
  for (const RouteFigure& figure : measure_route_figures(routing_shape(14, 896, 16), 7)) {
    if (!figure.is_followed) continue;
    ++followed;
    EXPECT_LE(std::abs(figure.relative_error()), 0.15) << figure.name << ": " << figure.generated;
  }
  EXPECT_EQ(followed, 20);
}

TEST(RouteGenerator, DependsOnSeedLayerAndPositionAlone) {
  const ModelConfig config = released_config();
  RouteGenerator forward(config, 3);
  std::vector<std::vector<uint32_t>> routes(40);
  std::vector<std::vector<uint32_t>> predictions(40);
  const size_t first = RouteGenerator::kTextPositions - 20;
  for (size_t index = 0; index < 40; ++index) {
    routes[index] = forward.routes(5, first + index);
    predictions[index] = forward.prediction(5, first + index);
  }
  RouteGenerator backward(config, 3);
  RouteGenerator other_seed(config, 4);
  for (size_t index = 40; index-- > 0;) {
    EXPECT_NE(backward.routes(6, first + index), routes[index]);
    EXPECT_EQ(backward.prediction(5, first + index), predictions[index]);
    EXPECT_EQ(backward.routes(5, first + index), routes[index]);
    EXPECT_NE(other_seed.routes(5, first + index), routes[index]);
  }
  EXPECT_NE(forward.routes(5, 0), forward.routes(5, RouteGenerator::kTextPositions));
}

TEST(RouteGenerator, GivesDistinctExpertsAtAnyShape) {
  using Shapes = std::initializer_list<std::pair<size_t, size_t>>;
  for (const auto& [experts, per_token] : Shapes{{1, 1}, {2, 1}, {5, 3}, {16, 16}, {17, 16}, {192, 16}, {16384, 64}}) {
    RouteGenerator generator(routing_shape(2, experts, per_token), 1);
    for (size_t position = kMaxPositions; position < kMaxPositions + 50; ++position) {
      const std::vector<uint32_t> routes = generator.routes(1, position);
      EXPECT_TRUE(std::is_sorted(routes.begin(), routes.end()));
      for (const std::vector<uint32_t>& picks : {routes, generator.prediction(1, position)}) {
        const std::set<uint32_t> distinct(picks.begin(), picks.end());
        ASSERT_EQ(picks.size(), per_token);
        ASSERT_EQ(distinct.size(), per_token);
        ASSERT_LT(*distinct.rbegin(), experts);
      }
    }
  }
}

}  // namespace
}  // namespace millrace
