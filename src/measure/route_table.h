#pragma once

#include "base/thread_pool.h"
#include "model/pass.h"

namespace millrace {

// A RouteGenerator's routes and predictions for a sequence of `positions`, whose first is the generator's
// `first_position`. They are made beforehand, since a wide pass would otherwise spend seconds on them. That takes 4
// bytes for each expert routed to. With several `texts`, each share of a pass has one of its own.
RouteInjection tabulate_routes(const ModelConfig& config, uint64_t seed, size_t first_position, size_t positions,
                               ThreadPool& pool, size_t texts = 1);

}  // namespace millrace
