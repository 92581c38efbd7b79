#pragma once

#include <memory>
#include <optional>

#include "base/progress.h"
#include "base/stopwatch.h"
#include "engine/drafts/drafter.h"
#include "engine/drafts/pass_cost.h"

namespace millrace {

// Picks the drafter and the width that promise the most tokens a second, down to none.
class Speculator {
 public:
  // A proposal that the text has neither refuted nor passed. Each is scored, also if no pass checked it, so the
  // speculator notices at no cost when drafting would pay again.
  struct OpenGuess {
    size_t drafter = 0;
    Proposal proposal;
    size_t next = 0;
  };
  using OpenGuesses = std::vector<OpenGuess>;  // Of one text.

  // Tests give a `clock` of their own.
  Speculator(const ModelConfig& config, Notice notice, std::function<double()> clock = now_seconds);

  // They are asked in this order, so the cheapest come first.
  void add(std::unique_ptr<Drafter> drafter);
  std::vector<std::unique_ptr<Drafter>> take_drafters();
  std::vector<std::string> names() const;
  PassCost& cost() { return cost_; }

  // The tokens for the next pass to check. None is a token that `ends_text`, since a row for it would yield nothing.
  // With `width`, the likeliest proposal is cut to that many, whatever they cost.
  std::vector<TokenId> choose(const DraftQuery& query, std::optional<size_t> width,
                              const std::function<bool(TokenId)>& ends_text, OpenGuesses& guesses);
  // For each token that K3 adds to the text.
  void score(TokenId token, OpenGuesses& guesses);
  void follow(std::span<const SequenceRows> parts, const LayerReport& report);

 private:
  struct Candidate {
    std::unique_ptr<Drafter> drafter;
    bool has_failed = false;
    Acceptance acceptance;
    // Recent means for a proposal: what it took, and what it promised to save.
    double seconds = 0;
    double saved_seconds = 0;
    size_t proposals = 0;
    double last_asked_seconds = 0;
  };

  bool is_worth_asking(const Candidate& candidate) const;
  Proposal ask(Candidate& candidate, const DraftQuery& query);

  size_t vocab_size_;
  Notice notice_;
  std::function<double()> clock_;
  PassCost cost_;
  std::vector<Candidate> candidates_;
};

}  // namespace millrace
