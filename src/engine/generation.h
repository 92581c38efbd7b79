// What a generation is asked for and what it reports, and how a token is drawn from logits.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "base/prompt.h"
#include "engine/engine.h"

namespace millrace {

class Field;
class ReplyGuide;

// The filters apply in this order, each to what the one before left.
struct SamplingOptions {
  double temperature = 0;  // 0 takes the likeliest token, the lowest id on a tie.
  size_t top_k = 0;        // 0 keeps all.
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
  bool is_seed_drawn = false;  // Nobody chose it, so any other would do.
};

// What a user or a client named.
struct SamplingWishes {
  std::optional<double> temperature;
  std::optional<size_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<uint64_t> seed;

  // Both draw a seed if there is none. Raw text is greedy unless it has a temperature.
  SamplingOptions for_raw_text() const;
  // What is not named follows the checkpoint, and then Moonshot's evaluations.
  SamplingOptions for_chat(const SamplingAdvice& checkpoint, bool has_tools) const;
};

// From the fields of those names.
SamplingWishes read_wishes(const Field& body);

// The penalties count the reply's tokens alone.
struct LogitAdjustments {
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<TokenId, float>> biases;
  // It divides a positive logit and multiplies a negative one, for each of the last so many tokens.
  float repetition_penalty = 1;
  size_t repetition_tokens = std::numeric_limits<size_t>::max();

  bool is_none() const {
    return presence_penalty == 0 && frequency_penalty == 0 && biases.empty() && repetition_penalty == 1;
  }
  std::vector<float> apply(std::span<const float> logits, std::span<const TokenId> reply) const;
};

// The token for `position`. It is a function of its arguments alone, so drafts, batching and restored prefixes cannot
// change sampled text.
TokenId sample_token(std::span<const float> logits, const SamplingOptions& options, size_t position);

struct GenerationRequest {
  std::vector<TokenId> prompt;
  size_t max_new_tokens = std::numeric_limits<size_t>::max();
  SamplingOptions sampling;
  std::vector<TokenId> stop_tokens;   // Besides the checkpoint's own.
  bool ignores_stop_tokens = false;   // For a benchmark, whose every run must do the same work.
  bool logits_for_prompt = false;     // Report every position's logits, not only those that choose a token.
  bool expect_follow_up = false;      // Keep the state at the prompt's end, for a next prompt that goes on from there.
  bool is_raw_text = false;           // Not a chat, so that Qwen may draft.
  std::optional<size_t> draft_width;  // By default, as many drafts as pay.
  LogitAdjustments adjustments;
  std::vector<size_t> prefix_marks;    // Ascending lengths within the prompt whose states are saved too.
  bool computes_whole_prompt = false;  // Reuses no saved prefix, for an observer that wants every layer of every row.
  Keeping keeping;
  // For one request of many, whose own states nobody will want. Its marks are still saved, and so is unfinished work.
  bool saves_only_marks = false;
  // The beginning of the reply, from an earlier attempt. The observer has seen these tokens already.
  std::vector<TokenId> written;
  // Gets the reply so far. A token that it returns comes next, whatever the logits say.
  std::function<std::optional<TokenId>(std::span<const TokenId> reply)> forced_token;
  // Keeps the reply within a format. It must allow what `forced_token` gives.
  std::shared_ptr<ReplyGuide> guide;
  PromptShape shape;
  // Takes the place of `sampling`, for a benchmark that scripts the text.
  std::function<TokenId(size_t position)> script;

  std::vector<PromptImage> images;

  PromptView view() const { return {prompt, images}; }
  size_t given_tokens() const { return prompt.size() + written.size(); }
};

enum class FinishReason : uint8_t { kStop, kLength, kInterrupted, kError };

struct GenerationStats {
  size_t reused_tokens = 0;  // Of the prompt, left by the generation before or saved.
  PhaseStats prefill;
  PhaseStats decode;
  std::string missed_prefix;  // Where the prompt parted from an earlier one, if that cost many tokens.
};

struct Generation {
  std::vector<TokenId> ids;  // With those that were written before, and the stop token if one ended it.
  FinishReason finish_reason = FinishReason::kLength;
  GenerationStats stats;
};

struct PassInfo {
  size_t first_position = 0;
  size_t rows = 0;
  size_t prompt_tokens = 0;  // With those of the reply that are taken in like a prompt.
  size_t drafted = 0;        // The last rows.

  bool is_prefill() const { return first_position < prompt_tokens; }
};

class GenerationObserver {
 public:
  virtual ~GenerationObserver() = default;
  virtual void on_pass(const PassInfo& /*pass*/) {}
  virtual void on_layer(const PassInfo& /*pass*/, const LayerReport& /*report*/) {}
  // Not for a row whose draft was wrong, or that comes after the end.
  virtual void on_logits(std::span<const float> /*logits*/) {}
  // The same logits, with the token that stands at the position they predict. After a failed pass it may be repeated.
  virtual void on_prediction(size_t /*position*/, TokenId /*token*/, std::span<const float> /*logits*/) {}
  virtual void on_pass_end(const PassInfo& /*pass*/, const PhaseStats& /*of_this_pass*/) {}
  // Not called for the stop token.
  virtual void on_token(TokenId /*token*/) {}
  // Asked after each token. False ends the generation as a stop token does.
  virtual bool wants_more() const { return true; }
};

}  // namespace millrace
