#pragma once

#include "app/cli/generation_options.h"
#include "app/server/serving.h"

namespace millrace {

void declare_parallel(Options& options, EngineOptions& engine);

// Sets the default too, which is MILLRACE_API_KEY.
void declare_api_key(Options& options, std::string& api_key, const std::string& help);

std::string served_name(bool is_demo, ModelFamily family);
// As the APIs know it before an engine has planned its memory.
ServedModel describe_model(const GeneratingEngineOptions& options, const ModelConfig& config,
                           const Tokenizer& tokenizer, WorkStore* store);

// An engine behind a queue of requests, for `serve` and `batch`.
struct ServedEngine {
  // `log` gets a line for each reply, and `status` is as in RequestQueue.
  ServedEngine(GeneratingEngineOptions options, ServedModel described, QueueLimits limits, const Notice& log,
               const Notice& status, EngineSlot::Opener open = open_engine);

  ServedModel model;
  Metrics metrics;
  EngineSlot slot;
  RequestMemory memory;
  RequestQueue queue;
  Serving serving;
};

}  // namespace millrace
