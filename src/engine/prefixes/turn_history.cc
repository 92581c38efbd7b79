#include "engine/prefixes/turn_history.h"

#include <algorithm>
#include <set>

#include "base/units.h"

namespace millrace {
namespace {

constexpr size_t kMostTurns = 64;
constexpr size_t kMostRememberedTokens = 2'000'000;

// A state is worth its time in memory if it spares the first, and its space on disk if it spares the second.
constexpr size_t kTokensWorthMemory = 32;
constexpr size_t kTokensWorthDisk = 512;
// Two questions may begin with the same words, and the third with others.
constexpr size_t kChanceTokens = 8;
constexpr size_t kIntervalTokens = 8192;
// A question follows its document, so a long last message is saved this far before its end, and eight times as far.
constexpr size_t kQuestionTokens = 128;
// A passage is known by a few tokens. Its very first ones may merge with the text before it.
constexpr size_t kPassageTokens = 16;
constexpr size_t kMergingTokens = 2;
constexpr size_t kMostMovingPassages = 8;

size_t shared_length(std::span<const TokenId> left, std::span<const TokenId> right) {
  return static_cast<size_t>(std::ranges::mismatch(left, right).in1 - left.begin());
}

std::vector<size_t> places_of(std::span<const TokenId> words, std::span<const TokenId> tokens) {
  std::vector<size_t> places;
  for (size_t place = 0; place + words.size() <= tokens.size(); ++place) {
    if (std::ranges::equal(words, tokens.subspan(place, words.size()))) places.push_back(place);
  }
  return places;
}

std::string describe_miss(size_t shared_tokens, size_t reused_tokens, size_t earlier_tokens, const PromptShape& shape) {
  if (shared_tokens >= earlier_tokens)
    return fmt::format("an earlier prompt had the first {} tokens, but only {} were still saved", shared_tokens,
                       reused_tokens);
  const char* place = shape.messages_end == 0              ? ""
                      : shared_tokens < shape.preamble_end ? ", in the tools, the effort or the system's messages"
                      : shared_tokens < shape.history_end  ? ", in an earlier message"
                                                           : ", in the last message";
  return fmt::format("it parts from an earlier prompt of {} tokens after {}{}", earlier_tokens, shared_tokens, place);
}

}  // namespace

TurnPlan::Worth TurnPlan::worth_of(size_t length) const {
  if (std::ranges::count(lasting_lengths, length) > 0) return Worth::kLasting;
  const bool is_passing = length > prompt_tokens ? is_reply_passing : std::ranges::count(passing_lengths, length) > 0;
  return is_passing ? Worth::kMemory : Worth::kTurn;
}

// Some clients rewrite their last message once it is history.
bool TurnHistory::follows(const PromptShape& shape, size_t shared_tokens, const Turn& earlier) {
  const PromptShape& before = earlier.shape;
  const bool has_history = before.history_end > before.preamble_end;
  return before.messages_end > 0 && shape.history_end > before.history_end &&
         shared_tokens >= (has_history ? before.history_end : before.messages_end);
}

void TurnHistory::note_moved_passage(std::span<const TokenId> prompt, size_t shared_tokens, const Turn& earlier) {
  const size_t start = shared_tokens + kMergingTokens;
  if (shared_tokens < earlier.shape.preamble_end || start + kPassageTokens > earlier.shape.messages_end) return;
  const auto words = std::span(earlier.prompt).subspan(start, kPassageTokens);
  const std::vector<size_t> before = places_of(words, earlier.prompt);
  const std::vector<size_t> now = places_of(words, prompt);
  // Otherwise the words are merely common.
  if (before.back() != start || now.size() != before.size() || now.back() <= start) return;
  moving_passages_.remove_if([&](const auto& known) { return std::ranges::equal(known, words); });
  moving_passages_.emplace_front(words.begin(), words.end());
  if (moving_passages_.size() > kMostMovingPassages) moving_passages_.pop_back();
}

// A passage that has moved will move again, and the next prompt then parts from this one where it stands now.
std::vector<size_t> TurnHistory::lengths_before_moving_passages(std::span<const TokenId> messages, size_t first) const {
  constexpr size_t kMarginTokens = kMergingTokens + kChanceTokens;
  std::vector<size_t> lengths;
  for (const std::vector<TokenId>& words : moving_passages_) {
    const std::vector<size_t> places = places_of(words, messages.subspan(std::min(first, messages.size())));
    if (!places.empty() && places.back() > kMarginTokens) lengths.push_back(first + places.back() - kMarginTokens);
  }
  return lengths;
}

TurnPlan TurnHistory::plan(std::span<const TokenId> prompt, const PromptShape& shape, std::span<const size_t> marks,
                           size_t reused_tokens) {
  TurnPlan plan{.lasting_lengths = {shape.preamble_end}, .prompt_tokens = prompt.size()};
  const bool is_chat = shape.messages_end > 0;
  const size_t end = is_chat ? shape.messages_end : prompt.size();
  for (size_t length = kIntervalTokens; length < end; length += kIntervalTokens) plan.lasting_lengths.push_back(length);
  const size_t document_tokens = end - std::min(end, std::max(shape.history_end, reused_tokens));
  for (size_t back = kQuestionTokens; back < kIntervalTokens && 8 * back <= document_tokens; back *= 8) {
    if (!is_chat || shape.is_last_from_user) plan.lasting_lengths.push_back(end - back);
  }

  const Turn* nearest = nullptr;
  size_t shared_tokens = 0;
  for (const Turn& turn : turns_) {
    const size_t length = shared_length(prompt, turn.prompt);
    if (length > shared_tokens) std::tie(nearest, shared_tokens) = std::pair(&turn, length);
  }
  if (nearest != nullptr) {
    const size_t earlier_end = nearest->shape.messages_end > 0 ? nearest->shape.messages_end : nearest->prompt.size();
    const size_t missed_tokens = shared_tokens - std::min(shared_tokens, reused_tokens);
    const bool parts = shared_tokens < std::min(earlier_end, end);
    plan.is_reply_passing = parts && follows(shape, shared_tokens, *nearest);
    if (parts && !plan.is_reply_passing && missed_tokens >= kTokensWorthMemory)
      (missed_tokens >= kTokensWorthDisk ? plan.lasting_lengths : plan.passing_lengths)
          .push_back(shared_tokens - kChanceTokens);
    if (parts && is_chat) note_moved_passage(prompt, shared_tokens, *nearest);
    const bool is_rewritten = parts && shared_tokens < (is_chat ? nearest->shape.history_end : 0);
    if (missed_tokens >= kTokensWorthMemory || (is_rewritten && earlier_end - shared_tokens >= kTokensWorthDisk))
      plan.missed_prefix = describe_miss(shared_tokens, reused_tokens, earlier_end, shape);
  }
  // The disk gets two states of a turn. The next turn begins with one of them, by what its client sends back.
  std::set<size_t> all(marks.begin(), marks.end());
  if (is_chat) {
    const size_t saved_tokens = std::max(shape.preamble_end, reused_tokens);
    const std::vector<size_t> moving = lengths_before_moving_passages(prompt.first(end), saved_tokens);
    all.insert(moving.begin(), moving.end());
    const bool last_message_changes =
        std::ranges::any_of(moving, [&](size_t length) { return length + kChanceTokens >= shape.history_end; });
    plan.is_reply_passing = plan.is_reply_passing || last_message_changes;
    if (shape.has_trailing_notes || !moving.empty()) plan.passing_lengths.push_back(prompt.size());
    if (!shape.has_trailing_notes || !moving.empty()) plan.passing_lengths.push_back(shape.messages_end);
    // Nothing tells yet what the client of a new conversation sends back.
    const bool is_new = nearest == nullptr || !follows(shape, shared_tokens, *nearest);
    const bool is_history_wanted = plan.is_reply_passing || shape.history_end >= reused_tokens + 2 * kIntervalTokens ||
                                   (is_new && moving.empty() && shape.history_end >= saved_tokens + kTokensWorthDisk);
    if (last_message_changes || !is_history_wanted) plan.passing_lengths.push_back(shape.history_end);
  }

  all.insert(plan.lasting_lengths.begin(), plan.lasting_lengths.end());
  all.insert(plan.passing_lengths.begin(), plan.passing_lengths.end());
  all.erase(0);
  plan.marks.assign(all.begin(), all.end());
  remember(prompt, shape);
  return plan;
}

void TurnHistory::remember(std::span<const TokenId> prompt, const PromptShape& shape) {
  const auto same =
      std::ranges::find_if(turns_, [&](const Turn& turn) { return std::ranges::equal(turn.prompt, prompt); });
  if (same != turns_.end()) return turns_.splice(turns_.begin(), turns_, same);
  turns_.push_front({{prompt.begin(), prompt.end()}, shape});
  size_t count = 0;
  size_t tokens = 0;
  turns_.remove_if([&](const Turn& turn) {
    tokens += turn.prompt.size();
    return ++count > kMostTurns || tokens > kMostRememberedTokens;
  });
}

std::vector<BlobKey> TurnHistory::end_turn(std::span<const TokenId> prompt, const std::vector<BlobKey>& turn_states) {
  const auto own =
      std::ranges::find_if(turns_, [&](const Turn& turn) { return std::ranges::equal(turn.prompt, prompt); });
  if (own == turns_.end() || turn_states.empty()) return {};
  for (const BlobKey& key : turn_states) {
    if (own->states.size() < kMostTurns && std::ranges::count(own->states, key) == 0) own->states.push_back(key);
  }
  std::vector<BlobKey> outdated;
  turns_.remove_if([&, shape = own->shape](const Turn& turn) {
    if (!follows(shape, shared_length(prompt, turn.prompt), turn)) return false;
    outdated.insert(outdated.end(), turn.states.begin(), turn.states.end());
    return true;
  });
  return outdated;
}

}  // namespace millrace
