#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "measure/route_generator.h"
#include "storage/reading/cache_policy.h"

// Replays routes against Millrace's cache policy and its baselines. No bytes move.
namespace millrace {

// What one layer of one pass needs.
struct LayerTurn {
  uint32_t layer = 0;
  uint32_t pass_rows = 0;
  std::vector<ExpertDemand> needed;
};

struct RouteTrace {
  ModelConfig config;
  std::vector<LayerTurn> turns;

  void add_pass(RouteGenerator& generator, size_t first_position, size_t rows);
};

RouteTrace decode_trace(const ModelConfig& config, uint64_t seed, size_t tokens, size_t first_position = 0);
// Each request is a new text: a prompt of 256 rows, then 64 tokens, with a 64-row pass of another text after every 16.
RouteTrace mixed_trace(const ModelConfig& config, uint64_t seed, size_t requests);

UsageCounts usage_of(const RouteTrace& trace);
size_t slots_in(const ModelConfig& config, uint64_t cache_bytes);

// Shares of the experts needed that were held. Every cache starts empty, and a turn's hits are taken before its misses.
struct HitRates {
  double all = 0;
  double one_row = 0;  // In passes of one row alone.
};

HitRates replay_policy(const RouteTrace& trace, size_t slots, const UsageCounts& earlier_runs);
HitRates replay_lru(const RouteTrace& trace, size_t slots);
// The slots are dealt out evenly, and each layer keeps its own by LRU.
HitRates replay_layer_lru(const RouteTrace& trace, size_t slots);
// Belady's rule, free to turn a missed expert away. No cache of this size has a higher rate over all passes.
HitRates replay_optimum(const RouteTrace& trace, size_t slots);

}  // namespace millrace
