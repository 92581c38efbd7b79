#pragma once

#include <cstdint>
#include <filesystem>

namespace millrace {

struct QwenConfig {
  size_t hidden_width = 0;
  size_t inner_width = 0;
  size_t layers = 0;
  size_t heads = 0;
  size_t key_heads = 0;
  size_t head_width = 0;
  size_t vocab_size = 0;
  float norm_epsilon = 0;
  double rope_theta = 0;

  uint64_t weight_bytes() const;
};

QwenConfig read_qwen_config(const std::filesystem::path& folder);

}  // namespace millrace
