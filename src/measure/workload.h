#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/generator.h"

namespace millrace {

// A seeded prompt and its greedy continuation, which no stop token ends, so that every run does the same work.
class Workload {
 public:
  struct Pass {
    PhaseStats stats;
    uint64_t logits_checksum = 0;
  };

  struct Hooks {
    std::function<void(size_t token)> before_decoding;
    std::function<void(double share_done)> progress;
  };

  // With `generated_routes`, the engine's model takes those for as long as this lives.
  Workload(Engine& engine, size_t prompt_tokens, size_t decode_tokens, uint64_t seed, bool generated_routes);
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  ~Workload();

  // The prompt's passes as one entry, then an entry for each decoded token.
  std::vector<Pass> run(const Hooks& hooks) const { return run(prompt_, decode_tokens_, hooks); }
  // The same with two tokens and one.
  std::vector<Pass> run_briefly() const;

 private:
  std::vector<Pass> run(std::span<const TokenId> prompt, size_t decode_tokens, const Hooks& hooks) const;

  Engine& engine_;
  std::vector<TokenId> prompt_;
  size_t decode_tokens_;
};

PhaseStats total_of(std::span<const Workload::Pass> passes);

}  // namespace millrace
