#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "storage/checkpoint/layout.h"

namespace millrace {

// One shard, laid out as the release would.
struct ShardPlan {
  std::string file_name;
  std::string header;               // With its length in front and its padding behind.
  std::vector<TensorSpec> tensors;  // In file order, with no gaps.
  uint64_t data_bytes = 0;
};

// One for each layer and one for the outer tensors. The released config adds the two vision shards.
size_t planned_shard_count(const ModelConfig& config);
ShardPlan plan_shard(const ModelConfig& config, size_t shard);

}  // namespace millrace
