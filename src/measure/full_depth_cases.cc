#include "measure/full_depth_cases.h"

#include "base/units.h"

namespace millrace {

std::vector<FullDepthCase> full_depth_cases() {
  constexpr uint64_t kGB = 1'000'000'000;
  const std::vector<double> four_ssds = {13.6e9, 7.1e9, 7.1e9, 5.7e9};
  const auto after = [&](const char* name, size_t positions) {
    return FullDepthCase{.name = name,
                         .drive_bytes_per_second = four_ssds,
                         .cache_bytes = 0,
                         .decode_tokens = 2,
                         .context_positions = positions,
                         .is_usual = false};
  };
  return {
      {.name = "resident",
       .drive_bytes_per_second = four_ssds,
       .is_resident = true,
       .warm_up_tokens = 2,
       .decode_tokens = 32},
      {.name = "uncached",
       .drive_bytes_per_second = four_ssds,
       .cache_bytes = 0,
       .warm_up_tokens = 2,
       .decode_tokens = 10},
      {.name = "prompt", .drive_bytes_per_second = four_ssds, .cache_bytes = 0, .prompt_tokens = 512},
      {.name = "long-prompt", .drive_bytes_per_second = four_ssds, .cache_bytes = 0, .prompt_tokens = 8192},
      {.name = "argodrive",
       .drive_bytes_per_second = {9e9, 9e9, 9e9, 9e9},
       .memory_bytes = 70 * kGiB,
       .gpu_memory_bytes = 96 * kGB,
       .warm_up_tokens = 32,
       .decode_tokens = 32},
      {.name = "small-gpu",
       .drive_bytes_per_second = four_ssds,
       .memory_bytes = 70 * kGiB,
       .gpu_memory_bytes = 24 * kGB,
       .warm_up_tokens = 2,
       .decode_tokens = 5},
      after("context-1k", 1000),
      after("context-10k", 10'000),
      after("context-100k", 100'000),
      {.name = "clients-8",
       .drive_bytes_per_second = four_ssds,
       .cache_bytes = 0,
       .decode_tokens = 2,
       .clients = 8,
       .is_usual = false},
      {.name = "clients-32",
       .drive_bytes_per_second = four_ssds,
       .cache_bytes = 0,
       .decode_tokens = 1,
       .clients = 32,
       .is_usual = false},
      {.name = "drafts",
       .drive_bytes_per_second = four_ssds,
       .cache_bytes = 0,
       .decode_tokens = 4,
       .times_drafts = true,
       .is_usual = false},
      {.name = "drafts-small-gpu",
       .drive_bytes_per_second = four_ssds,
       .memory_bytes = 70 * kGiB,
       .gpu_memory_bytes = 24 * kGB,
       .cache_bytes = 0,
       .decode_tokens = 4,
       .times_drafts = true,
       .is_usual = false},
  };
}

}  // namespace millrace
