#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "measure/route_generator.h"
#include "storage/reading/cache_policy.h"

// Replays routes against Millrace's cache policy and its baselines. No bytes move.
namespace millrace {

// A turn is one layer of one pass. It needs each of these experts once.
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

// The share of the needed experts that were in the cache. Every cache starts empty, and serves a turn's hits before it
// takes in that turn's misses.
struct HitRates {
  double all = 0;
  double one_row = 0;  // In passes of one row alone.
};

HitRates replay_policy(const RouteTrace& trace, size_t slots, const UsageCounts& earlier_runs);
HitRates replay_lru(const RouteTrace& trace, size_t slots);
// Each layer gets an equal part of the slots, and runs its own LRU.
HitRates replay_layer_lru(const RouteTrace& trace, size_t slots);
// Belady's rule, which knows the future and may decline to keep an expert. No cache of this size has a higher rate.
HitRates replay_optimum(const RouteTrace& trace, size_t slots);

}  // namespace millrace
