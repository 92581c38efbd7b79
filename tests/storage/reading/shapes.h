#pragma once

#include "storage/checkpoint/config.h"

namespace millrace {

// The released config with other counts. Layer 0 is dense.
inline ModelConfig routing_shape(size_t layers, size_t experts, size_t experts_per_token) {
  ModelConfig config = released_config();
  config.attention.resize(layers);
  config.moe.experts = experts;
  config.moe.experts_per_token = experts_per_token;
  return config;
}

}  // namespace millrace
