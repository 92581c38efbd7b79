#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/scheduler.h"
#include "measure/floor.h"

namespace millrace {

std::vector<TokenId> random_prompt(const ModelConfig& config, size_t tokens, uint64_t seed);

// A prompt and its greedy continuation, which no stop token ends, so that every run does the same work.
class Workload {
 public:
  struct Pass {
    PhaseStats stats;
    uint64_t logits_checksum = 0;
    TokenId likeliest = 0;
  };

  struct Hooks {
    std::function<void(size_t token)> before_decoding;
    std::function<void(double share_done)> progress;
    std::function<void(const LayerReport&)> after_layer;
  };

  // Generated routes keep to each layer's first `routed_experts`; 0 is all. Each further client's prompt has the
  // next higher ids, and generated routes of its own. A Pass tells of the last client's logits.
  Workload(Engine& engine, std::vector<TokenId> prompt, size_t decode_tokens, uint64_t seed, bool generated_routes,
           size_t routed_experts = 0, size_t clients = 1);
  // With a random prompt.
  Workload(Engine& engine, size_t prompt_tokens, size_t decode_tokens, uint64_t seed, bool generated_routes,
           size_t routed_experts = 0, size_t clients = 1)
      : Workload(engine, random_prompt(engine.config(), prompt_tokens, seed), decode_tokens, seed, generated_routes,
                 routed_experts, clients) {}
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  ~Workload();

  // Later runs begin with this many positions of random state, which no pass has to compute.
  void start_after(size_t positions) { context_positions_ = positions; }
  // Later runs are a batch, whose sequences the engine places. They begin with no state.
  void run_as_batch() { is_batch_ = true; }

  // The prompt's passes as one entry, then an entry for each decoded token.
  std::vector<Pass> run(const Hooks& hooks) const { return run(prompt_, decode_tokens_, routes_, hooks); }
  // The same with two tokens and one. Generated routes are those of another text, so a cache learns little from them.
  std::vector<Pass> run_briefly(const Hooks& hooks) const;

 private:
  std::vector<Pass> run(std::span<const TokenId> prompt, size_t decode_tokens, const RouteInjection& routes,
                        const Hooks& hooks) const;

  Engine& engine_;
  std::vector<TokenId> prompt_;
  size_t decode_tokens_;
  size_t clients_;
  size_t context_positions_ = 0;
  bool is_batch_ = false;
  RouteInjection routes_;
  RouteInjection brief_routes_;
};

PhaseStats total_of(std::span<const Workload::Pass> passes);

// What those passes, after `context` positions, could not avoid with the hits that the engine's caches gave them.
PassWork work_done(const Engine& engine, const PhaseStats& stats, size_t context);

}  // namespace millrace
