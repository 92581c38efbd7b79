// A small model, its logits with ample memory, and engines for it under other budgets.
#pragma once

#include "engine/scheduler.h"
#include "measure/emulation/emulated_drive.h"
#include "measure/synth/synth.h"
#include "support/backends.h"
#include "support/checkpoints.h"
#include "support/fake_gpu.h"
#include "support/files.h"

namespace millrace {

inline constexpr uint64_t kAmple = 1024 * kMiB;

struct LogitRecorder final : PassObserver {
  Table logits;
  void on_logits(size_t /*share*/, size_t /*position*/, std::span<const float> row) override {
    logits.emplace_back(row.begin(), row.end());
  }
};

class Budgets : public testing::Test {
 protected:
  static constexpr size_t kPromptTokens = 5;

  Budgets() {
    synthesize_checkpoint(folder_.path(), {narrow_config(12, 6)});
    stored_ = open_stored_model(folder_.path());
    Random random(3);
    tokens_ = random_tokens(random, stored_.config, kPromptTokens + 3);
    expected_ = logits_of(*open({kAmple}), tokens_, kPromptTokens);
  }

  MemoryPlan plan(const MemoryBudgets& budgets) const {
    return plan_memory(stored_.config, stored_.catalogue, budgets);
  }

  // The least budgets, with room for these percentages of what the wide matrices take beyond their ring.
  MemoryBudgets budgets_for(uint64_t host_percent, std::optional<uint64_t> gpu_percent = std::nullopt) const {
    const MemoryPlan ample = plan({kAmple, gpu_percent ? std::optional(kAmple) : std::nullopt});
    MemoryBudgets budgets = ample.minimum;
    const uint64_t more_bytes = ample.terms.wide_bytes - plan(budgets).terms.backend_ring_bytes;
    budgets.host_bytes += more_bytes * host_percent / 100;
    if (gpu_percent) *budgets.gpu_bytes += more_bytes * *gpu_percent / 100;
    return budgets;
  }

  // The GPU has just its budget, so an allocation beyond it fails.
  std::unique_ptr<Engine> open(const MemoryBudgets& budgets) {
    EngineOptions options{.threads = 1, .memory_bytes = budgets.host_bytes};
    if (budgets.gpu_bytes) {
      options.make_backend = [&](size_t threads, const Cancellation& cancellation) {
        return std::make_unique<FakeGpu>(threads, cancellation, *budgets.gpu_bytes);
      };
    }
    return std::make_unique<Engine>(options, stored_, make_drives(*stored_.map), cancellation_, ByteProgress());
  }

  // A prompt in as few passes as the plan allows, then one token a pass.
  static Table logits_of(Engine& engine, const Tokens& tokens, size_t prompt_tokens) {
    Sequence sequence = engine.model().new_sequence();
    LogitRecorder recorder;
    while (sequence.length() < tokens.size()) {
      const size_t rows = sequence.length() >= prompt_tokens
                              ? 1
                              : std::min(prompt_tokens - sequence.length(), engine.rows_per_pass(prompt_tokens));
      const SequenceRows share{&sequence, std::span(tokens).subspan(sequence.length(), rows), rows};
      engine.timed_pass({&share, 1}, recorder);
    }
    return recorder.logits;
  }

  bool gives_expected_logits(Engine& engine) const {
    return same_bits(logits_of(engine, tokens_, kPromptTokens), expected_);
  }

  PhaseStats one_token(Engine& engine, size_t logit_rows = 1) const {
    Sequence sequence = engine.model().new_sequence();
    LogitRecorder recorder;
    const SequenceRows share{&sequence, std::span(tokens_).first(1), logit_rows};
    return engine.timed_pass({&share, 1}, recorder);
  }

  static FakeLink& link_of(Engine& engine) { return *dynamic_cast<FakeGpu&>(engine.backend()).link(); }

  TemporaryFolder folder_;
  StoredModel stored_;
  Cancellation cancellation_;
  Tokens tokens_;
  Table expected_;
};

}  // namespace millrace
