#pragma once

#include "engine/scheduler.h"
#include "support/checkpoints.h"

namespace millrace {

// Records a generation, and can interrupt it.
struct Transcript final : GenerationObserver {
  Generation result;
  Table logits;
  Tokens streamed;
  std::vector<size_t> pass_rows;
  std::function<void(const PassInfo&, const LayerReport&)> after_layer;
  std::function<void()> after_token;
  size_t wanted_tokens = std::numeric_limits<size_t>::max();

  void on_pass(const PassInfo& pass) override { pass_rows.push_back(pass.rows); }
  void on_layer(const PassInfo& pass, const LayerReport& report) override {
    if (after_layer) after_layer(pass, report);
  }
  void on_logits(std::span<const float> row) override { logits.emplace_back(row.begin(), row.end()); }
  void on_token(TokenId token) override {
    streamed.push_back(token);
    if (after_token) after_token();
  }
  bool wants_more() const override { return streamed.size() < wanted_tokens; }
};

inline Transcript generate(Generator& generator, const GenerationRequest& request, Transcript transcript = {}) {
  transcript.result = generator.generate(request, transcript);
  return transcript;
}

inline Transcript generate_cold(Engine& engine, const GenerationRequest& request, Transcript transcript = {}) {
  Generator generator(engine);
  return generate(generator, request, std::move(transcript));
}

inline Tokens joined(Tokens first, const Tokens& second) {
  append(first, second);
  return first;
}

}  // namespace millrace
