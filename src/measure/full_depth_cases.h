#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace millrace {

// One machine, and one phase to time on it.
struct FullDepthCase {
  std::string name;
  std::vector<double> drive_bytes_per_second;
  // As in EngineOptions and StreamingOptions.
  std::optional<uint64_t> memory_bytes;
  std::optional<uint64_t> gpu_memory_bytes;
  std::optional<uint64_t> cache_bytes;
  // Routes keep to so few experts that the backend's own memory holds them all.
  bool is_resident = false;

  // With decode_tokens, those are timed, after the prompt and the warm-up. Without, the prompt is.
  size_t prompt_tokens = 1;
  size_t warm_up_tokens = 0;
  size_t decode_tokens = 0;
  size_t context_positions = 0;  // Of synthetic state, before the prompt.
  size_t clients = 1;            // Sequences that share each pass, each with a text of its own.
  // Runs try_drafts() in place of the above, with decode_tokens passes for each kind of text.
  bool times_drafts = false;
  bool is_usual = true;  // Runs without being named.

  bool times_prompt() const { return decode_tokens == 0; }
  bool operator==(const FullDepthCase&) const = default;
};

// Neighbours share an engine where they can.
std::vector<FullDepthCase> full_depth_cases();

}  // namespace millrace
