#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/sampler.h"
#include "engine/text/reply_parser.h"

// The one request that every API is translated to, and the answer that is translated back.
namespace millrace {

inline constexpr size_t kMaxChoices = 128;  // Of all a request's prompts together.
inline constexpr size_t kMaxStopTexts = 32;
inline constexpr size_t kMaxStopTextBytes = 1024;
inline constexpr size_t kMaxTopLogprobs = 20;

struct ApiRequest {
  std::vector<ChatPrompt> prompts;
  bool is_chat = false;
  bool thinks = false;
  bool ends_after_one_call = false;

  size_t choices_per_prompt = 1;
  std::optional<size_t> max_tokens;
  SamplingOptions sampling;  // Each further choice of a prompt has the next seed.
  LogitAdjustments adjustments;
  std::vector<std::string> stop_texts;  // They are sought in the content, and not in the reasoning.
  std::optional<size_t> top_logprobs;   // Without it, there are no logprobs.
  bool scores_prompt = false;
  bool streams = false;

  size_t choices() const { return prompts.size() * choices_per_prompt; }
  const ChatPrompt& prompt_of(size_t choice) const { return prompts[choice / choices_per_prompt]; }
};

// Of the model's own distribution, before any temperature, filter, penalty or bias.
struct Logprob {
  TokenId token = 0;
  double value = 0;
};

struct ScoredToken {
  Logprob chosen;
  std::vector<Logprob> likeliest;
};

enum class Ending : uint8_t { kTurn, kLength, kStopText, kToolCalls };

struct Choice {
  ChatMessage message;
  std::vector<ScoredToken> scores;  // For the prompt's tokens after the first, if asked for, then the content's.
  Ending ending = Ending::kTurn;
  std::string stop_text;
  size_t tokens = 0;
  size_t reasoning_tokens = 0;
  size_t cached_tokens = 0;
};

// A piece of one choice.
struct Delta {
  size_t choice = 0;
  ReplyEvent event;
  std::vector<ScoredToken> scores;
};

struct Usage {
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;
  size_t completion_tokens = 0;
  size_t reasoning_tokens = 0;
};

struct PromptProgress {
  size_t tokens = 0;
  size_t cached_tokens = 0;
  double done_tokens = 0;  // With the cached ones, and with the share of a pass that its layers have reached.
  double seconds_left = 0;
};

}  // namespace millrace
