#include "engine/generator.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"

namespace millrace {

// One call of generate().
class Generator::Run final : private PassObserver {
 public:
  Run(Generator& owner, const GenerationRequest& request, GenerationObserver& observer, Generation& result)
      : owner_(owner), request_(request), observer_(observer), result_(result) {}

  void prefill() {
    const size_t most_rows = owner_.engine_.rows_per_pass(request_.prompt.size());
    for (const auto part : split_into_passes(std::span(request_.prompt).subspan(owner_.tokens_.size()), most_rows)) {
      const bool is_last = owner_.tokens_.size() + part.size() == request_.prompt.size();
      pass(part, request_.logits_for_prompt ? part.size() : is_last ? 1 : 0);
    }
    if (request_.expect_follow_up) {
      owner_.snapshot_ = {};
      owner_.snapshot_ = owner_.sequence_.snapshot();
    }
  }

  FinishReason decode() {
    while (result_.ids.size() < request_.max_new_tokens) {
      const size_t position = owner_.tokens_.size();
      const TokenId token = sample_token(last_logits_, request_.sampling, position);
      result_.ids.push_back(token);
      if (is_stop(token)) return FinishReason::kStop;
      observer_.on_token(token);
      if (result_.ids.size() == request_.max_new_tokens || position == owner_.engine_.config().max_positions) break;
      owner_.engine_.rows_per_pass(position + 1);  // Refuses a context that has outgrown memory.
      pass({&token, 1}, 1);
    }
    return FinishReason::kLength;
  }

 private:
  bool is_stop(TokenId token) const {
    const auto holds = [token](const std::vector<TokenId>& tokens) {
      return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
    };
    return holds(request_.stop_tokens) || holds(owner_.engine_.config().stop_tokens);
  }

  void pass(std::span<const TokenId> tokens, size_t logit_rows) {
    pass_ = {owner_.tokens_.size(), tokens.size(), request_.prompt.size()};
    observer_.on_pass(pass_);
    const PassShare share{&owner_.sequence_, tokens, logit_rows};
    const PhaseStats stats = owner_.engine_.timed_pass({&share, 1}, *this);
    owner_.tokens_.insert(owner_.tokens_.end(), tokens.begin(), tokens.end());
    PhaseStats& phase = pass_.is_prefill() ? result_.stats.prefill : result_.stats.decode;
    ++phase.passes;
    phase.rows += tokens.size();
    observer_.on_pass_end(pass_, stats);
  }

  void on_layer(const LayerReport& report) override { observer_.on_layer(pass_, report); }

  void on_logits(size_t /*share*/, size_t position, std::span<const float> logits) override {
    observer_.on_logits(logits);
    if (position + 1 >= request_.prompt.size()) last_logits_.assign(logits.begin(), logits.end());
  }

  Generator& owner_;
  const GenerationRequest& request_;
  GenerationObserver& observer_;
  Generation& result_;
  PassInfo pass_;
  std::vector<float> last_logits_;
};

std::vector<std::span<const TokenId>> split_into_passes(std::span<const TokenId> tokens, size_t most_rows) {
  std::vector<std::span<const TokenId>> passes;
  for (; !tokens.empty(); tokens = tokens.subspan(passes.back().size()))
    passes.push_back(tokens.first(divide_up(tokens.size(), divide_up(tokens.size(), most_rows))));
  return passes;
}

void check_prompt(const ModelConfig& config, std::span<const TokenId> prompt) {
  if (prompt.empty()) fail("the prompt is empty; give at least one token");
  check_tokens(config, prompt, 0);
}

void Generator::rewind_for(const GenerationRequest& request) {
  // Logits are not kept, so a position whose logits are wanted is always computed.
  const auto reusable = std::span(request.prompt).first(request.logits_for_prompt ? 0 : request.prompt.size() - 1);
  const auto shared = static_cast<size_t>(
      std::mismatch(tokens_.begin(), tokens_.end(), reusable.begin(), reusable.end()).first - tokens_.begin());
  if (sequence_.intact() && shared == tokens_.size()) return;
  if (snapshot_.length > shared) snapshot_ = {};
  tokens_.resize(snapshot_.length);
  sequence_.restore(snapshot_);
}

Generation Generator::generate(const GenerationRequest& request, GenerationObserver& observer) {
  check_prompt(engine_.config(), request.prompt);
  Generation result;
  PhaseStats* phase = &result.stats.prefill;
  ReadCounters before = engine_.read_counters();
  Stopwatch time;
  const auto end_phase = [&] {
    const ReadCounters now = engine_.read_counters();
    phase->reads = now - std::exchange(before, now);
    phase->seconds = std::exchange(time, {}).seconds();
    phase = &result.stats.decode;
  };
  Run run(*this, request, observer, result);
  try {
    rewind_for(request);
    result.stats.reused_tokens = tokens_.size();
    run.prefill();
    end_phase();
    result.finish_reason = run.decode();
  } catch (const Cancelled&) {
    result.finish_reason = FinishReason::kInterrupted;
  }
  end_phase();
  engine_.save_usage();
  return result;
}

}  // namespace millrace
