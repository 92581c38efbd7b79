#include "measure/route_table.h"

#include "base/error.h"
#include "measure/route_generator.h"

namespace millrace {
namespace {

using Table = std::vector<std::vector<uint16_t>>;  // [layer]: the experts of one position after another.
static_assert(kMaxExperts <= 1 << 16);

RouteInjection::Source source_of(Table table, size_t experts_per_token) {
  return [shared = std::make_shared<const Table>(std::move(table)), experts_per_token](size_t layer, size_t position) {
    require((position + 1) * experts_per_token <= shared->at(layer).size(), "a position's routes were tabulated");
    const uint16_t* first = &(*shared)[layer][position * experts_per_token];
    return std::vector<uint32_t>(first, first + experts_per_token);
  };
}

}  // namespace

RouteInjection tabulate_routes(const ModelConfig& config, uint64_t seed, size_t first_position, size_t positions,
                               ThreadPool& pool, size_t texts) {
  const size_t text_stride = round_up(first_position + positions, RouteGenerator::kTextPositions);
  Table routes(config.layers());
  Table predictions(config.layers());
  pool.for_each(config.routed_layers(), [&](size_t task, size_t) {
    const size_t layer = config.dense_layers + task;
    RouteGenerator generator(config, seed);
    for (size_t index = 0; index < texts * positions; ++index) {
      const size_t position = index / positions * text_stride + first_position + index % positions;
      for (const uint32_t expert : generator.routes(layer, position)) routes[layer].push_back(expert);
      for (const uint32_t expert : generator.prediction(layer, position)) predictions[layer].push_back(expert);
    }
  });
  return {source_of(std::move(routes), config.moe.experts_per_token),
          source_of(std::move(predictions), config.moe.experts_per_token), positions};
}

}  // namespace millrace
