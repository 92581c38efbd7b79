#pragma once

#include "engine/memory_plan.h"
#include "measure/floor.h"

// How fast a memory plan would run on a machine with given ceilings. docs/internals/memory.md has the method.
namespace millrace {

struct PredictedPhase {
  size_t passes = 0;
  PassWork work;
  Floor floor;
  double seconds = 0;
};

struct Prediction {
  // On generated routes. The first counts both caches.
  double hit_rate = 0;
  double gpu_hit_rate = 0;
  PredictedPhase prompt;  // The whole context, into empty caches.
  PredictedPhase decode;  // One token at its end.
};

// Throws an Error if the plan has no room for `positions`.
Prediction predict_speed(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                         const Ceilings& ceilings, size_t positions);

}  // namespace millrace
