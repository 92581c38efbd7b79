// A forecast in a user's terms: space, waits, and what to buy.
#pragma once

#include "measure/machines.h"
#include "measure/prediction.h"

namespace millrace {

inline constexpr size_t kQuestionTokens = 100;
inline constexpr size_t kReplyTokens = 500;
// An agent's first prompt has its instructions and tools. Each later one adds a tool's result.
inline constexpr size_t kAgentPromptTokens = 20'000;
inline constexpr size_t kAgentResultTokens = 2'000;
inline constexpr size_t kAgentReplyTokens = 300;

struct Purchase {
  std::string kind;  // "drive", "memory" or "gpu".
  std::string title;
  double reply_seconds = 0;
};

struct Outlook {
  uint64_t download_bytes = 0;
  uint64_t pack_bytes = 0;
  double load_seconds = 0;
  double first_token_seconds = 0;  // From the start of the program, for a short question.
  double reply_seconds = 0;
  // Nothing if its context does not fit.
  std::optional<double> agent_first_turn_seconds;
  std::optional<double> agent_turn_seconds;
  size_t longest_context = 0;
  std::vector<Purchase> purchases;  // Those that help, the best first.
};

struct OutlookRequest {
  const StoredModel& model;
  const MemoryPlan& plan;
  const DraftPlan& drafts;
  const Ceilings& ceilings;
  const Prediction& prediction;  // At `positions`.
  size_t positions = 0;
  double further_drive_bytes_per_second = 0;
  // The same model within other budgets.
  std::function<MemoryPlan(const MemoryShares& shares)> plan_within;
};

// Without drafts, since what they gain depends on the text.
Outlook make_outlook(const OutlookRequest& request);

}  // namespace millrace
