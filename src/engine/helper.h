// The life of every host but the first: it does as it is asked, until it is told to go.
#pragma once

#include "engine/engine.h"

namespace millrace {

// What only the layers above can do.
struct HelperDuties {
  std::function<double(uint64_t expert_bytes)> measure_drives;  // In bytes a second.
  std::function<Message(Received& question)> diagnose;
};

// What a helper with this budget can hold of the trunk, or else of experts.
uint64_t spare_memory_of_helper(const ModelConfig& config, uint64_t budget_bytes);

// The options have a network. Every failure goes to the first host, which tells the user.
void help_first_host(const EngineOptions& options, const HelperDuties& duties);

}  // namespace millrace
