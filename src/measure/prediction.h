// The speed to expect of a model on this machine's drives, memory and processors.
#pragma once

#include "base/cancellation.h"
#include "engine/draft_plan.h"
#include "engine/memory_plan.h"
#include "measure/floor.h"
#include "measure/group_model.h"
#include "storage/drives/drive.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// The summed rate of the drives that hold a model's experts, all reading their files at once: the best of a few read
// sizes and queue depths. It takes some seconds, and less for a small model.
double measure_model_drives(const StoredModel& model, const Cancellation& cancellation);

// The rate at which these drives and the cores deliver checked experts through the scheduler, with nothing else to do.
// It takes a fraction of a second.
double measure_checked_bytes_per_second(const StoredModel& model, const WeightMap& map,
                                        std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation);

// How fast a memory plan would run on a machine with given ceilings. docs/internals/memory.md has the method.

struct PredictedPhase {
  size_t passes = 0;
  PassWork work;
  Floor floor;
  double seconds = 0;

  // For a group of hosts. The network works partly while the drives do.
  double network_bytes = 0;
  double network_seconds = 0;
  double trunk_seconds = 0;
};

struct Prediction {
  // On generated routes. The first counts both caches.
  double hit_rate = 0;
  double gpu_hit_rate = 0;
  PredictedPhase prompt;  // The whole context, into empty caches.
  PredictedPhase decode;  // One token at its end.
  // With DSpark at its published acceptance and the best width, or else as `decode`.
  size_t drafts = 0;
  double drafted_tokens_per_second = 0;
};

// Throws an Error if the plan has no room for `positions`.
Prediction predict_speed(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                         const Ceilings& ceilings, size_t positions, const DraftPlan& drafts = {},
                         const std::optional<GroupShape>& group = std::nullopt);

// A prompt of `positions`, of which the first are saved.
PredictedPhase predict_prompt(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                              const Ceilings& ceilings, size_t saved_positions, size_t positions);

struct BatchShape {
  size_t requests = 0;
  uint64_t prompt_tokens = 0;  // That must be computed, over all the requests.
  uint64_t reused_tokens = 0;  // The rest of their prompts, which takes memory in each sequence but no pass.
  size_t reply_tokens = 1000;  // Of each.

  size_t mean_prompt_tokens() const { return divide_up(prompt_tokens + reused_tokens, requests); }
};

struct BatchPrediction {
  BatchShape shape;
  size_t sequences = 0;     // At once.
  MemoryDivision division;  // While they decode.
  PredictedPhase prompts;
  PredictedPhase replies;

  double seconds() const { return prompts.seconds + replies.seconds; }
  // The replies' tokens over the whole time.
  double tokens_per_second() const { return ratio(shape.requests * shape.reply_tokens, seconds()); }
};

// Without drafts. Throws an Error if the plan has no room for one request of the mean length.
BatchPrediction predict_batch(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                              const Ceilings& ceilings, const BatchShape& shape);

}  // namespace millrace
