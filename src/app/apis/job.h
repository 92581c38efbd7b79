// The one request that every API is translated to, and that request under way.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "app/http/http_server.h"
#include "engine/grammar/reply_format.h"
#include "engine/replies/reply_record.h"
#include "engine/scheduler.h"
#include "engine/text/reply_parser.h"

namespace millrace {

inline constexpr size_t kMaxChoices = 128;  // Of all a request's prompts together.
inline constexpr size_t kMaxStopTexts = 32;
inline constexpr size_t kMaxStopTextBytes = 1024;
inline constexpr size_t kMaxTopLogprobs = 20;

// Of a client that left, or that cancelled its request.
inline constexpr int kCancelledStatus = 499;
// The server is stopping or short of memory, so the same request can succeed later.
inline constexpr int kTryLaterStatus = 503;

// That of an HttpError, and 400 for any other.
int status_of(const Error& error);
inline bool is_worth_a_retry(const Error& error) { return status_of(error) == kTryLaterStatus; }

struct ApiRequest {
  std::vector<ChatPrompt> prompts;
  bool is_chat = false;
  bool thinks = false;
  bool ends_after_one_call = false;

  size_t choices_per_prompt = 1;
  std::optional<size_t> max_tokens;
  std::optional<size_t> thinking_budget_tokens;
  std::shared_ptr<const ReplyFormat> format;
  std::string format_key;    // A digest of all about the format that the prompt does not show.
  SamplingOptions sampling;  // Each further choice of a prompt has the next seed.
  LogitAdjustments adjustments;
  std::vector<std::string> stop_texts;  // They are sought in the content, and not in the reasoning.
  std::optional<size_t> top_logprobs;   // Without it, there are no logprobs.
  bool scores_prompt = false;
  bool streams = false;
  bool may_be_stored = true;
  Urgency urgency = Urgency::kAwaited;  // Anything less has no connection of its own.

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
  double prompt_seconds = 0;
  double reply_seconds = 0;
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

// An ApiRequest under way. The engine's thread posts what comes of it, and never waits for the client's thread to take
// that.
class Job {
 public:
  struct Update {
    std::vector<Delta> deltas;
    std::optional<PromptProgress> progress;
    std::optional<HttpError> failure;
    bool is_over = false;
  };

  // Throws an HttpError if `memory` cannot hold what is known to come. `running_positions` are the most that its
  // choices have in the engine at once.
  Job(ApiRequest api_request, RequestMemory& memory, size_t running_positions);

  const ApiRequest& api_request() const { return request_; }
  // Set as it is submitted.
  std::shared_ptr<ReplyRecord> record;
  Keeping keeping;

  Urgency urgency() const { return urgency_; }
  void set_urgency(Urgency urgency) { urgency_ = urgency; }
  // Of all its choices so far.
  size_t tokens() const { return tokens_; }
  uint64_t memory_bytes() const { return memory_.bytes(); }

  // Charges a token of a reply to the server's memory until it is sent. If that fails, the reply should end with this
  // token.
  bool pay_for_token(size_t text_bytes);
  void post(Delta delta);
  void post(const PromptProgress& progress);
  void finish(size_t index, Choice choice);
  void fail(const HttpError& error);
  // Whether it has failed, or its client has gone.
  bool is_dropped() const { return is_dropped_ || now_seconds() > deadline_seconds_; }
  void mark_begun() { has_begun_ = true; }
  bool has_begun() const { return has_begun_; }
  bool is_finished() const { return unfinished_ == 0; }

  // All that is new, waiting at most this long for text or the end.
  Update wait(double seconds);
  void abandon() { is_dropped_ = true; }
  void abandon_after(double seconds) { deadline_seconds_ = now_seconds() + seconds; }
  // Once it is over without a failure.
  const std::vector<Choice>& choices() const { return choices_; }
  Usage usage() const;

 private:
  RequestMemory::Lease memory_;
  const ApiRequest request_;
  std::atomic<Urgency> urgency_ = request_.urgency;
  std::atomic<size_t> tokens_ = 0;
  std::atomic<double> deadline_seconds_ = std::numeric_limits<double>::infinity();
  std::atomic<bool> has_begun_ = false;
  std::atomic<bool> is_dropped_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Update update_;
  std::vector<Choice> choices_;
  std::atomic<size_t> unfinished_;
};

}  // namespace millrace
