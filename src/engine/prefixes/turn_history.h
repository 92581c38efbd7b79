// Decides which states of a prompt are worth saving, from its shape and from the prompts before it.
#pragma once

#include <list>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"
#include "engine/prefixes/identity.h"

namespace millrace {

struct TurnPlan {
  enum class Worth : uint8_t {
    kMemory,   // A later request may want it soon.
    kTurn,     // For the disk, until the conversation's next turn has saved its own.
    kLasting,  // For the disk, since other conversations may begin with it.
  };

  std::vector<size_t> marks;  // Ascending lengths within the prompt.
  std::vector<size_t> lasting_lengths;
  std::vector<size_t> passing_lengths;
  size_t prompt_tokens = 0;
  bool is_reply_passing = false;
  std::string missed_prefix;  // For the log. Empty if nothing much was missed.

  Worth worth_of(size_t length) const;
};

// The latest prompts, in memory only.
class TurnHistory {
 public:
  // `marks` are the request's own, and `reused_tokens` is what a saved state has spared it. From now on the prompt
  // counts as an earlier one.
  TurnPlan plan(std::span<const TokenId> prompt, const PromptShape& shape, std::span<const size_t> marks,
                size_t reused_tokens);
  // Notes the states that a turn has saved for its next one. Returns those of the turns that it follows.
  std::vector<BlobKey> end_turn(std::span<const TokenId> prompt, const std::vector<BlobKey>& turn_states);

 private:
  struct Turn {
    std::vector<TokenId> prompt;
    PromptShape shape;
    std::vector<BlobKey> states;
  };

  static bool follows(const PromptShape& shape, size_t shared_tokens, const Turn& earlier);
  void note_moved_passage(std::span<const TokenId> prompt, size_t shared_tokens, const Turn& earlier);
  std::vector<size_t> lengths_before_moving_passages(std::span<const TokenId> messages, size_t first) const;
  void remember(std::span<const TokenId> prompt, const PromptShape& shape);

  std::list<Turn> turns_;  // The latest first.
  // The first words of what clients have moved down their conversations, such as open files or a reminder.
  std::list<std::vector<TokenId>> moving_passages_;
};

}  // namespace millrace
