#pragma once

#include <algorithm>

#include "checkpoint/config.h"

namespace millrace {

struct Ceilings {
  double read_bytes_per_second = 0;
  double memory_bytes_per_second = 0;
  double operations_per_second = 0;
};

// What passes cannot avoid. Only products with weights and with the latent cache count, so the floor errs low.
struct PassWork {
  double read_bytes = 0;
  double multiplied_bytes = 0;
  double operations = 0;
};

// For passes that each make one row of logits, over `rows` consecutive positions that follow `context` others, using
// `expert_bytes` of experts in all.
PassWork pass_work(const ModelConfig& config, size_t passes, size_t context, size_t rows, double expert_bytes);

struct Floor {
  double read_seconds = 0;
  double memory_seconds = 0;
  double arithmetic_seconds = 0;

  double compute_seconds() const { return std::max(memory_seconds, arithmetic_seconds); }
  double seconds() const { return std::max(read_seconds, compute_seconds()); }
};

Floor floor_of(const PassWork& work, const Ceilings& ceilings);

}  // namespace millrace
