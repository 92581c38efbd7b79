// millrace benchmark --full-depth.
#pragma once

#include <filesystem>
#include <optional>

#include "app/cli/command_line.h"
#include "engine/engine.h"
#include "measure/full_depth.h"

namespace millrace {

// The part of `benchmark` that --full-depth chooses.
class FullDepthCommand {
 public:
  // The options that it shares with the rest. Each one that was given replaces every case's own.
  struct Shared {
    EngineOptions engine;
    uint64_t seed = 0;
    std::vector<double> drive_bytes_per_second;
    std::optional<size_t> prompt_tokens;
    std::optional<size_t> decode_tokens;
  };

  void declare(Options& options);
  void check() const;
  bool is_chosen() const { return is_chosen_; }
  // Prints each case's result as soon as it has one.
  void run(const Shared& shared, bool json) const;

 private:
  FullDepthCase adjusted(FullDepthCase settings, const Shared& shared) const;

  bool is_chosen_ = false;
  std::vector<FullDepthCase> cases_;
  std::optional<size_t> warm_up_tokens_;
  std::optional<uint64_t> pool_bytes_;
  std::optional<std::filesystem::path> config_root_;
};

}  // namespace millrace
